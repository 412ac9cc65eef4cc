// Squared distances by plain differences, and the heads on them.
#pragma once

#include "prototypes/gpu/head.h"

namespace lowshot::cuda {

// Runs a row's head on distances in global memory. `weights` is [rows, classes], and may be the same array.
template <class T>
LOWSHOT_KERNEL void run_stored_head(const Problem<T>& problem, Group group, Index row, bool active, const T* distances,
                                    T* weights) {
  const int classes = active ? int(problem.shape.classes) : 0;
  distances += row * classes, weights += row * classes;
  RowHead<T>(problem, group, row, active, distances).run([&](auto weight) {
    group.each_quad(classes, [&](int first) {
      store_quad(weights, first, classes, weight(first, load_quad(distances, first, classes)));
    });
  });
}

template <class T>
struct StoredHeads {
  Problem<T> problem;
  const T* distances;
  T* weights;
  Group group = group_for_classes(problem.shape.classes);

  Index blocks() const { return ceil_div(problem.shape.rows(), group.per_block()); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index row = group.number(block);
    run_stored_head(problem, group, row, row < problem.shape.rows(), distances, weights);
  }
};

// A warp takes four queries against eight classes at a time, and each lane ends up with one pair.
// Where a task covers all the classes it goes on to the four heads, which saves an episode a launch.
template <class T>
struct DirectDistances {
  static constexpr int kRows = 4, kClasses = kWarp / kRows;
  static constexpr Index kMaxFusedClasses = 256, kClassRun = 2 * kClasses;
  static constexpr Index kBusyWarps = 2048;
  static constexpr Index kMaxNarrow = 8;  // So few dimensions would leave most lanes idle.

  Problem<T> problem;
  T *distances, *weights;
  bool with_heads = problem.shape.classes <= kMaxFusedClasses;
  Index row_tiles = ceil_div(problem.shape.queries, kRows);
  Index class_runs = with_heads ? 1 : ceil_div(problem.shape.classes, kClassRun);
  // With too few queries to fill the GPU, a whole block shares out one task's classes.
  int warps = (with_heads && problem.shape.classes > kClasses && problem.shape.episodes * row_tiles < kBusyWarps)
                  ? kBlockWarps
                  : 1;

  Index blocks() const { return ceil_div(problem.shape.episodes * row_tiles * class_runs * warps, kBlockWarps); }

  LOWSHOT_KERNEL void operator()(Index block) const {
    const prototypes::Shape& shape = problem.shape;
    const Index task = warps == 1 ? block * kBlockWarps + warp_rank() : block,
                episode = task / (row_tiles * class_runs);
    if (episode >= shape.episodes) return;
    const Index first_query = task % row_tiles * kRows, first_row = episode * shape.queries + first_query;
    const Index first_class = with_heads ? warp_rank() % warps * kClasses : task / row_tiles % class_runs * kClassRun;
    const Index end_class = with_heads ? shape.classes : lesser(shape.classes, first_class + kClassRun);
    const int rows = int(lesser<Index>(kRows, shape.queries - first_query));
    const int own_row = lane_rank() / kClasses, own_class = lane_rank() % kClasses;
    const T* queries = problem.queries + first_row * shape.dimensions;

    for (Index c = first_class; c < end_class; c += warps * kClasses) {
      const T* prototypes = problem.prototypes + (episode * shape.classes + c) * shape.dimensions;
      const int classes = int(lesser<Index>(kClasses, end_class - c));
      const T distance = shape.dimensions <= kMaxNarrow
                             ? one_pair(queries, lesser(own_row, rows - 1), prototypes, lesser(own_class, classes - 1))
                             : all_pairs(queries, rows, prototypes, classes);
      if (own_row < rows && own_class < classes)
        distances[(first_row + own_row) * shape.classes + c + own_class] = distance;
    }
    if (!with_heads) return;
    if (warps == 1)
      sync_warp();
    else
      sync_block();
    const Group head{warps == 1 ? kClasses : kWarp};
    const int head_row = warps == 1 ? own_row : warp_rank();
    run_stored_head(problem, head, first_row + head_row, head_row < rows, distances, weights);
  }

  LOWSHOT_KERNEL T one_pair(const T* queries, int row, const T* prototypes, int c) const {
    const int dimensions = int(problem.shape.dimensions);
    T sum = 0;
    for (int k = 0; k < dimensions; ++k) {
      const T gap = read_only(queries + row * dimensions + k) - read_only(prototypes + c * dimensions + k);
      sum += gap * gap;
    }
    return sum;
  }

  // Lanes share out the dimensions. Rows and classes past the edge repeat the last one.
  LOWSHOT_KERNEL T all_pairs(const T* queries, int rows, const T* prototypes, int classes) const {
    const int dimensions = int(problem.shape.dimensions);
    T sums[kWarp] = {};
#pragma unroll(sizeof(T) == 4 && !kTightOnRegisters ? 2 : 1)
    for (int k = lane_rank(); k < dimensions; k += kWarp) {
      T query[kRows];
      for (int i = 0; i < kRows; ++i) query[i] = read_only(queries + (lesser(i, rows - 1) * dimensions + k));
      for (int c = 0; c < kClasses; ++c) {
        const T prototype = read_only(prototypes + (lesser(c, classes - 1) * dimensions + k));
        for (int i = 0; i < kRows; ++i) sums[i * kClasses + c] += (query[i] - prototype) * (query[i] - prototype);
      }
    }
    return sum_to_own_lane<kWarp / 2>(sums);
  }

  // Lane i gets the warp's total of sums[i]. At each step, lanes swap the half that the other one keeps.
  template <int Kept>
  LOWSHOT_KERNEL static T sum_to_own_lane(T (&sums)[kWarp]) {
    const bool is_upper = lane_rank() & Kept;
#pragma unroll
    for (int i = 0; i < Kept; ++i) {
      const T lower = sums[i], upper = sums[i + Kept];
      sums[i] = (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, Kept);
    }
    if constexpr (Kept == 1)
      return sums[0];
    else
      return sum_to_own_lane<Kept / 2>(sums);
  }
};

}  // namespace lowshot::cuda
