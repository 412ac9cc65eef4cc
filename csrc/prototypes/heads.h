// What each op makes of one query's squared distances.
//
// A head's backward writes `weights`: twice the derivative by each distance, so that the query's
// gradient is sum_c weight (q - p).
#pragma once

#include <algorithm>
#include <limits>

#include "common/simd.h"
#include "prototypes/problem.h"

namespace lowshot::LOWSHOT_ISA {

// exp(x) for x <= 0. Results too small to matter become 0, since subnormal numbers slow products down.
template <class T>
LOWSHOT_INLINE Vec<T> exp_of_negative(Vec<T> x) {
  constexpr bool single = sizeof(T) == 4;
  constexpr int kFractionBits = std::numeric_limits<T>::digits - 1, kTerms = single ? 7 : 13;
  constexpr T kFloor = single ? -60 : -600, kRounder = T(1.5) * T(IntegerLike<T>(1) << kFractionBits);
  typedef std::make_unsigned_t<IntegerLike<T>> Bits __attribute__((vector_size(kVectorBytes)));
  const Vec<T> rounded = x * T(1.4426950408889634) + kRounder, exponent = rounded - kRounder;
  const Vec<T> rest = x - exponent * T(0.693359375) + exponent * T(2.1219444005469058277e-4);
  Vec<T> series = splat(T(1));
  double factorial = 1;
  for (int n = 2; n <= kTerms; ++n) factorial *= n;
  series *= T(1 / factorial);
  LOWSHOT_UNROLL
  for (int n = kTerms; n > 0; --n) factorial /= n, series = series * rest + T(1 / factorial);
  const Vec<T> power = Vec<T>((Bits(rounded) << kFractionBits) + Bits(splat(T(1))));
  return x < kFloor ? Vec<T>{} : series * power;
}

// Logits are taken relative to the best distance before they are scaled, which rounds least.
template <class T>
struct Softmax {
  T scale, best;
  T rest;  // the terms' total less the best one's, which is 1. A confident row's digits are all in it.

  // Leaves exp(logit - largest logit) in `terms`.
  Softmax(const T* distances, Index classes, T logit_scale, T* terms) : scale(logit_scale) {
    const T sign = scale < 0 ? 1 : -1;
    const Vec<T> lowest = splat(-std::numeric_limits<T>::infinity());
    Vec<T> most = lowest;
    for_vectors<T>(classes, [&](Index c, int count) __attribute__((always_inline)) {
      const Vec<T> value = first_lanes<T>(count) ? load(distances + c, count) * sign : lowest;
      most = most < value ? value : most;
    });
    best = lane_max<T>(most) * sign;
    const T from = best, factor = scale;
    int ties = 0;
    rest = row_sum<T>(classes, [&](Index c, int count) __attribute__((always_inline)) {
      const Vec<T> gap = from - load(distances + c, count), term = exp_of_negative<T>(gap * factor);
      store(terms + c, term, count);
      ties += count - __builtin_popcount(lanes_not_at_least<T>(Vec<T>{}, gap * sign, count));
      return gap == 0 ? Vec<T>{} : term;
    });
    rest += T(ties - 1);
  }

  T log_total() const { return std::log1p(rest); }

  // The derivative by each logit of -sum target * log_softmax, where the targets sum to `mass`.
  LOWSHOT_INLINE Vec<T> derivative(Vec<T> distances, Vec<T> terms, Vec<T> targets, T mass) const {
    const T inverse_total = 1 / (1 + rest);
    return distances == best ? (mass - targets - targets * rest) * inverse_total
                             : terms * (mass * inverse_total) - targets;
  }
};

template <class T>
struct Neighbour {
  T key;  // the distance, or infinity for NaN
  Index index;
  bool operator<(const Neighbour& other) const { return key < other.key || (key == other.key && index < other.index); }
};

template <class T>
class RowHead {
 public:
  RowHead(const prototypes::Problem<T>& given, Index row_index, const T* row_distances, T* row_weights)
      : problem(given), row(row_index), classes(given.shape.classes), distances(row_distances), weights(row_weights) {}

  void scores() const {
    T *out = problem.out + row * classes, best = 0, offset = 0;
    if (problem.head == prototypes::Head::log_softmax) {
      const Softmax<T> softmax(distances, classes, problem.scale, weights);
      best = softmax.best, offset = softmax.log_total();
    }
    const T scale = problem.scale;
    for_vectors<T>(classes, [&](Index c, int count) {
      store(out + c, (best - load(distances + c, count)) * scale - offset, count);
    });
    if (problem.distances) std::copy_n(distances, classes, problem.distances + row * classes);
  }

  void scores_backward() const {
    const T* upstream = problem.upstream + row * classes;
    auto given = [&](Index c, int count) { return load(upstream + c, count); };
    if (problem.head == prototypes::Head::logits) return write_weights(0, given);
    const Softmax<T> softmax(distances, classes, problem.scale, weights);
    const T mass = row_sum<T>(classes, given);
    write_weights(softmax.best, [&](Index c, int count) {
      return -softmax.derivative(load(distances + c, count), load(weights + c, count), given(c, count), mass);
    });
  }

