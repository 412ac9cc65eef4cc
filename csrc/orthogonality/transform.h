// The per-axis schemes of one layer, applied an axis at a time to cache-sized batches of entries.
#pragma once

#include "common/gemm.h"
#include "orthogonality/problem.h"
#include "orthogonality/scheme.h"

namespace lowshot::LOWSHOT_ISA {

using orthogonality::kAxes;
using orthogonality::Sizes;

inline Sizes points_for(const Sizes& taps) {
  using orthogonality::point_count;
  return {point_count(taps[0]), point_count(taps[1]), point_count(taps[2])};
}

inline Sizes lags_for(const Sizes& taps) { return {2 * taps[0] - 1, 2 * taps[1] - 1, 2 * taps[2] - 1}; }

// A batch is [grid..., entries]. Each step reads `data` and leaves its result there, by way of `spare`.
template <class T>
struct Batch {
  T *data, *spare;
  Index entries;

  T* at(Index cell) const { return data + cell * entries; }
};

template <class T>
class Transforms {
 public:
  std::vector<Index> partner{0};
  std::vector<T> identity{1};

  explicit Transforms(const Sizes& kernel) : taps(kernel), points(points_for(taps)), lags(lags_for(taps)) {
    for (int axis = 0; axis < kAxes; ++axis) {
      if (taps[axis] == 1) continue;
      const orthogonality::Scheme scheme = orthogonality::scheme_for(taps[axis]);
      evaluation[axis].assign(scheme.evaluate.begin(), scheme.evaluate.end());
      interpolation[axis].assign(scheme.interpolate.begin(), scheme.interpolate.end());
      std::vector<Index> partners;
      std::vector<T> identities;
      for (std::size_t outer = 0; outer < partner.size(); ++outer) {
        for (Index p = 0; p < points[axis]; ++p) {
          partners.push_back(partner[outer] * points[axis] + scheme.partner[p]);
          identities.push_back(identity[outer] * T(scheme.identity[p]));
        }
      }
      partner.swap(partners), identity.swap(identities);
    }
  }

  void evaluate(Batch<T>& batch) const { apply(batch, evaluation, taps, points, false); }
  void evaluate_backward(Batch<T>& batch) const { apply(batch, evaluation, points, taps, true); }
  void interpolate(Batch<T>& batch) const { apply(batch, interpolation, points, lags, false); }
  void interpolate_backward(Batch<T>& batch) const { apply(batch, interpolation, lags, points, true); }

 private:
  using Matrices = std::array<std::vector<T>, kAxes>;
  Sizes taps, points, lags;
  Matrices evaluation, interpolation;

  void apply(Batch<T>& batch, const Matrices& matrices, const Sizes& from, const Sizes& to, bool transposed) const {
    Index outer = 1, inner = orthogonality::volume(from) * batch.entries;
    for (int axis = 0; axis < kAxes; outer *= to[axis++]) {
      inner /= from[axis];
      if (taps[axis] == 1) continue;
      const View<T> matrix = transposed ? View<T>{matrices[axis].data(), 1, to[axis]} : View<T>{matrices[axis].data(), from[axis]};
      for (Index o = 0; o < outer; ++o)
        gemm<T>(to[axis], inner, from[axis], matrix, {batch.data + o * from[axis] * inner, inner}, {batch.spare + o * to[axis] * inner, inner});
      std::swap(batch.data, batch.spare);
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
