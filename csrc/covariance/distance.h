// One pair's covariance distance and the factors of its gradient, for any block policy.
#pragma once

#include "covariance/eigensolver.h"
#include "covariance/problem.h"
#include "covariance/rows.h"

namespace lowshot::covariance {

struct Workspace {
  static constexpr int kChunk = 128;  // rows centred at a time when there are many
  int size, wanted, row_stride, weight_stride;
  Eigensolver solver;
  double *cholesky, *weights, *left_mean, *right_mean, *axes, *centred;

  LOWSHOT_ANYWHERE Workspace(Arena& arena, Shape shape, int solve_lanes)
      : size(shape.few_rows() ? shape.left_rows + shape.right_rows : shape.dimensions),
        wanted(lesser(shape.rank, size)),
        row_stride(int(padded_stride<double>(shape.dimensions))),
        weight_stride(int(padded_stride<double>(shape.few_rows() ? size : kChunk))),
        solver(arena, size, wanted, solve_lanes),
        cholesky(arena.take<double>(shape.few_rows() ? Index(size) * solver.stride : 0)),
        weights(arena.take<double>(Index(wanted) * weight_stride)),
        left_mean(arena.take<double>(row_stride)),
        right_mean(arena.take<double>(row_stride)),
        axes(arena.take<double>(Index(shape.few_rows() ? wanted : 2) * row_stride)),
        centred(arena.take<double>(Index(shape.few_rows() ? size : kChunk) * row_stride)) {}
};

template <class T, class Block>
class PairDistance {
 public:
  LOWSHOT_KERNEL PairDistance(Block& team, const Forward<T>& problem, const Workspace& workspace, Index pair)
      : block(team),
        shape(problem.shape),
        work(workspace),
        solver(workspace.solver),
        factors(problem.factors + pair * shape.rank * shape.factor_width()) {
    int kept = -1;
    if (select(problem.left, pair, shape.left_rows, work.left_mean, left) &&
        select(problem.right, pair, shape.right_rows, work.right_mean, right))
      kept = solve(problem.matrix_noise);

    const T filler = kept < 0 ? T(NAN) : T(0);
    for (int v = greater(kept, 0); v < shape.rank; ++v)
      block.each_unsynced(0, int(shape.factor_width()), [&](int j) { factor(v)[j] = filler; });
    block.once([&] {
      double total = filler;
      for (int v = 0; v < kept; ++v) total += fabs(solver.pairs.values[v]);
      problem.values[pair] = T(total);
    });
  }

 private:
  static constexpr double kResidualTolerance = sizeof(T) == 4 ? 3e-8 : 1e-13;
  // Eigenvalues below these shares of the traces are rounding. Their vectors are arbitrary, and
  // would give equal inputs a gradient of ordinary size.
  static constexpr double kGramNoise = 2e-9, kCovarianceNoise = 1e-14;

  Block& block;
  const Shape& shape;
  const Workspace& work;
  const Eigensolver& solver;
  T* factors;
  RowSet<T> left{}, right{};

  LOWSHOT_KERNEL T* factor(int v) const { return factors + v * shape.factor_width(); }

  LOWSHOT_KERNEL bool select(const Side<T>& side, Index pair, int rows, double* mean, RowSet<T>& chosen) const {
    const Index set = side.index ? side.index[pair] : pair;
    if (set < 0 || set >= side.sets) return false;
    chosen = {side.data + set * rows * shape.dimensions, side.mask ? side.mask + set * rows : nullptr, rows,
              shape.dimensions, mean};
    return true;
  }

  // Returns how many eigenpairs count, or -1 for non-finite input.
  LOWSHOT_KERNEL int solve(double matrix_noise) {
    if (!shape.left_is_matrix) left.find_mean(block);
    right.find_mean(block);
    int size = work.size;
    const double traces = shape.few_rows() ? form_in_row_span(size) : form_difference();
    if (!(traces < INFINITY)) return -1;
    int kept = solver.solve(block, size, work.wanted, kResidualTolerance);
    if (kept <= 0) return kept;

    const double* values = solver.pairs.values;
    double noise = traces * (shape.few_rows() ? kGramNoise : kCovarianceNoise);
    // The traces bound the matrices' size, so only doubtful cases pay for a closer estimate.
    if (shape.left_is_matrix && fabs(values[kept - 1]) <= matrix_noise * (fabs(values[0]) + 2 * traces))
      noise = greater(noise, matrix_noise * greater(fabs(values[0]), 2 * right_spectral_norm()));
    while (kept > 0 && fabs(values[kept - 1]) <= noise) --kept;

    if (shape.few_rows())
      save_from_row_span(kept, size);
    else
      save_from_eigenvectors(kept);
    return kept;
  }

