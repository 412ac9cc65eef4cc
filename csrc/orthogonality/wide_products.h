// The products of a wide 3 x 3 layer: values to squares, squares to residuals, residuals to gradients.
#pragma once

#include "orthogonality/transform.h"
#include "orthogonality/wide_buffers.h"

namespace lowshot::LOWSHOT_ISA {

// The squares of one point's product between two blocks of strips.
struct WideTile {
  Index point;
  Range down, across;
};

struct Square {
  Index i, j;
};

template <class T>
class WideProducts {
 public:
  explicit WideProducts(const WideBuffers<T>& buffers) : work(buffers) {}

  // Fills in a tile's squares. Meanwhile it fetches the first values of the next tile.
  void multiply(const WideTile& tile, const WideTile& next_tile) const {
    for (Index slab = 0; slab < work.slabs.count; ++slab) {
      FetchQueue upcoming;
      if (slab + 1 < work.slabs.count)
        queue_values(tile, slab + 1, upcoming);
      else
        queue_values(next_tile, 0, upcoming);
      for (Index j = tile.across.first; j < tile.across.end; ++j) {
        for (Index i = tile.down.first; i < tile.down.end; ++i) {
          // A square below the diagonal is stored as its transpose, which is a square of the partner.
          if (i <= j)
            multiply_square(slab, tile.point, {i, j}, upcoming);
          else if (tile.point != kCentrePoint)
            multiply_square(slab, partner_of(tile.point), {j, i}, upcoming);
        }
      }
    }
  }

  // Replaces a square's products by residuals: half the derivative by each product. Returns what the
  // square and its transpose add to the penalty. Meanwhile it fetches the next square.
  double to_residuals(Square square, Square next) const {
    const Cells<T> points{work.square(0, square.i, square.j), kSquareStride};
    if (square.i == square.j) complete_diagonal(points, square.i);
    FetchQueue upcoming;
    upcoming.push(work.square(0, next.i, next.j), kGridPoints * kSquareStride);
    double total = 0;
    for (Index row = 0; row < work.columns_in(square.i); ++row) {
      Vec<T> sum{};
      for (Index column = 0; column < work.lanes_in(square.j); column += kWidth<T>) {
        upcoming.fetch<Purpose::writing>(4);
        sum += vector_to_residuals(points.data + row * kStrip + column);
      }
      total += lane_sum<T>(sum);
    }
    return square.i == square.j ? total : 2 * total;
  }

  // A point's values times its residuals are a quarter of the gradient by its partner's values.
  void multiply_backward(Index slab) const {
    const Runs steps(work.strips, ceil_div(work.strips, kPanelSquares));
    for (Index p = 0; p < kGridPoints; ++p) {
      for (Index step = 0; step + 1 < steps.count; ++step)
        multiply_backward_step(slab, p, steps[step], p, steps[step + 1]);
      multiply_backward_step(slab, p, steps[steps.count - 1], lesser<Index>(p + 1, kGridPoints - 1), steps[0]);
    }
  }

 private:
  static constexpr Index kStrip = kStripWidth<T>;
  static constexpr Index kSquareSize = WideBuffers<T>::kSquareSize, kSquareStride = WideBuffers<T>::kSquareStride;
  static constexpr Index kPanelSquares = kDepthBlock / kStrip;
  const WideBuffers<T>& work;

  void queue_values(const WideTile& tile, Index slab, FetchQueue& upcoming) const {
    upcoming.push(work.values(slab, tile.point, tile.down.first), tile.down.size() * work.strip_stride);
    upcoming.push(work.values(slab, partner_of(tile.point), tile.across.first), tile.across.size() * work.strip_stride);
  }

  // Adds one slab's share of a square.
  void multiply_square(Index slab, Index point, Square square, FetchQueue& upcoming) const {
    StripProduct<T> product;
    product.rows = work.lanes_in(square.i);
    product.columns = work.lanes_in(square.j);
    product.depth = work.slabs[slab].size();
    product.left = work.values(slab, point, square.i);
    product.left_stride = kSquareSize;
    product.right = work.values(slab, partner_of(point), square.j);
    product.out = work.square(point, square.i, square.j);
    product.accumulate = slab > 0;
    multiply_strips<T, LeftOperand::transposed_strip>(product, upcoming);
  }