  // `scratch` has room for a row of targets. Labels have been checked.
  void cross_entropy(T* scratch) const {
    const prototypes::Targets<T>& targets = problem.targets;
    const Softmax<T> softmax(distances, classes, problem.scale, weights);
    const bool ignored = targets.is_ignored(row);
    const T* soft = targets.probabilities ? targets.probabilities + row * classes : nullptr;
    if (targets.reweighted() && !ignored) {
      for (Index c = 0; c < classes; ++c) scratch[c] = targets.at(row, c, classes);
      soft = scratch;
    }
    const Index label = soft || ignored ? -1 : targets.labels[row];
    T mass = label < 0 ? 0 : 1, excess = label < 0 ? 0 : distances[label] - softmax.best;
    if (soft) {
      mass = row_sum<T>(classes, [&](Index c, int count) { return load(soft + c, count); });
      excess = row_sum<T>(classes, [&](Index c, int count) {
        return load(soft + c, count) * (load(distances + c, count) - softmax.best);
      });
    }
    if (problem.out) problem.out[row] = ignored ? 0 : problem.scale * excess + mass * softmax.log_total();
    if (!problem.query_gradient) return;

    const T upstream = problem.weight * (problem.upstream ? problem.upstream[row] : 1);
    write_weights(softmax.best, [&](Index c, int count) {
      const int place = int(greater<Index>(-1, lesser<Index>(label - c, kWidth<T>)));
      const Vec<T> hard = first_lanes<T>(place + 1) & ~first_lanes<T>(place) ? splat(T(1)) : Vec<T>{};
      return softmax.derivative(load(distances + c, count), load(weights + c, count),
                                soft ? load(soft + c, count) : hard, mass) *
             upstream;
    });
  }

  void topk(Neighbour<T>* heap) const {
    const Index k = problem.k;
    if (classes <= lesser<Index>(32, 8 * k)) return topk_by_rank();
    auto neighbour = [&](Index c) {
      return Neighbour<T>{distances[c] == distances[c] ? distances[c] : T(INFINITY), c};
    };
    for (Index c = 0; c < k; ++c) heap[c] = neighbour(c);
    std::make_heap(heap, heap + k);
    for_vectors<T>(classes - k, [&](Index c, int count) {
      unsigned closer = lanes_not_at_least<T>(load(distances + k + c, count), splat(heap[0].key), count);
      for (; closer; closer &= closer - 1) {
        const Neighbour<T> next = neighbour(k + c + __builtin_ctz(closer));
        if (next < heap[0]) replace_farthest(heap, next);
      }
    });
    std::sort(heap, heap + k);
    for (Index i = 0; i < k; ++i) write_neighbour(i, heap[i].index);
  }

 private:
  const prototypes::Problem<T>& problem;
  const Index row, classes;
  const T* const distances;
  T* const weights;

  // `by_logit` gives the derivative by each logit. Where those sum to 0, `best` changes only the rounding.
  template <class ByLogit>
  LOWSHOT_INLINE void write_weights(T best, ByLogit by_logit) const {
    const T factor = -2 * problem.scale;
    const T by_scale = row_sum<T>(classes, [&](Index c, int count) __attribute__((always_inline)) {
      const Vec<T> derivative = by_logit(c, count);
      store(weights + c, derivative * factor, count);
      return derivative * (best - load(distances + c, count));
    });
    if (problem.scale_terms) problem.scale_terms[row] = by_scale;
  }

  void write_neighbour(Index place, Index c) const {
    problem.out[row * problem.k + place] = distances[c], problem.nearest[row * problem.k + place] = c;
  }

  // Among a few classes, counting those that come before each one beats a heap, whose branches cannot be predicted.
  void topk_by_rank() const {
    const Vec<T> infinity = splat(T(INFINITY));
    T* keys = weights;
    for_vectors<T>(classes, [&](Index c, int count) {
      const Vec<T> distance = load(distances + c, count);
      store(keys + c, first_lanes<T>(count) & (distance == distance) ? distance : infinity);
    });
    int ranked[32];
    for (int c = 0, size = int(classes); c < size; ++c) {
      const Vec<T> key = splat(keys[c]);
      unsigned nearer = 0, farther = 0;
      for (int at = 0; at < size; at += kWidth<T>) {
        nearer |= lanes_not_at_least<T>(load(keys + at), key, kWidth<T>) << at;
        farther |= lanes_not_at_least<T>(key, load(keys + at), kWidth<T>) << at;
      }
      ranked[__builtin_popcount(nearer | (~farther & ((1u << c) - 1)))] = c;
    }
    for (Index i = 0; i < problem.k; ++i) write_neighbour(i, ranked[i]);
  }

  void replace_farthest(Neighbour<T>* heap, Neighbour<T> next) const {
    Index at = 0;
    for (Index child = 1; child < problem.k; at = child, child = 2 * at + 1) {
      child += child + 1 < problem.k && heap[child] < heap[child + 1];
      if (!(next < heap[child])) break;
      heap[at] = heap[child];
    }
    heap[at] = next;
  }
};

}  // namespace lowshot::LOWSHOT_ISA
