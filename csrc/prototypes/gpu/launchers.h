// The prototype ops' CUDA launchers.
#pragma once

#include "common/stream.h"
#include "prototypes/problem.h"

namespace lowshot::cuda {

// The queries that are worked on at one time: whole episodes, or some queries of one episode.
// A problem's chunks are run in order, on one workspace.
struct Chunk {
  Index first_episode, episodes, first_query, queries;
};

// Classes and dimensions are padded to a multiple of this, since cuBLAS is far slower on rows that are not aligned.
constexpr int kSplitAlignment = 16;

// The arrays that torch multiplies between the steps of a split problem. split_operands.h describes them.
struct SplitArrays {
  void *queries, *prototypes, *products;
  void *weights, *stacked_prototypes, *query_pulls, *weighted_queries, *class_pulls;
  Index padded_dimensions, padded_classes, weighted_width, pieces, piece_rows;
};

enum class SplitStep { operands, head, query_gradient, prototype_gradient };

// By plain differences, which never cancel.
template <class T>
struct DirectRoute {
  using Problem = prototypes::Problem<T>;
  static Index workspace_bytes(const prototypes::Shape& shape, Chunk chunk, bool gradients);
  static void run(const Problem& problem, Chunk chunk, char* workspace, Stream stream);

  // `class_sums` is float64 scratch, shaped like the prototypes.
  static void topk_gradients(const Problem& problem, double* class_sums, Stream stream);

  // Multiplies a loss's three gradients, in place, by one number that is on the device.
  static void scale_gradients(const T* factor, T* const (&gradients)[3], const Index (&sizes)[3], Stream stream);
};

// By matrix products on tensor cores, which the caller makes between the steps.
template <class T>
struct SplitRoute {
  using Problem = prototypes::Problem<T>;
  static Index workspace_bytes(const prototypes::Shape& shape, Chunk chunk, bool gradients);
  static void run(SplitStep step, const Problem& problem, Chunk chunk, const SplitArrays& arrays, char* workspace,
                  Stream stream);
};

// `shares` is [episodes, classes]: one over each class's count, which forward writes and backward reads.
template <class T>
struct ClassMeans {
  using Means = prototypes::Means<T>;
  // With no scratch, each class looks through all labels. Otherwise rows are added atomically to
  // float64 scratch [copies, episodes, classes + 1, D + 1].
  static void forward(const Means& problem, T* shares, double* scratch, Index copies, Stream stream);
  static void backward(const Means& problem, const T* shares, Stream stream);
};

}  // namespace lowshot::cuda