  // On the diagonal, only the points up to the centre were multiplied. This takes the identity from
  // them, and gives their transposes to their partners.
  void complete_diagonal(Cells<T> points, Index strip) const {
    constexpr auto& identity = orthogonality::ToomCook<3>::identity;
    const Index lanes = work.lanes_in(strip);
    for (Index p = 0; p <= kCentrePoint; ++p) {
      const T multiple = T(identity[p / kAxisPoints] * identity[p % kAxisPoints]);
      for (Index row = 0; row < work.columns_in(strip); ++row) points.at(p)[row * kStrip + row] -= multiple;
      if (p != kCentrePoint) transpose(lanes, lanes, points.at(p), kStrip, points.at(partner_of(p)), kStrip);
    }
  }

  // For one vector of a square's entries, at every point. Returns the sum of the squared lags.
  static LOWSHOT_INLINE Vec<T> vector_to_residuals(T* entries) {
    Vec<T> lags[kGridPoints];
    auto read_product = [&](int p) { return load(entries + p * kSquareStride); };
    auto keep_lag = [&](int lag, Vec<T> value) { lags[lag] = value; };
    transform_grid<T, Step::interpolate>(read_product, keep_lag);

    Vec<T> sum{};
    LOWSHOT_UNROLL
    for (const Vec<T> lag : lags) sum += lag * lag;

    auto read_lag = [&](int lag) { return lags[lag]; };
    auto write_residual = [&](int p, Vec<T> value) { store(entries + p * kSquareStride, value); };
    transform_grid<T, Step::interpolate_backward>(read_lag, write_residual);
    return sum;
  }

  // Where a point's square (i, j) is, or below the diagonal its transpose.
  const T* stored_square(Index point, Index i, Index j) const {
    return i <= j ? work.square(point, i, j) : work.square(partner_of(point), j, i);
  }

  // Lays the squares (i, j) for every i in `down` end to end, as one strip.
  void pack_residuals(Index point, Range down, Index j, T* panel) const {
    for (Index i = down.first; i < down.end; ++i, panel += kSquareSize) {
      if (i <= j)
        copy_rows(1, kSquareSize, stored_square(point, i, j), 0, panel, 0);
      else
        transpose(kStrip, kStrip, stored_square(point, i, j), kStrip, panel, kStrip);
    }
  }

  void queue_residuals(Index point, Range down, Index j, FetchQueue& upcoming) const {
    for (Index i = down.first; i < down.end; ++i) upcoming.push(stored_square(point, i, j), kSquareSize);
  }

  // Adds the share of the values' strips in `step` to a point's gradient.
  void multiply_backward_step(Index slab, Index point, Range step, Index next_point, Range next_step) const {
    alignas(64) T panel[kPanelSquares * kSquareSize];
    StripProduct<T> product;
    product.rows = work.slabs[slab].size();
    product.depth = lesser(work.side, step.end * kStrip) - step.first * kStrip;
    product.left = work.values(slab, point, step.first);
    product.left_stride = work.strip_stride;
    product.right = panel;
    product.accumulate = step.first > 0;
    for (Index j = 0; j < work.strips; ++j) {
      FetchQueue upcoming;
      if (j + 1 < work.strips)
        queue_residuals(point, step, j + 1, upcoming);
      else
        queue_residuals(next_point, next_step, 0, upcoming);
      if (j < next_step.size()) upcoming.push(work.values(slab, next_point, next_step.first + j), work.strip_stride);

      pack_residuals(point, step, j, panel);
      product.columns = work.lanes_in(j);
      product.out = work.gradients(slab, point, j);
      multiply_strips<T, LeftOperand::row_of_strips>(product, upcoming);
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