  // With the centred rows stacked as Z, and signs S, the difference is Z' S Z. If Z Z' = L L', then
  // L' S L has the same non-zero eigenvalues. Returns tr Cx + tr Cy, and the rank in `size`.
  LOWSHOT_KERNEL double form_in_row_span(int& size) {
    const int count = work.size, stride = solver.stride;
    left.write_centred(block, 0, left.rows, work.centred, work.row_stride);
    right.write_centred(block, 0, right.rows, work.centred + Index(left.rows) * work.row_stride, work.row_stride);
    const View<double> z{work.centred, work.row_stride}, lt{work.cholesky, stride};
    block.multiply(count, count, shape.dimensions, z, z.transposed(),
                   Output<double>{solver.matrix, stride, 1, false, true});
    const double traces = block.sum(0, count, [&](int i) { return solver.row(i)[i]; });
    if (!(traces < INFINITY)) return traces;

    size = pivoted_cholesky(count);
    for (int side = 0; side < 2; ++side) {
      const View<double> part = lt.from(0, side ? left.rows : 0);
      block.multiply(size, size, side ? right.rows : left.rows, part, part.transposed(),
                     Output<double>{solver.matrix, stride, side ? -1.0 : 1.0, side == 1, true});
    }
    return traces;
  }

  // Writes L' for the Gram matrix, its columns in the rows' own order, and returns the rank.
  // A row is spent once what is left of it is rounding beside its own length.
  LOWSHOT_KERNEL int pivoted_cholesky(int count) {
    const int stride = solver.stride, padded = round_up(count, kTile);
    constexpr int kPanel = 32;
    const View<double> lt{work.cholesky, stride};
    double *remaining = solver.diagonal, *spent_below = solver.off;
    block.each(0, padded, [&](int i) {
      remaining[i] = i < count ? solver.row(i)[i] : 0;
      spent_below[i] = 1.5e-14 * remaining[i];
    });
    for (int rank = 0, folded = 0; rank < count; ++rank) {
      const double most = block.largest(0, padded, [&](int i) { return remaining[i]; });
      if (most == 0) return rank;
      const int pivot = int(block.largest(0, padded, [&](int i) { return remaining[i] == most ? double(i) : 0.0; }));
      double* column = work.cholesky + Index(rank) * stride;
      // Older columns are folded into the Gram matrix a panel at a time, which keeps the rest in cache.
      if (rank - folded == kPanel && count - rank > kPanel) {
        const View<double> panel = lt.from(folded, 0);
        block.multiply(count, count, kPanel, panel.transposed(), panel,
                       Output<double>{solver.matrix, stride, -1, true, true});
        folded = rank;
      }
      const int mirrored = Block::first_stored_column(pivot);
      block.each_unsynced(0, mirrored, [&](int i) { column[i] = solver.row(i)[pivot]; });
      block.each(mirrored, padded, [&](int i) { column[i] = i < count ? solver.row(pivot)[i] : 0; });
      block.multiply(1, padded, rank - folded, lt.from(folded, pivot).transposed(), lt.from(folded, 0),
                     Output<double>{column, stride, -1, true});
      const double scale = 1 / sqrt(most);
      block.each(0, padded, [&](int i) {
        const double before = remaining[i], scaled = column[i] * scale, entry = before > 0 ? scaled : 0;
        const double after = before - entry * entry;
        column[i] = entry;
        remaining[i] = (i != pivot) & (after > spent_below[i]) ? after : 0;
      });
    }
    return count;
  }

