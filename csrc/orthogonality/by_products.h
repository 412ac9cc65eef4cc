// The penalty of one group through channel products at the scheme's points. A 3 x 3 kernel takes
// 25 half products for the value and 25 whole ones for the gradient.
//
// Cores can be far apart, so data moves between them only during the products, which hide the wait.
// In every other pass, a thread keeps to its own rows.
#pragma once

#include <numeric>

#include "common/parallel.h"
#include "orthogonality/taps.h"
#include "orthogonality/tile.h"

namespace lowshot::LOWSHOT_ISA {

template <class T>
class ByProducts {
 public:
  ByProducts(const Layer& layer, const Transforms<T>& schemes, const ProductBuffers<T>& buffers)
      : transforms(schemes), work(buffers), mover(layer), threads(int(work.scratch.size())) {}

  double run(const T* weight, T* gradient) const {
    for_patches([&](const Patch& patch, Cells<T> values, Batch<T> batch) {
      if (work.points == 1) return mover.gather(weight, patch, values);
      mover.gather(weight, patch, batch.cells);
      transforms.evaluate(batch, values);
    });
    const double value = sum_tiles(gradient != nullptr);
    if (!gradient) return value;
    parallel_for(work.slabs.count * work.points, threads, [&](Index task, int worker) {
      multiply_backward(task % work.points, work.slabs[task / work.points], worker);
    });
    for_patches([&](const Patch& patch, Cells<T> values, Batch<T> batch) {
      batch.cells = values;
      transforms.evaluate_backward(batch);
      mover.scatter(batch.cells, patch, gradient);
    });
    return value;
  }

 private:
  const Transforms<T>& transforms;
  const ProductBuffers<T>& work;
  const TapMover mover;
  const int threads;

  // Calls body(patch, its values, a batch of its size) over the whole matrix.
  template <class Body>
  void for_patches(Body body) const {
    parallel_for(ceil_div(work.depth, work.batch_rows), threads, [&](Index task, int worker) {
      const Index row = task * work.batch_rows, rows = lesser(work.batch_rows, work.depth - row);
      for (Index strip = 0; strip < work.strips; ++strip)
        body(Patch{row, rows, strip * work.width, work.columns_in(strip), work.width}, work.values.cells(strip, row),
             work.batch_for(worker, rows));
    });
  }

  double sum_tiles(bool backward) const {
    // Tiles on the diagonal are half the work, so they come last.
    std::vector<std::pair<Range, Range>> tiles;
    for (Index a = 0; a < work.blocks.count; ++a)
      for (Index b = a + 1; b < work.blocks.count; ++b) tiles.emplace_back(work.blocks[a], work.blocks[b]);
    for (Index a = 0; a < work.blocks.count; ++a) tiles.emplace_back(work.blocks[a], work.blocks[a]);
    std::fill_n(work.square_totals, work.strips * work.strips, 0.0);
    parallel_for(tiles.size(), threads, [&](Index task, int worker) {
      Tile<T>(work, transforms, tiles[task].first, tiles[task].second, worker, backward).run();
    });
    return std::accumulate(work.square_totals, work.square_totals + work.strips * work.strips, 0.0);
  }

  // The gradient by a point's partner needs only this point's values, so it replaces them.
  void multiply_backward(Index p, Range rows, int worker) const {
    T* slab = work.scratch[worker].slab;
    const Index width = work.width;
    for (Index j = 0; j < work.strips; ++j)
      copy_rows(rows.size(), width, work.values.at(p, j, rows.first), width, slab + j * width, work.slab_stride);
    const Runs steps(work.side, ceil_div(work.side, kDepthBlock));
    for (Index step = 0; step < steps.count; ++step) {
      for (Index j = 0; j < work.strips; ++j) {
        Upcoming<T> ahead;
        if (j + 1 < work.strips)
          ahead.read = work.residuals.span(p, j + 1, steps[step]);
        else if (step + 1 < steps.count)
          ahead.read = work.residuals.span(p, 0, steps[step + 1]);
        else if (p + 1 < work.points)
          ahead.read = work.residuals.span(p + 1, 0, steps[0]);
        if (step + 1 == steps.count && p + 1 < work.points) ahead.written = work.values.span(p + 1, j, rows);
        gemm_panel<T>(rows.size(), work.lanes_in(j), steps[step].size(), {slab + steps[step].first, work.slab_stride},
                      {work.residuals.at(p, j, steps[step].first), width},
                      {work.values.at(p, j, rows.first), width, 4, step > 0}, ahead);
      }
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
