// What the prototype kernels are given. All arrays are contiguous.
#pragma once

#include "common/base.h"
#include "common/isa.h"

namespace lowshot::prototypes {

struct Shape {
  Index episodes, queries, classes, dimensions;
  int threads;

  // With few queries or classes, plain differences cost less than preparing a matrix product.
  bool direct() const { return classes <= 12 || queries <= 8; }
};

enum class Head { logits, log_softmax, cross_entropy, topk };

// "Row" is a query's place among all episodes' queries. Arrays that a head has no use for are null.
template <class T>
struct Problem {
  Shape shape;
  Head head;
  const T* queries;     // [episodes, queries, D]
  const T* prototypes;  // [episodes, classes, D]
  T scale;

  const Index* labels;    // [rows], or
  const T* soft_targets;  // [rows, classes]
  Index k;

  T* out;          // [rows, classes] scores, [rows] losses or [rows, k] distances
  T* distances;    // [rows, classes]: kept by a scores forward, and read by its backward
  Index* nearest;  // [rows, k]: likewise for top-k

  // Gradients are formed when `query_gradient` is given.
  const T* upstream;  // shaped like `out`; null means 1
  T weight;  // multiplies `upstream` for the loss
  T* query_gradient;
  T* prototype_gradient;
  T* scale_gradient;  // [rows], to be summed; may be null
};

template <class T>
struct Means {
  const T* in;  // rows [episodes, rows, D], or in backward the gradient of the means
  const Index* labels;  // [episodes, rows], or [rows] when shared
  bool shared_labels;
  Index episodes, rows, classes, dimensions;
  T* out;
};

}  // namespace lowshot::prototypes

namespace lowshot {
LOWSHOT_DECLARE_PER_ISA(
    // 0 when the stack will do.
    template <class T> Index prototypes_workspace(const prototypes::Shape& shape, Index k, bool gradients);
    template <class T> void prototypes_run(const prototypes::Problem<T>& problem, char* workspace);
    template <class T> bool class_means(const prototypes::Means<T>& problem, bool backward, int threads))
}  // namespace lowshot
