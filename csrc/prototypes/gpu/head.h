// What each op makes of one query's squared distances, on a group of GPU threads.
//
// A thread touches only its own quads of the row, so the row needs no barrier. Backward yields a
// weight for each class: twice the derivative by its distance, so that the query's gradient is
// sum_c weight (q - p).
#pragma once

#include "common/gpu_group.h"
#include "prototypes/problem.h"

namespace lowshot::cuda {

using prototypes::Head;
using prototypes::Problem;

inline Group group_for_classes(Index classes) {
  return {classes <= 1024 ? lanes_for(ceil_div(classes, kQuad)) : kBlockThreads};
}

template <class T>
class RowHead {
 public:
  // A group past the last row passes `active` false. It then only takes part in the reductions.
  LOWSHOT_KERNEL RowHead(const Problem<T>& given, Group threads, Index row_index, bool active, const T* row_distances)
      : problem(given),
        group(threads),
        row(active ? row_index : 0),
        classes(active ? int(given.shape.classes) : 0),
        is_writer(active && threads.rank() == 0),
        distances(row_distances),
        scale(given.scale_at ? *given.scale_at : given.scale) {}

  // In backward, calls use_weights(weight), where weight(first, their distances) gives a quad of weights.
  // Those past the last class are zero.
  template <class UseWeights>
  LOWSHOT_KERNEL void run(UseWeights use_weights) {
    if (problem.head == Head::topk) return topk();
    if (problem.head != Head::logits) find_softmax();
    const auto& targets = problem.targets;
    const bool is_loss = problem.head == Head::cross_entropy;
    if (!is_loss && !problem.query_gradient) return write_scores();

    if (is_loss && targets.labels && !targets.reweighted()) {
      const int label = targets.is_stray(row, classes) || targets.is_ignored(row) ? -1 : int(targets.labels[row]);
      const bool owns_label = label >= 0 && (label / kQuad & (group.lanes - 1)) == group.rank();
      const T excess = group.sum(owns_label ? distances[label] - best : 0);
      const T mass = targets.is_stray(row, classes) ? T(NAN) : T(label >= 0), share = mass / (1 + rest);
      const T at_label = excess == 0 ? -rest * share : power_of_two(-excess * exponent_scale()) * share - 1;
      auto by_logit = [&](int first, Quad<T> own) {
        return make_quad([&](int i) { return first + i == label ? at_label : term(own[i]) * share; });
      };
      return weigh(by_logit, mass, excess, use_weights);
    }
    const bool is_ignored = is_loss && targets.is_ignored(row);
    auto target = [&](int first) {
      if (!is_loss) return load_quad(problem.upstream + row * classes, first, classes);
      return make_quad(
          [&](int i) { return is_ignored || first + i >= classes ? T(0) : targets.at(row, first + i, classes); });
    };
    T mass = 0, excess = 0;
    if (problem.head != Head::logits) {
      group.each_quad(classes, [&](int first) {
        const Quad<T> shares = target(first), own = load_quad(distances, first, classes);
        for (int i = 0; i < kQuad; ++i) mass += shares[i], excess += shares[i] == 0 ? 0 : shares[i] * (own[i] - best);
      });
      mass = group.sum(mass), excess = group.sum(excess);
    }
    if (is_loss && targets.is_stray(row, classes)) mass = NAN;
    const T inverse_total = 1 / (1 + rest);
    auto by_logit = [&](int first, Quad<T> own) {
      const Quad<T> shares = target(first);
      return make_quad([&](int i) {
        if (problem.head == Head::logits) return -shares[i];
        return own[i] == best ? (mass - shares[i] - shares[i] * rest) * inverse_total
                              : term(own[i]) * mass * inverse_total - shares[i];
      });
    };
    weigh(by_logit, mass, excess, use_weights);
  }

 private:
  const Problem<T>& problem;
  const Group group;
  const Index row;
  const int classes;
  const bool is_writer;
  const T* const distances;
  const T scale;
  // `rest` is the terms' total less the best one's, which is 1. A confident row's digits are all in it.
  T best = 0, rest = 0;

