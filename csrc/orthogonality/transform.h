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

// A row of entries for each cell of a grid of taps, points or lags.
template <class T>
struct Cells {
  T* data;
  Index stride;

  T* at(Index cell) const { return data + cell * stride; }
};

// Each step reads `cells` and leaves its result there, taking turns with the two scratch areas.
template <class T>
struct Batch {
  Cells<T> cells, spare, other_spare;
  Index entries;

  T* at(Index cell) const { return cells.at(cell); }
};

// to[i] = sum_j matrix(i, j) from[j]. The schemes for short kernels keep their inputs in registers.
template <class T>
void mix_cells(View<T> matrix, Index outputs, Index inputs, Cells<T> from, Cells<T> to, Index entries) {
  if (inputs > 5 || outputs > 5) return gemm<T>(outputs, entries, inputs, matrix, {from.data, from.stride}, {to.data, to.stride});
  with_constant<5>(int(inputs), [&](auto input_count) {
    with_constant<5>(int(outputs), [&](auto output_count) {
      constexpr int kInputs = input_count, kOutputs = output_count;
      T factors[kOutputs][kInputs];
      for (int i = 0; i < kOutputs; ++i)
        for (int j = 0; j < kInputs; ++j) factors[i][j] = matrix(i, j);
      for_vectors<T>(entries, [=](Index e, int count) __attribute__((always_inline)) {
        Vec<T> values[kInputs];
        LOWSHOT_UNROLL
        for (int j = 0; j < kInputs; ++j) values[j] = load(from.at(j) + e, count);
        LOWSHOT_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          Vec<T> sum = values[0] * factors[i][0];
          LOWSHOT_UNROLL
          for (int j = 1; j < kInputs; ++j) sum += values[j] * factors[i][j];
          store(to.at(i) + e, sum, count);
        }
      });
    });
  });
}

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
      for (const Index p : scheme.partner)
        partner_evaluation[axis].insert(partner_evaluation[axis].end(), &scheme.evaluate[p * taps[axis]], &scheme.evaluate[p * taps[axis]] + taps[axis]);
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

  void evaluate(Batch<T>& batch, Cells<T> destination) const { apply(batch, evaluation, taps, points, false, &destination); }
  // Each point's gradient is read from its partner's cell.
  void evaluate_backward(Batch<T>& batch) const { apply(batch, partner_evaluation, points, taps, true); }
  void interpolate(Batch<T>& batch) const { apply(batch, interpolation, points, lags, false); }
  void interpolate_backward(Batch<T>& batch) const { apply(batch, interpolation, lags, points, true); }

 private:
  using Matrices = std::array<std::vector<T>, kAxes>;
  Sizes taps, points, lags;
  Matrices evaluation, partner_evaluation, interpolation;

  void apply(Batch<T>& batch, const Matrices& matrices, const Sizes& from, const Sizes& to, bool transposed,
             const Cells<T>* destination = nullptr) const {
    Index outer = 1, inner = orthogonality::volume(from);
    for (int axis = 0; axis < kAxes; outer *= to[axis++]) {
      inner /= from[axis];
      if (taps[axis] == 1) continue;
      const View<T> matrix = transposed ? View<T>{matrices[axis].data(), 1, to[axis]} : View<T>{matrices[axis].data(), from[axis]};
      const Cells<T> in = batch.cells, out = destination && inner == 1 ? *destination : batch.spare;
      // Cells that lie end to end are mixed as one long row.
      const Index run = in.stride == batch.entries && out.stride == batch.entries ? inner : 1;
      for (Index o = 0; o < outer; ++o)
        for (Index i = 0; i < inner; i += run)
          mix_cells<T>(matrix, to[axis], from[axis], {in.at(o * from[axis] * inner + i), inner * in.stride},
                       {out.at(o * to[axis] * inner + i), inner * out.stride}, run * batch.entries);
      batch.cells = out;
      std::swap(batch.spare, batch.other_spare);
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
