// The truncated-SVD backward: one thin product per pair, from the factors that forward saved.
#pragma once

#include "covariance/problem.h"

namespace lowshot::covariance {

// The first position in the sorted index that holds `set` or more.
template <class T>
LOWSHOT_KERNEL Index first_pair_of(const Backward<T>& problem, Index set) {
  if (!problem.sorted_index) return lesser(set, problem.pairs);  // an empty index is null too
  Index low = 0, high = problem.pairs;
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (problem.sorted_index[middle] < set)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

// A task owns some rows of one set and adds its pairs in order: no atomics, and repeatable bits.
template <class T, class Block>
LOWSHOT_KERNEL void gradient_task(Block& block, const Backward<T>& problem, Index task) {
  const Shape& shape = problem.shape;
  const Index tasks_per_set = problem.tasks() / problem.sets, set = task / tasks_per_set, width = shape.factor_width();
  const int first_row = int(task % tasks_per_set) * problem.kRowsPerTask;
  const int rows = lesser(+problem.kRowsPerTask, problem.rows() - first_row);
  const Index weights_at = shape.dimensions + (problem.for_left ? 0 : shape.left_rows) + first_row;
  T* gradient = problem.gradient + (set * problem.rows() + first_row) * shape.dimensions;

  const Index begin = first_pair_of(problem, set), end = first_pair_of(problem, set + 1);
  if (begin == end)
    block.each_cell(rows, shape.dimensions, [&](Index i, Index j) { gradient[i * shape.dimensions + j] = 0; });
  for (Index at = begin; at < end; ++at) {
    const Index pair = problem.order ? problem.order[at] : at;
    const T* factors = problem.factors + pair * shape.rank * width;
    block.multiply(rows, shape.dimensions, shape.rank, View<T>{factors + weights_at, 1, width}, View<T>{factors, width},
                   Output<T>{gradient, shape.dimensions, problem.upstream[pair], at > begin});
  }
}

}  // namespace lowshot::covariance
