// The method of by_products.h, for one group of a wide 3 x 3 layer at stride 1.
//
// Such a layer's matrices overflow the cores' own caches, and the products already run near the
// arithmetic peak. So this version is about memory: it stores half of each product, transforms both
// axes in one pass, and keeps each thread's rows apart.
#pragma once

#include <algorithm>
#include <numeric>

#include "orthogonality/taps.h"
#include "orthogonality/wide_products.h"

namespace lowshot::LOWSHOT_ISA {

// Its register tile and streaming stores are chosen for AVX2.
constexpr bool kHasWide3x3 = kVectorBytes == 32;

template <class T>
class Wide3x3 {
 public:
  // A thread needs a slab that is tall enough to repay packing the residuals, and too large for its L2.
  static bool suits(const Layer& layer, int threads) {
    constexpr Index kMinSide = 96, kMinSlabRows = 48, kL2Bytes = 512 << 10;
    const bool is_3x3 = layer.kernel == Sizes{1, 3, 3} && volume(layer.phases) == 1;
    const Index rows_per_thread = layer.depth() / threads;
    const Index bytes_per_thread = kGridPoints * rows_per_thread * layer.side() * Index(sizeof(T));
    return kHasWide3x3 && is_3x3 && layer.side() >= kMinSide && rows_per_thread >= kMinSlabRows &&
           bytes_per_thread > kL2Bytes;
  }

  Wide3x3(Arena& arena, const Layer& layer, int thread_count)
      : work(arena, layer, thread_count), mover(layer), threads(thread_count) {}

  double run(const T* weight, T* gradient) const {
    const WideProducts<T> products(work);
    parallel_for(work.slabs.count, threads, [&](Index slab, int) { evaluate(weight, slab); });

    const std::vector<WideTile> tiles = list_tiles();
    parallel_for(tiles.size(), threads, [&](Index task, int) { products.multiply(tiles[task], after(tiles, task)); });

    const std::vector<Square> squares = list_squares();
    std::vector<double> sums(squares.size());
    parallel_for(squares.size(), threads,
                 [&](Index task, int) { sums[task] = products.to_residuals(squares[task], after(squares, task)); });

    if (gradient) {
      parallel_for(work.slabs.count, threads, [&](Index slab, int) {
        products.multiply_backward(slab);
        evaluate_backward(slab, gradient);
      });
    }
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

 private:
  static constexpr Index kStrip = kStripWidth<T>;
  static constexpr Index kPatchRows = 8, kPatchSize = kPatchRows * kStrip;
  static constexpr Index kMaxBlockStrips = 6;  // a tile's values, and the next tile's, stay in L2
  const WideBuffers<T> work;
  const TapMover mover;
  const int threads;

  // The next task, whose data is worth fetching. The last task has only itself.
  template <class Task>
  static const Task& after(const std::vector<Task>& tasks, Index task) {
    return tasks[lesser<Index>(task + 1, tasks.size() - 1)];
  }

  // A pair of partners' tiles come together, so that a thread reads only its own pairs' values.
  std::vector<WideTile> list_tiles() const {
    const Runs blocks(work.strips, ceil_div(work.strips, kMaxBlockStrips));
    std::vector<WideTile> tiles;
    for (Index p = 0; p <= kCentrePoint; ++p) {
      for (Index b = 0; b < blocks.count; ++b) {
        for (Index a = 0; a <= b; ++a) {
          tiles.push_back({p, blocks[a], blocks[b]});
          if (a < b && p != kCentrePoint) tiles.push_back({partner_of(p), blocks[a], blocks[b]});
        }
      }
    }
    return tiles;
  }

  std::vector<Square> list_squares() const {
    std::vector<Square> squares;
    for (Index j = 0; j < work.strips; ++j)
      for (Index i = 0; i <= j; ++i) squares.push_back({i, j});
    return squares;
  }

  std::vector<Patch> list_patches(Index slab) const {
    const Range rows = work.slabs[slab];
    std::vector<Patch> patches;
    patches.reserve(ceil_div(rows.size(), kPatchRows) * work.strips);
    for (Index row = rows.first; row < rows.end; row += kPatchRows)
      for (Index strip = 0; strip < work.strips; ++strip)
        patches.push_back({row, lesser(kPatchRows, rows.end - row), strip * kStrip, work.columns_in(strip), kStrip});
    return patches;
  }

  // Where a patch starts within a point's matrix for this slab.
  Index offset_of(Index slab, const Patch& patch) const {
    const Index strip = patch.column / kStrip, row = patch.row - work.slabs[slab].first;
    return strip * work.strip_stride + row * kStrip;
  }

  // An ordinary store would first read the line that it replaces, from memory or from another core,
  // with no arithmetic to hide the wait. Streaming leaves all the reading to the products.
  void evaluate(const T* weight, Index slab) const {
    alignas(64) T batch[kGridTaps * kPatchSize];
    const Cells<T> taps{batch, kPatchSize};
    for (const Patch& patch : list_patches(slab)) {
      mover.gather(weight, patch, taps);
      const Cells<T> values{work.values(slab, 0, 0) + offset_of(slab, patch), work.point_stride};
      for (Index at = 0; at < patch.rows * kStrip; at += kStrip) {
        // Both halves of a cache line are streamed together, so that it leaves the core whole.
        Vec<T> lines[kGridPoints][2];
        for (int half = 0; half < 2; ++half) {
          auto read_tap = [&](int tap) { return load(taps.at(tap) + at + half * kWidth<T>); };
          auto keep_value = [&](int p, Vec<T> value) { lines[p][half] = value; };
          transform_grid<T, Step::evaluate>(read_tap, keep_value);
        }
        for (int p = 0; p < kGridPoints; ++p)
          for (int half = 0; half < 2; ++half) store_streaming(values.at(p) + at + half * kWidth<T>, lines[p][half]);
      }
    }
    finish_streaming();
  }

  void evaluate_backward(Index slab, T* gradient) const {
    alignas(64) T batch[kGridTaps * kPatchSize];
    const Cells<T> taps{batch, kPatchSize};
    const std::vector<Patch> patches = list_patches(slab);
    for (std::size_t number = 0; number < patches.size(); ++number) {
      const Patch& patch = patches[number];
      FetchQueue upcoming;
      mover.for_runs(after(patches, number), [&](Index first, Index size) { upcoming.push(gradient + first, size); });

      const Cells<T> points{work.gradients(slab, 0, 0) + offset_of(slab, patch), work.point_stride};
      for (Index row = 0; row < patch.rows; ++row) {
        for (Index column = 0; column < patch.columns; column += kWidth<T>) {
          upcoming.fetch<Purpose::writing>(2);
          const Index at = row * kStrip + column;
          auto read_point = [&](int p) { return load(points.at(p) + at); };
          auto write_tap = [&](int tap, Vec<T> quarter) { store(taps.at(tap) + at, 4 * quarter); };
          transform_grid<T, Step::evaluate_backward>(read_point, write_tap);
        }
      }
      mover.scatter(taps, patch, gradient);
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