  // Calls body(c, its distance) for this thread's classes.
  template <class Body>
  LOWSHOT_KERNEL void each_class(Body body) const {
    group.each_quad(classes, [&](int first) {
      if (is_whole_quad(distances, first, classes)) {
        const Quad<T> own = quad_at(distances + first);
        for (int i = 0; i < kQuad; ++i) body(first + i, own[i]);
      } else {
        LOWSHOT_ROLLED
        for (int c = first; c < lesser(first + kQuad, classes); ++c) body(c, distances[c]);
      }
    });
  }

  // Logits are taken relative to the best distance before they are scaled, which rounds least.
  LOWSHOT_KERNEL T term(T distance) const { return power_of_two((best - distance) * exponent_scale()); }
  LOWSHOT_KERNEL T exponent_scale() const { return scale * T(1.4426950408889634); }

  LOWSHOT_KERNEL void find_softmax() {
    const T sign = scale < 0 ? -1 : 1;
    T least = INFINITY, sum = 0, ties = 0;
    each_class([&](int, T distance) { least = fmin(least, sign * distance); });
    best = sign * group.minimum(least);
    each_class([&](int, T distance) {
      if (distance - best == 0)
        ties += 1;
      else
        sum += term(distance);
    });
    rest = group.sum(sum) + (group.sum(ties) - 1);
  }

  LOWSHOT_KERNEL void write_scores() const {
    const T offset = log1p(rest);
    T* out = problem.out + row * classes;
    group.each_quad(classes, [&](int first) {
      const Quad<T> own = load_quad(distances, first, classes);
      store_quad(out, first, classes, make_quad([&](int i) { return (best - own[i]) * scale - offset; }));
    });
  }

  // For the loss -sum_c target[c] score[c]. The scores' backward is minus that, with the upstream gradient as the
  // target. `by_logit` gives its derivatives. `mass` is the targets' sum, and `excess` their product with the distances
  // beyond the best.
  template <class ByLogit, class UseWeights>
  LOWSHOT_KERNEL void weigh(ByLogit by_logit, T mass, T excess, UseWeights use_weights) const {
    const bool is_loss = problem.head == Head::cross_entropy;
    if (is_loss && is_writer && problem.out)
      problem.out[row] = problem.targets.is_ignored(row) ? 0 : scale * excess + mass * log1p(rest);
    if (!problem.query_gradient) return;

    const T upstream = !is_loss ? -1 : problem.upstream ? problem.upstream[row] : 1;
    auto times = [&](int first, Quad<T> own, T factor) {
      const Quad<T> derivatives = by_logit(first, own);
      return make_quad([&](int i) { return first + i < classes ? derivatives[i] * factor : T(0); });
    };
    if (problem.scale_terms) {
      T slope = 0;
      group.each_quad(classes, [&](int first) {
        const Quad<T> own = load_quad(distances, first, classes), slopes = times(first, own, upstream);
        for (int i = 0; i < kQuad; ++i) slope += slopes[i] * (best - own[i]);
      });
      slope = group.sum(slope);
      if (is_writer) problem.scale_terms[row] = slope;
    }
    use_weights([&](int first, Quad<T> own) { return times(first, own, -2 * scale * upstream); });
  }

  // Each round finds the first (distance, class) that comes after the last round's. NaN comes last.
  LOWSHOT_KERNEL void topk() const {
    T last_key = -1;
    int last_class = 0;
    for (Index place = 0; place < problem.k; ++place) {
      T own_key = INFINITY;
      int own_class = INT32_MAX;
      each_class([&](int c, T distance) {
        const T key = distance == distance ? distance : T(INFINITY);
        const bool is_later = key > last_key || (key == last_key && c > last_class);
        if (is_later && (key < own_key || own_class == INT32_MAX)) own_key = key, own_class = c;
      });
      last_key = group.minimum(own_key);
      last_class = group.minimum(own_key == last_key ? own_class : INT32_MAX);
      if (classes > 0 && own_class == last_class) {
        problem.out[row * problem.k + place] = distances[own_class];
        problem.nearest[row * problem.k + place] = own_class;
      }
    }
  }
};

}  // namespace lowshot::cuda
