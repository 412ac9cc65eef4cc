// The eigenpairs of largest magnitude of a dense symmetric matrix.
//
// Householder reduction builds the same tridiagonal matrix as Lanczos, and its outer eigenvalues
// settle long before the end. So the reduction stops as soon as a certificate proves that the
// unreduced rest hides nothing larger. Without that proof it runs on, and is then exact.
#pragma once

#include "covariance/jacobi.h"
#include "covariance/tridiagonal.h"

namespace lowshot::covariance {

struct Eigensolver {
  int stride;
  double *diagonal, *off, *reflector, *previous, *correction, *product;
  Eigenpairs pairs;
  TridiagonalScratch scratch;
  double* matrix;  // the caller fills its stored cells; solving destroys them

  LOWSHOT_ANYWHERE Eigensolver(Arena& arena, int size, int wanted, int solve_lanes)
      : stride(int(padded_stride<double>(size))),
        diagonal(arena.take<double>(stride)),
        off(arena.take<double>(stride + 1)),
        reflector(arena.take<double>(stride)),
        previous(arena.take<double>(stride)),
        correction(arena.take<double>(stride)),
        product(arena.take<double>(stride)),
        pairs{arena.take<double>(wanted), arena.take<double>(Index(wanted) * stride), stride},
        scratch(arena, size, wanted, solve_lanes),
        matrix(arena.take<double>(Index(round_up(size, kTile)) * stride)) {}

  // Fills `pairs` and returns how many: at most `wanted`, 0 for a zero matrix, -1 for a non-finite one.
  // `tolerance` bounds the residuals of an early stop, relative to the largest eigenvalue.
  template <class Block>
  LOWSHOT_KERNEL int solve(Block& block, int size, int wanted, double tolerance) const {
    const int padded = round_up(size, kTile);
    wanted = lesser(wanted, size);
    block.each_cell(padded - size, padded, [&](int i, int j) { row(size + i)[j] = 0; });
    block.each_cell(size, padded - size, [&](int i, int j) { row(i)[size + j] = 0; });

    // Scale to order 1, so that no square below overflows or vanishes.
    const double peak = block.largest_stored(padded, [&](int i, int j) { return fabs(row(i)[j]); });
    const double shrink = 1 / greater(peak, 1e-300);
    const double squares = block.sum_stored(padded, [&](int i, int j) {
      const double entry = row(i)[j] *= shrink;
      return entry * entry * (j > i ? 2.0 : j == i ? 1.0 : 0.0);
    });
    if (!(squares < INFINITY)) return -1;
    if (squares == 0) return 0;
    if (size <= kMaxJacobiSize)
      block.once([&] { jacobi_eigenpairs(matrix, stride, size, wanted, scratch.factors, pairs); });
    else
      reduce_and_solve(block, size, wanted, squares, tolerance);
    block.each(0, wanted, [&](int v) { pairs.values[v] /= shrink; });
    return wanted;
  }

  LOWSHOT_KERNEL double* row(int i) const { return matrix + Index(i) * stride; }

 private:
  template <class Block>
  LOWSHOT_KERNEL void reduce_and_solve(Block& block, int size, int wanted, double squares, double tolerance) const {
    const int padded = round_up(size, kTile);
    double unreduced = squares * (1 + 1e-13 * size);  // covers the rounding in what is subtracted from it
    block.each(0, padded, [&](int j) { previous[j] = correction[j] = product[j] = off[j] = 0; });
    int reduced = 0;
    for (bool done = false; !done;) {
      unreduced -= reduce_row(block, reduced++, padded);
      const Tridiagonal t{diagonal, off, reduced};
      const double rest = sqrt(greater(unreduced, 0.0));
      done = reduced == size;
      if (done || (worth_checking(reduced, size, wanted) && count_beyond(t, rest) >= wanted)) {
        tridiagonal_eigenpairs(block, t, wanted, scratch, pairs);
        done = done || block.share(certified(t, wanted, rest, tolerance));
      }
    }

    const int filled = round_up(reduced, kTile);
    block.each_cell(wanted, padded - filled, [&](int v, int j) { pairs.vectors[Index(v) * stride + filled + j] = 0; });
    for (int k = reduced - 2; k >= 0; --k)
      block.subtract_projections(pairs.vectors, wanted, stride, row(k), k / kTile * kTile, padded);
  }

  // Adds row k to the tridiagonal matrix and returns the squared Frobenius norm that this explains.
  // Row k keeps its reflector x, for I - x x'. Applying it to the rest waits for the next row's pass.
  template <class Block>
  LOWSHOT_KERNEL double reduce_row(Block& block, int k, int padded) const {
    const int first = k / kTile * kTile;
    double *current = row(k), *x = reflector, *v = previous, *w = correction, *y = product;
    const double v_k = v[k], w_k = w[k];
    const double entry = current[k] - 2 * v_k * w_k;
    const double head = k + 1 < padded ? current[k + 1] - v_k * w[k + 1] - w_k * v[k + 1] : 0;
    const double squares = block.sum(first, padded, [&](int j) {
      const double updated = current[j] - v_k * w[j] - w_k * v[j], live = j > k ? updated : 0;
      x[j] = live;
      return live * live;
    });
    const double norm = copysign(sqrt(squares), head);
    const double scale = squares > 1e-200 ? 1 / sqrt(squares + norm * head) : 0;
    block.each(first, padded, [&](int j) {
      const double v_j = v[j], w_j = w[j];
      current[j] = x[j] = (x[j] + (j == k + 1 ? norm : 0)) * scale;
      v[j] = j > k ? v_j : 0, w[j] = j > k ? w_j : 0;
    });
    block.once([&] { diagonal[k] = entry, off[k + 1] = -norm; });

    block.update_and_multiply(matrix, stride, k + 1, padded, v, w, x, y);
    const double half_dot = 0.5 * block.sum(first, padded, [&](int j) { return x[j] * y[j]; });
    block.each(first, padded, [&](int j) {
      const double next = y[j] - half_dot * x[j];
      v[j] = x[j], w[j] = j > k ? next : 0;
    });
    return entry * entry + 2 * squares;
  }

  // A check solves the tridiagonal matrix, so it pays only while much of the reduction is left.
  LOWSHOT_KERNEL static bool worth_checking(int reduced, int size, int wanted) {
    const double left = size - reduced;
    return reduced % 16 == 0 && reduced > wanted && left * left * left > 6e3 * reduced * greater(wanted, 10);
  }

  // The matrix is now [[t, b], [b, B]], joined by one entry b, with |B| <= rest. For u > rest, eliminating
  // B - u moves t's last entry by at most b^2 / (u - rest). If that sends no further eigenvalue
  // beyond +-u, t already has all that lie there, repeated ones included.
  LOWSHOT_KERNEL bool certified(Tridiagonal t, int wanted, double rest, double tolerance) const {
    const double b = off[t.size], allowed = tolerance * fabs(pairs.values[0]);
    for (int v = 0; v < wanted; ++v)
      if (fabs(b * pairs.vectors[Index(v) * stride + t.size - 1]) > allowed) return false;
    const double u = fabs(pairs.values[wanted - 1]) + 2 * allowed;
    return rest < u && count_beyond(t, u, b * b / (u - rest)) == count_beyond(t, u);
  }
};

}  // namespace lowshot::covariance
