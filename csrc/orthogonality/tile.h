// One tile of every point's product, which becomes residuals before it leaves the cache.
#pragma once

#include <algorithm>

#include "common/transpose.h"
#include "orthogonality/buffers.h"

namespace lowshot::LOWSHOT_ISA {

// The tile is made of squares (i, j): strip i of a point's values, transposed, times strip j of its
// partner's. Only those with i <= j are needed, as a product is its partner's transpose.
template <class T>
class Tile {
 public:
  Tile(const ProductBuffers<T>& buffers, const Transforms<T>& schemes, Range row_strips, Range column_strips,
       int thread, bool with_backward)
      : work(buffers),
        transforms(schemes),
        products(work.scratch[thread].tile),
        down(row_strips),
        across(column_strips),
        width(work.width),
        worker(thread),
        backward(with_backward) {}

  // Fills in the tile's part of `square_totals`, and for a backward pass its part of `residuals`.
  void run() const {
    multiply();
    for (Index j = across.first; j < across.end; ++j)
      for (Index i = down.first; i < upper_end(j); ++i)
        work.square_totals[i * work.strips + j] = (i == j ? 1 : 2) * finish_square(i, j);
  }

 private:
  const ProductBuffers<T>& work;
  const Transforms<T>& transforms;
  const Strips<T>& products;
  const Range down, across;
  const Index width;
  const int worker;
  const bool backward;

  T* square(Index point, Index i, Index j) const {
    return products.at(point, j - across.first, (i - down.first) * width);
  }
  Index upper_end(Index j) const { return lesser(down.end, j + 1); }

  // On the diagonal, one point of a pair is multiplied whole, and that gives the other's squares.
  bool is_mirrored(Index point) const { return down.first == across.first && transforms.partner[point] < point; }

  void multiply() const {
    const Runs steps(work.depth, ceil_div(work.depth, kDepthBlock));
    for (Index p = 0, next = 0; p < work.points; ++p) {
      if (work.columns_in(across.end - 1) < width)
        std::fill_n(square(p, down.first, across.end - 1), down.size() * width * width, T(0));
      if (is_mirrored(p)) {
        for (Index j = across.first; j < across.end; ++j)
          for (Index i = down.first; i <= j; ++i)
            transpose(work.columns_in(j), work.columns_in(i), square(transforms.partner[p], j, i), width,
                      square(p, i, j), width);
        continue;
      }
      do ++next;
      while (next < work.points && is_mirrored(next));
      for (Index step = 0; step + 1 < steps.count; ++step) multiply_step(p, steps[step], p, steps[step + 1]);
      multiply_step(p, steps[steps.count - 1], next, steps[0]);
    }
  }

  // Adds these rows' share of a point's product. Meanwhile each square fetches a piece of one of the
  // tile's strips: of the values that come next, and of the residuals that this point will write.
  void multiply_step(Index p, Range rows, Index next, Range next_rows) const {
    const Index partner = transforms.partner[p], strips = down.size() + across.size();
    const float share = 1.f / greater<Index>(1, down.size() * across.size() / strips);
    Index turn = 0, piece = 0;
    auto piece_of = [&](Span<T> whole) {
      const Index size = Index(whole.size * share), first = piece * size;
      return first + size <= whole.size ? Span<T>{whole.data + first, size} : Span<T>{};
    };
    for (Index j = across.first; j < across.end; ++j) {
      for (Index i = down.first; i < (p == partner ? upper_end(j) : down.end); ++i) {
        const bool is_down = turn < down.size();
        const Index strip = is_down ? down.first + turn : across.first + turn - down.size();
        const Range other = is_down ? across : down;
        Upcoming<T> ahead;
        if (next < work.points)
          ahead.read = piece_of(work.values.span(is_down ? next : transforms.partner[next], strip, next_rows));
        if (backward && rows.end == work.depth)
          ahead.written = piece_of(work.residuals.span(is_down ? partner : p, strip,
                                                       {other.first * width, lesser(work.side, other.end * width)}));
        gemm_panel<T>(work.columns_in(i), work.lanes_in(j), rows.size(), {work.values.at(p, i, rows.first), 1, width},
                      {work.values.at(partner, j, rows.first), width}, {square(p, i, j), width, 1, rows.first > 0},
                      ahead);
        if (++turn == strips) turn = 0, ++piece;
      }
    }
  }

  // Returns the sum of the square's squared residuals over all lags.
  double finish_square(Index i, Index j) const {
    const Index rows = work.columns_in(i);
    for (Index p = 0; p < work.points && i == j; ++p)
      for (Index r = 0; r < rows; ++r) square(p, i, j)[r * width + r] -= transforms.identity[p];
    double total = 0;
    for (Index row = 0; row < rows; row += work.batch_rows) {
      Batch<T> batch = work.batch_for(worker, lesser(work.batch_rows, rows - row));
      batch.cells = {square(0, i, j) + row * width, products.point_stride};
      transforms.interpolate(batch);
      for (Index lag = 0; lag < transforms.lag_count(); ++lag) {
        const T* residual = batch.at(lag);
        total += row_sum<T>(batch.entries,
                            [&](Index e, int count) { return load(residual + e, count) * load(residual + e, count); });
      }
      if (backward) transforms.interpolate_backward(batch, work.residuals.cells(j, i * width + row));
    }
    for (Index p = 0; p < work.points && backward && i != j; ++p)
      transpose(rows, work.columns_in(j), work.residuals.at(p, j, i * width), width,
                work.residuals.at(transforms.partner[p], i, j * width), width);
    return total;
  }
};

}  // namespace lowshot::LOWSHOT_ISA
