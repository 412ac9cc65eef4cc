// What a problem keeps across its chunks: each row's loss and scale term, and the mean's denominator.
#pragma once

#include "prototypes/gpu/head.h"
#include "prototypes/gpu/launchers.h"

namespace lowshot::cuda {

// The sum of term(values[row]) over all rows, in float64, by a whole block.
template <class Value, class Term>
LOWSHOT_KERNEL double sum_rows(const Value* values, Index rows, Term term) {
  constexpr int kAtOnce = 16;  // One block reads every row, so many loads must be in flight.
  double sum = 0;
  LOWSHOT_ROLLED
  for (Index first = thread_rank(); first < rows; first += kAtOnce * kBlockThreads) {
    const int left = int(lesser<Index>(rows - first, kAtOnce * kBlockThreads));
    Value loaded[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i)
      loaded[i] = i * kBlockThreads < left ? read_only(values + first + i * kBlockThreads) : 0;
    for (int i = 0; i < kAtOnce; ++i) sum += i * kBlockThreads < left ? term(loaded[i]) : 0;
  }
  return Group{kBlockThreads}.sum(sum);
}

template <class T>
struct FindDenominator {
  bool wanted;
  prototypes::Targets<T> targets;
  Index rows, classes;
  double* denominator;

  Index blocks() const { return wanted; }
  LOWSHOT_KERNEL void operator()(Index) const {
    double count = targets.mean ? rows : 1;
    if (targets.mean && targets.labels)
      count = sum_rows(targets.labels, rows, [&](Index label) { return targets.count(label, classes); });
    if (thread_rank() == 0) *denominator = count;
  }
};

template <class T>
struct AddUpRows {
  Index rows;
  const T *losses, *scale_terms;
  const double* denominator;
  T *total, *scale_gradient;

  Index blocks() const { return total || scale_gradient; }
  LOWSHOT_KERNEL void operator()(Index) const {
    const double count = denominator ? *denominator : 1;
    if (total) {
      const double sum = sum_rows(losses, rows, [](T loss) { return loss; });
      if (thread_rank() == 0) *total = T(sum / count);
    }
    if (scale_gradient) {
      const double sum = sum_rows(scale_terms, rows, [](T term) { return term; });
      if (thread_rank() == 0) *scale_gradient = T(sum * prototypes::gradient_share(count));
    }
  }
};

template <class T>
LOWSHOT_KERNEL T share_of(const double* denominator) {
  return denominator ? T(prototypes::gradient_share(*denominator)) : 1;
}

template <class T>
class Totals {
 public:
  Totals(Arena& arena, const prototypes::Shape& shape)
      : losses(arena.take<T>(shape.rows())), scale_terms(arena.take<T>(shape.rows())), count(arena.take<double>(1)) {}

  // Null unless the loss is reduced.
  double* denominator(const Problem<T>& problem) const { return problem.total ? count : nullptr; }

  // The chunk as a problem of its own, whose rows report here.
  Problem<T> part(const Problem<T>& whole, Chunk chunk) const {
    const Index classes = whole.shape.classes, dimensions = whole.shape.dimensions;
    const Index row = chunk.first_episode * whole.shape.queries + chunk.first_query;
    const Index out_width = whole.head == Head::cross_entropy ? 1 : whole.head == Head::topk ? whole.k : classes;
    Problem<T> part = whole;
    part.shape = {chunk.episodes, chunk.queries, classes, dimensions};
    if (whole.total) part.out = losses;
    if (whole.scale_gradient) part.scale_terms = scale_terms;
    auto skip = [](auto*& array, Index values) { array = array ? array + values : nullptr; };
    skip(part.queries, row * dimensions), skip(part.query_gradient, row * dimensions);
    skip(part.prototypes, chunk.first_episode * classes * dimensions);
    skip(part.prototype_gradient, chunk.first_episode * classes * dimensions);
    skip(part.targets.labels, row), skip(part.targets.probabilities, row * classes);
    skip(part.out, row * out_width), skip(part.upstream, row * out_width), skip(part.nearest, row * out_width);
    skip(part.distances, row * classes), skip(part.scale_terms, row);
    return part;
  }

  // These two kernels are empty but for the first chunk and the last.
  FindDenominator<T> before(const Problem<T>& whole, Chunk chunk) const {
    const bool is_first = chunk.first_episode == 0 && chunk.first_query == 0;
    return {is_first && whole.total, whole.targets, whole.shape.rows(), whole.shape.classes, count};
  }

  AddUpRows<T> after(const Problem<T>& whole, Chunk chunk) const {
    const bool is_last = chunk.first_episode + chunk.episodes == whole.shape.episodes && ends_episode(whole, chunk);
    if (!is_last) return {};
    return {whole.shape.rows(), losses, scale_terms, denominator(whole), whole.total, whole.scale_gradient};
  }

  static bool ends_episode(const Problem<T>& whole, Chunk chunk) {
    return chunk.first_query + chunk.queries == whole.shape.queries;
  }

 private:
  T *losses, *scale_terms;
  double* count;
};

}  // namespace lowshot::cuda