  // For an eigenvector w of L' S L, the rows' projections on its axis are L w, and the axis times
  // the eigenvalue is Z' S L w. Normalising that leaves the eigenvalue's sign in the axis.
  LOWSHOT_KERNEL void save_from_row_span(int kept, int rank) {
    const int count = work.size, dimensions = shape.dimensions;
    for (int side = 0; side < 2; ++side) {
      const int first = side ? left.rows : 0, rows = side ? right.rows : left.rows;
      const double scale = 2 * (side ? right.scale : left.scale);
      double* weights = work.weights + first;
      block.multiply(kept, rows, rank, View<double>{solver.pairs.vectors, solver.stride},
                     View<double>{work.cholesky + first, solver.stride},
                     Output<double>{weights, work.weight_stride, side ? -1.0 : 1.0});
      block.each_cell(kept, rows, [&](int v, int i) {
        factor(v)[dimensions + first + i] = T(scale * weights[v * work.weight_stride + i]);
      });
    }
    block.each_cell(kept, count,
                    [&](int v, int i) { work.weights[v * work.weight_stride + i] /= fabs(solver.pairs.values[v]); });
    block.multiply(kept, dimensions, count, View<double>{work.weights, work.weight_stride},
                   View<double>{work.centred, work.row_stride}, Output<double>{work.axes, work.row_stride});
    for (int v = 0; v < kept; ++v) normalise(block, work.axes + Index(v) * work.row_stride, dimensions);
    block.each_cell(kept, dimensions,
                    [&](int v, int j) { factor(v)[j] = T(work.axes[Index(v) * work.row_stride + j]); });
  }

  // Calls body(first row, count) with those rows of `set` centred in the workspace.
  template <class Body>
  LOWSHOT_KERNEL void for_chunks(const RowSet<T>& set, Body body) {
    for (int first = 0; first < set.rows; first += Workspace::kChunk) {
      const int count = lesser(+Workspace::kChunk, set.rows - first);
      set.write_centred(block, first, count, work.centred, work.row_stride);
      body(first, count);
    }
  }

  // Forms the D x D difference and returns the summed traces of the sides that are rows.
  LOWSHOT_KERNEL double form_difference() {
    const int dimensions = shape.dimensions;
    const View<double> z{work.centred, work.row_stride};
    if (shape.left_is_matrix) block.load_symmetric(dimensions, left.data, solver.matrix, solver.stride);
    bool started = shape.left_is_matrix;
    double traces = 0;
    for (int side = shape.left_is_matrix; side < 2; ++side) {
      for_chunks(side ? right : left, [&](int, int count) {
        block.multiply(dimensions, dimensions, count, z.transposed(), z,
                       Output<double>{solver.matrix, solver.stride, side ? -1.0 : 1.0, started, true});
        for (int i = 0; i < count; ++i)
          traces += block.sum(0, dimensions,
                              [&](int j) { return z.data[i * z.row_stride + j] * z.data[i * z.row_stride + j]; });
        started = true;
      });
    }
    return traces;
  }

  LOWSHOT_KERNEL void save_from_eigenvectors(int kept) {
    const int dimensions = shape.dimensions;
    const View<double> axes{solver.pairs.vectors, solver.stride}, z{work.centred, work.row_stride};
    auto sign = [&](int v) { return copysign(1.0, solver.pairs.values[v]); };
    block.each_cell(kept, dimensions, [&](int v, int j) { factor(v)[j] = T(sign(v) * axes(v, j)); });
    if (shape.left_is_matrix)
      block.each_cell(kept, dimensions, [&](int v, int j) { factor(v)[dimensions + j] = T(axes(v, j)); });
    for (int side = shape.left_is_matrix; side < 2; ++side) {
      const int offset = dimensions + (side ? left.rows : 0);
      const double scale = side ? -2 * right.scale : 2 * left.scale;
      for_chunks(side ? right : left, [&](int first, int count) {
        block.multiply(kept, count, dimensions, axes, z.transposed(),
                       Output<double>{work.weights, work.weight_stride, scale});
        block.each_cell(kept, count, [&](int v, int i) {
          factor(v)[offset + first + i] = T(work.weights[v * work.weight_stride + i]);
        });
      });
    }
  }

  // A lower estimate of |Cy|, by power iteration.
  LOWSHOT_KERNEL double right_spectral_norm() {
    const int dimensions = shape.dimensions;
    const View<double> z{work.centred, work.row_stride};
    double *direction = work.axes, *image = work.axes + work.row_stride, norm = 0;
    block.each(0, dimensions, [&](int j) { image[j] = scrambled(j); });
    for (int step = 0; step < 8; ++step) {
      block.each(0, dimensions, [&](int j) { direction[j] = image[j], image[j] = 0; });
      normalise(block, direction, dimensions);
      norm = 0;
      for_chunks(right, [&](int, int count) {
        block.multiply(1, count, dimensions, View<double>{direction, 0}, z.transposed(),
                       Output<double>{work.weights, 0});
        block.multiply(1, dimensions, count, View<double>{work.weights, 0}, z, Output<double>{image, 0, 1, true});
        norm += block.sum(0, count, [&](int i) { return work.weights[i] * work.weights[i]; });
      });
    }
    return norm;
  }
};

}  // namespace lowshot::covariance
