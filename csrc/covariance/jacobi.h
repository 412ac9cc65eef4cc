// The eigenpairs of a tiny symmetric matrix by Jacobi rotations, which have no set-up to pay for.
#pragma once

#include "covariance/tridiagonal.h"

namespace lowshot::covariance {

constexpr int kMaxJacobiSize = 5;  // the basis borrows TridiagonalScratch::factors, which has room for 6

// For one thread. Reads and destroys the upper triangle of `matrix`, whose entries are of order 1.
// `basis` is room for size x size numbers.
LOWSHOT_KERNEL void jacobi_eigenpairs(double* matrix, int stride, int size, int wanted, double* basis, Eigenpairs out) {
  auto at = [&](int i, int j) -> double& { return matrix[lesser(i, j) * stride + greater(i, j)]; };
  for (int i = 0; i < size; ++i)
    for (int j = 0; j < size; ++j) basis[i * size + j] = i == j;

  for (bool rotated = true; rotated;) {
    rotated = false;
    for (int p = 0; p < size; ++p) {
      for (int q = p + 1; q < size; ++q) {
        const double off = at(p, q), gap = at(q, q) - at(p, p);
        if (fabs(off) < 1e-17) continue;
        rotated = true;
        // The smaller of the two angles that make the entry zero.
        const double tangent = 2 * off / (gap + copysign(sqrt(gap * gap + 4 * off * off), gap));
        const double cosine = 1 / sqrt(1 + tangent * tangent), sine = tangent * cosine;
        auto rotate = [&](double& a, double& b) {
          const double before = a;
          a = cosine * before - sine * b, b = sine * before + cosine * b;
        };
        at(p, p) -= tangent * off, at(q, q) += tangent * off, at(p, q) = 0;
        for (int k = 0; k < size; ++k) {
          if (k != p && k != q) rotate(at(k, p), at(k, q));
          rotate(basis[p * size + k], basis[q * size + k]);
        }
      }
    }
  }

  for (int v = 0, taken = 0; v < wanted; ++v) {
    int best = -1;
    for (int i = 0; i < size; ++i)
      if (!(taken >> i & 1) && (best < 0 || fabs(at(i, i)) > fabs(at(best, best)))) best = i;
    taken |= 1 << best;
    out.values[v] = at(best, best);
    for (int j = 0; j < kTile; ++j) out.vectors[v * out.stride + j] = j < size ? basis[best * size + j] : 0;
  }
}

}  // namespace lowshot::covariance
