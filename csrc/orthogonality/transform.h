// The per-axis schemes of one layer, applied an axis at a time to cache-sized batches of entries.
#pragma once

#include "common/gemm.h"
#include "common/transpose.h"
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

// Taps to points, points to lags, and the transposes that carry gradients back.
enum class Step { evaluate, interpolate, interpolate_backward, evaluate_backward };

template <int Taps, Step step>
struct ToomCookStep {
  using Tables = orthogonality::ToomCook<Taps>;
  static constexpr int kPoints = 2 * Taps - 1;
  static constexpr int kInputs = step == Step::evaluate ? Taps : kPoints,
                       kOutputs = step == Step::evaluate_backward ? Taps : kPoints;

  static constexpr double factor(int output, int input) {
    if (step == Step::evaluate) return Tables::evaluate[output][input];
    if (step == Step::evaluate_backward) return Tables::evaluate[kPoints - 1 - input][output];
    return step == Step::interpolate ? Tables::interpolate[output][input] : Tables::interpolate[input][output];
  }

  // to[i] = sum_j factor(i, j) from[j]
  template <class T>
  static LOWSHOT_INLINE void mix_vectors(const Vec<T>* from, Vec<T>* to) {
    LOWSHOT_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      Vec<T> sum = splat(T(-0.0));  // the one number whose addition the compiler may drop
      LOWSHOT_UNROLL
      for (int j = 0; j < kInputs; ++j)
        if (factor(i, j) != 0) sum += from[j] * T(factor(i, j));
      to[i] = sum;
    }
  }

  template <class T>
  static void mix(Cells<T> from, Cells<T> to, Index entries) {
    for_vectors<T>(entries, [=](Index e, int count) __attribute__((always_inline)) {
      Vec<T> inputs[kInputs], outputs[kOutputs];
      LOWSHOT_UNROLL
      for (int j = 0; j < kInputs; ++j) inputs[j] = load(from.at(j) + e, count);
      mix_vectors<T>(inputs, outputs);
      LOWSHOT_UNROLL
      for (int i = 0; i < kOutputs; ++i) store(to.at(i) + e, outputs[i], count);
    });
  }
};

// A step along both axes of a 3 x 3 kernel, for one vector of entries. `read(cell)` gives each input,
// and `write(cell, vector)` takes each output.
template <class T, Step step, class Read, class Write>
LOWSHOT_INLINE void transform_grid(Read read, Write write) {
  using Axis = ToomCookStep<3, step>;
  Vec<T> halfway[Axis::kOutputs][Axis::kInputs];
  LOWSHOT_UNROLL
  for (int column = 0; column < Axis::kInputs; ++column) {
    Vec<T> inputs[Axis::kInputs], outputs[Axis::kOutputs];
    LOWSHOT_UNROLL
    for (int row = 0; row < Axis::kInputs; ++row) inputs[row] = read(row * Axis::kInputs + column);
    Axis::template mix_vectors<T>(inputs, outputs);
    LOWSHOT_UNROLL
    for (int row = 0; row < Axis::kOutputs; ++row) halfway[row][column] = outputs[row];
  }
  LOWSHOT_UNROLL
  for (int row = 0; row < Axis::kOutputs; ++row) {
    Vec<T> outputs[Axis::kOutputs];
    Axis::template mix_vectors<T>(halfway[row], outputs);
    LOWSHOT_UNROLL
    for (int column = 0; column < Axis::kOutputs; ++column) write(row * Axis::kOutputs + column, outputs[column]);
  }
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
        partner_evaluation[axis].insert(partner_evaluation[axis].end(), &scheme.evaluate[p * taps[axis]],
                                        &scheme.evaluate[p * taps[axis]] + taps[axis]);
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

  Index lag_count() const { return orthogonality::volume(lags); }

  void evaluate(Batch<T>& batch, Cells<T> destination) const {
    apply<Step::evaluate>(batch, evaluation, taps, points, &destination);
  }
  void interpolate(Batch<T>& batch) const { apply<Step::interpolate>(batch, interpolation, points, lags); }
  void interpolate_backward(Batch<T>& batch, Cells<T> destination) const {
    if (lag_count() == 1) copy_rows(1, batch.entries, batch.at(0), 0, destination.data, 0);
    apply<Step::interpolate_backward>(batch, interpolation, lags, points, &destination);
  }
  // Each point's gradient is read from its partner's cell.
  void evaluate_backward(Batch<T>& batch) const {
    apply<Step::evaluate_backward>(batch, partner_evaluation, points, taps);
  }

 private:
  using Matrices = std::array<std::vector<T>, kAxes>;
  Sizes taps, points, lags;
  Matrices evaluation, partner_evaluation, interpolation;

  template <Step step>
  void apply(Batch<T>& batch, const Matrices& matrices, const Sizes& from, const Sizes& to,
             const Cells<T>* destination = nullptr) const {
    constexpr bool kTransposed = step == Step::interpolate_backward || step == Step::evaluate_backward;
    Index outer = 1, inner = orthogonality::volume(from);
    for (int axis = 0; axis < kAxes; outer *= to[axis++]) {
      if (taps[axis] == 1) continue;
      inner /= from[axis];
      const View<T> matrix =
          kTransposed ? View<T>{matrices[axis].data(), 1, to[axis]} : View<T>{matrices[axis].data(), from[axis]};
      const Cells<T> in = batch.cells, out = destination && inner == 1 ? *destination : batch.spare;
      // Cells that lie end to end are mixed as one long row.
      const Index run = in.stride == batch.entries && out.stride == batch.entries ? inner : 1,
                  entries = run * batch.entries;
      for (Index o = 0; o < outer; ++o) {
        for (Index i = 0; i < inner; i += run) {
          const Cells<T> source{in.at(o * from[axis] * inner + i), inner * in.stride},
              target{out.at(o * to[axis] * inner + i), inner * out.stride};
          if (taps[axis] == 2)
            ToomCookStep<2, step>::mix(source, target, entries);
          else if (taps[axis] == 3)
            ToomCookStep<3, step>::mix(source, target, entries);
          else
            gemm<T>(to[axis], entries, from[axis], matrix, {source.data, source.stride}, {target.data, target.stride});
        }
      }
      batch.cells = out;
      std::swap(batch.spare, batch.other_spare);
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
