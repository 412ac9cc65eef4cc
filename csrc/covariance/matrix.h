// One set's covariance matrix and its gradient, on the CPU.
#pragma once

#include "common/parallel.h"
#include "common/vector_block.h"
#include "covariance/problem.h"
#include "covariance/rows.h"

namespace lowshot::LOWSHOT_ISA {

template <class T>
class SetCovariance {
 public:
  // Buffers for the forward pass, shared by `thread_count` threads.
  SetCovariance(Arena& arena, const covariance::Sets& sets, int thread_count)
      : rows(sets.rows),
        dimensions(sets.dimensions),
        threads(thread_count),
        steps(rows, ceil_div(rows, kDepthBlock)),
        means(arena.take<double>(2 * dimensions + kLongRow)),
        panels(arena.take<T>(steps.length * round_up(dimensions, kPanel<T>))) {}

  void run(const T* data, const bool* mask, T* centred, T* out) const {
    centre(data, mask, centred);
    // With few rows, the lower triangle is cheaper to compute than to copy.
    const bool mirrored = rows > 16;
    const Index strips = ceil_div(dimensions, kPanel<T>);
    for (Index step = 0; step < steps.count; ++step) {
      const Index depth = steps[step].size();
      parallel_for(strips, threads, [&](Index strip, int) {
        const Index j = strip * kPanel<T>;
        pack_panel<T>(depth, width_at(j), {centred + steps[step].first * dimensions + j, dimensions},
                      panels + j * depth);
      });
      parallel_for(strips, threads, [&](Index strip, int) {
        const Index i = strip * kPanel<T>, j = mirrored ? i : 0;
        gemm_packed<T>(width_at(i), dimensions - j, depth, {panels + i * depth, 1, kPanel<T>}, panels + j * depth,
                       {out + i * dimensions + j, dimensions, 1, step > 0});
      });
    }
    if (mirrored) mirror(out);
  }

 private:
  static constexpr Index kLongRow = 64, kMirrorSide = 64;
  const Index rows, dimensions;
  const int threads;
  const Runs steps;
  double* const means;
  T* const panels;

  int width_at(Index column) const { return int(lesser<Index>(kPanel<T>, dimensions - column)); }

  // Short rows would leave vectors mostly empty, so without a mask several are read as one.
  void centre(const T* data, const bool* mask, T* centred) const {
    const int size = int(dimensions), joined = mask ? 1 : int(lesser(rows, ceil_div(kLongRow, dimensions)));
    const int whole = int(rows / joined), rest = int(rows % joined);
    const Index rest_at = (rows - rest) * dimensions;
    VectorBlock block;
    covariance::RowSet<T> most{data, mask, whole, joined * size, means},
        others{data + rest_at, nullptr, rest, size, means + joined * size};
    most.find_mean(block);
    if (joined > 1) {
      others.find_mean(block);
      for (int j = 0; j < size; ++j) {
        double total = rest * others.mean[j];
        for (int at = j; at < joined * size; at += size) total += whole * means[at];
        for (int at = j; at <= joined * size + j; at += size) means[at] = total / rows;
      }
      most.scale = others.scale = 1 / std::sqrt(double(rows));
      others.write_centred(block, 0, rest, centred + rest_at, size);
    }
    const Runs shares(whole, threads);
    parallel_for(shares.count, threads, [&](Index share, int) {
      most.write_centred(block, int(shares[share].first), int(shares[share].size()),
                         centred + shares[share].first * most.dimensions, most.dimensions);
    });
  }

  void mirror(T* out) const {
    parallel_for(ceil_div(dimensions, kMirrorSide), threads, [&](Index band, int) {
      const Index first = band * kMirrorSide, end = lesser(dimensions, first + kMirrorSide);
      for (Index j = 0; j < end; j += kPanel<T>)
        for (Index i = greater(first, j + kPanel<T>); i < end; i += kPanel<T>)
          transpose<T>(kPanel<T>, width_at(i), out + j * dimensions + i, dimensions, out + i * dimensions + j,
                       dimensions);
    });
  }
};

// One block of centred (upstream + upstream'), over the root of the count of rows.
template <class T>
class GradientBlock {
 public:
  static constexpr Index kColumns = 256;

  GradientBlock(Arena& arena, const covariance::Sets& sets)
      : dimensions(sets.dimensions),
        steps(dimensions, ceil_div(dimensions, kDepthBlock)),
        mirrored(arena.take<T>(steps.length * kPanel<T>)),
        panels(arena.take<T>(steps.length * round_up(lesser(kColumns, dimensions), kPanel<T>))) {}

  void run(const T* centred, const T* upstream, T scale, Range rows, Range columns, T* out) const {
    for (Index step = 0; step < steps.count; ++step) {
      const Range k = steps[step];
      pack_both({upstream, dimensions}, k, columns);
      for (Index i = rows.first; i < rows.end; i += kSlabRows)
        gemm_packed<T>(lesser(kSlabRows, rows.end - i), columns.size(), k.size(),
                       {centred + i * dimensions + k.first, dimensions}, panels,
                       {out + i * dimensions + columns.first, dimensions, scale, step > 0});
    }
  }

 private:
  static constexpr Index kSlabRows = 96;
  const Index dimensions;
  const Runs steps;
  T *const mirrored, *const panels;

  void pack_both(View<T> upstream, Range k, Range columns) const {
    for (Index j = columns.first; j < columns.end; j += kPanel<T>) {
      const int width = int(lesser<Index>(kPanel<T>, columns.end - j));
      T *panel = panels + (j - columns.first) * k.size(), *other = mirrored;
      pack_panel(k.size(), width, upstream.from(k.first, j), panel);
      pack_panel(k.size(), width, upstream.transposed().from(k.first, j), other);
      for (Index at = 0; at < k.size() * kPanel<T>; at += kPanel<T>)
        for (int v = 0; v < width; v += kWidth<T>) store(panel + at + v, load(panel + at + v) + load(other + at + v));
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
