#include "orthogonality/scale_free.h"

#include <numeric>

#include "common/parallel.h"
#include "common/simd.h"

namespace lowshot::LOWSHOT_ISA {
namespace {

constexpr Index kRun = 1 << 14;  // weights in one task

// Calls body(task, first, end) over [0, size).
template <class Body>
void for_runs(Index size, int threads, Body body) {
  parallel_for(ceil_div(size, kRun), threads_for(double(size), threads),
               [&](Index task, int) { body(task, task * kRun, lesser(size, (task + 1) * kRun)); });
}

template <class T>
double sum_of_squares(const T* values, Index size, int threads) {
  std::vector<double> sums(ceil_div(size, kRun));
  for_runs(size, threads, [&](Index task, Index first, Index end) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Index i = first; i < end; ++i) sum += double(values[i]) * values[i];
    sums[task] = sum;
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

template <class T>
double scale_free_penalty(const orthogonality::Layer& layer, const T* weight, T* gradient, T* normalised,
                          char* workspace, int threads) {
  const Index size = layer.groups * layer.group_size();
  const double singular_values = double(layer.groups * layer.side()), squares = sum_of_squares(weight, size, threads);
  const T scale = squares == 0 ? 0 : T(std::sqrt(singular_values / squares));
  for_runs(size, threads, [&](Index, Index first, Index end) {
    for (Index i = first; i < end; ++i) normalised[i] = weight[i] * scale;
  });
  const double found = penalty(layer, normalised, gradient, workspace, threads);
  const double variance = squares == 0 ? 0 : found / singular_values;
  if (gradient) {
    // Normalising removes the gradient's part along the weight, which is 4 * variance times the normalised weight.
    const T along = T(4 * variance), factor = T(scale / (singular_values * (1 + variance) * (1 + variance)));
    for_runs(size, threads, [&](Index, Index first, Index end) {
      for (Index i = first; i < end; ++i) gradient[i] = (gradient[i] - along * normalised[i]) * factor;
    });
  }
  return variance / (1 + variance);
}

template double scale_free_penalty(const orthogonality::Layer&, const float*, float*, float*, char*, int);
template double scale_free_penalty(const orthogonality::Layer&, const double*, double*, double*, char*, int);

}  // namespace lowshot::LOWSHOT_ISA
