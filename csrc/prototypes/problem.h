// What the prototype kernels are given. All arrays are contiguous.
#pragma once

#include "common/base.h"
#include "common/isa.h"

namespace lowshot::prototypes {

struct Shape {
  Index episodes, queries, classes, dimensions;
  int threads = 0;  // on the CPU

  LOWSHOT_ANYWHERE Index rows() const { return episodes * queries; }

  // On the CPU, with few queries or classes, plain differences cost less than preparing a matrix product.
  bool direct() const { return classes <= 12 || queries <= 8; }
};

enum class Head { logits, log_softmax, cross_entropy, topk };

// The loss's targets and options, with the meanings that torch's cross_entropy gives them.
template <class T>
struct Targets {
  const Index* labels;     // [rows], or
  const T* probabilities;  // [rows, classes]
  const T* class_weights;  // [classes], or null
  Index ignored_label;
  T smoothing;
  bool mean;  // whether the total is a mean and not a sum

  LOWSHOT_ANYWHERE bool reweighted() const { return class_weights || smoothing != 0; }
  LOWSHOT_ANYWHERE bool is_ignored(Index row) const { return labels && labels[row] == ignored_label; }
  LOWSHOT_ANYWHERE bool is_stray(Index row, Index classes) const {
    return labels && !is_ignored(row) && (labels[row] < 0 || labels[row] >= classes);
  }

  // What minus the log-probability of class c is multiplied by, in a row that is not ignored.
  LOWSHOT_ANYWHERE T at(Index row, Index c, Index classes) const {
    const T given = labels ? T(labels[row] == c) : probabilities[row * classes + c];
    const T smoothed = given * (1 - smoothing) + smoothing / T(classes);
    return class_weights ? class_weights[c] * smoothed : smoothed;
  }

  // What a label adds to the mean's denominator.
  LOWSHOT_ANYWHERE T count(Index label, Index classes) const {
    if (label == ignored_label) return 0;
    return class_weights && 0 <= label && label < classes ? class_weights[label] : 1;
  }
};

// What gradients are multiplied by. As in torch, a mean of nothing is NaN but its gradient is zero.
LOWSHOT_ANYWHERE double gradient_share(double denominator) { return denominator == 0 ? 0 : 1 / denominator; }

// "Row" is a query's place among all episodes' queries. Arrays that a head has no use for are null.
template <class T>
struct Problem {
  Shape shape;
  Head head;
  const T* queries;     // [episodes, queries, D]
  const T* prototypes;  // [episodes, classes, D]
  T scale;
  const T* scale_at;  // replaces `scale` if it is not null
  Targets<T> targets;
  Index k;

  T* out;          // [rows, classes] scores, [rows] losses or [rows, k] distances
  T* distances;    // [rows, classes]: kept by a scores forward, and read by its backward
  Index* nearest;  // [rows, k]: likewise for top-k
  T* total;        // the reduced loss, in place of `out`

  // Gradients are formed when `query_gradient` is given.
  const T* upstream;  // shaped like `out`; null means 1
  T* query_gradient;
  T* prototype_gradient;
  T* scale_gradient;  // one number; may be null

  // The launchers fill these in.
  T weight = 1;              // on the CPU, what multiplies the loss's gradients
  T* scale_terms = nullptr;  // [rows], whose sum is the scale's gradient
};

template <class T>
struct Means {
  const T* in;          // rows [episodes, rows, D], or in backward the gradient of the means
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
