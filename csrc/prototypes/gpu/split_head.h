// From a query's products to its distances, its head, and its split weights.
//
// The expanded square cancels for a pair that is close beside its distance from the centre. Such a
// pair's distance is made by plain differences instead, and so is its gradient where that could cancel too.
#pragma once

#include "prototypes/gpu/split_operands.h"

namespace lowshot::cuda {

template <class T>
struct SplitHeads {
  using Stored = typename Split<T>::Stored;
  static constexpr T kCloseShare = T(1) / 4;  // of |q|^2 + |p|^2
  static constexpr Index kMaxShared = 47 << 10;

  Problem<T> problem;
  SplitArrays arrays;
  SplitWorkspace<T> work;
  // Every group has whole warps, which the close pairs need.
  Group group{greater(+kWarp, group_for_classes(problem.shape.classes * sizeof(T) / 4).lanes)};
  Index padded_rows = problem.query_gradient ? arrays.pieces * arrays.piece_rows : problem.shape.queries;
  Index row_bytes = arrays.padded_classes * sizeof(T);
  // The head passes over a row several times. One that is too long for shared memory overwrites its products.
  bool fits_shared = arrays.products && group.per_block() * row_bytes <= kMaxShared;

  Index blocks() const { return ceil_div(problem.shape.episodes * padded_rows, group.per_block()); }
  Index shared_bytes() const { return Group::kSharedBytes + (fits_shared ? group.per_block() * row_bytes : 0); }

  struct Query {
    Index episode, row;
    T norm, unit;
    const T *prototype_norms, *prototype_units;

    // A prototype whose unit was raised for an extreme outlier's sake has few digits, and so is close to more queries.
    LOWSHOT_KERNEL Quad<bool> are_close(int first, Quad<T> distances) const {
      const Quad<T> norms = quad_at(prototype_norms + first), units = quad_at(prototype_units + first);
      return make_quad([&](int i) {
        const T blur = Split<T>::kHalves ? units[i] * units[i] : 0;
        return !(distances[i] >= (norm + norms[i] + blur) * kCloseShare);
      });
    }
  };

  LOWSHOT_KERNEL void operator()(Index block) const {
    const prototypes::Shape& shape = problem.shape;
    const Index padded_row = group.number(block), episode = padded_row / padded_rows, width = arrays.padded_classes;
    if (episode >= shape.episodes) return;
    Stored* weights =
        arrays.weights ? static_cast<Stored*>(arrays.weights) + padded_row * Split<T>::kPlanes * width : nullptr;
    const Index place = padded_row - episode * padded_rows;
    if (place >= shape.queries)
      return group.each_quad(int(width), [&](int first) { Split<T>::store(weights + first, width, kLowFirst, {}); });

    const Index row = episode * shape.queries + place;
    const Query query{episode,
                      row,
                      work.query_scales.norms[row],
                      work.query_scales.units[row],
                      work.prototype_scales.norms + episode * width,
                      work.prototype_scales.units + episode * width};
    // Backward from kept distances has to find out for itself whether any pair is close.
    bool may_be_close = true;
    const T* distances = problem.distances + row * shape.classes;
    if (arrays.products) {
      int close_pairs = 0;
      distances = find_distances(query, close_pairs);
      // A softmax's weights sum to zero. So one close pair never outweighs the far ones, whose terms hide its rounding.
      may_be_close = weights && close_pairs > 0;
      if (weights && problem.head != Head::logits) may_be_close &= group.sum(lane_rank() == 0 ? close_pairs : 0) > 1;
    }
    RowHead<T>(problem, group, row, true, distances).run([&](auto weight) {
      store_weights(query, distances, may_be_close, weight, weights);
    });
  }

  // Calls body(c, owner) with the whole warp for each close class, where lane `owner` has class c in its quads.
  // It looks in [begin, end), where `begin` is a whole number of the group's steps.
  template <class Body>
  LOWSHOT_KERNEL void each_close_pair(const Query& query, const T* distances, int begin, int end, Body body) const {
    const int classes = int(problem.shape.classes);
    for (int first = kQuad * (group.rank() - lane_rank()) + begin; first < lesser(classes, end);
         first += kQuad * group.lanes) {
      const int own = first + kQuad * lane_rank();
      unsigned mine = 0;
      if (own < classes) {
        const Quad<bool> close = query.are_close(own, load_quad(distances, own, classes));
        for (int i = 0; i < kQuad; ++i) mine |= unsigned(close[i] && own + i < classes) << i;
      }
      for (unsigned owners = ballot(mine); owners; owners &= owners - 1) {
        const int owner = lowest_bit(owners);
        for (unsigned theirs = shuffle(mine, owner); theirs; theirs &= theirs - 1)
          body(first + kQuad * owner + lowest_bit(theirs), owner);
      }
    }
  }

  LOWSHOT_KERNEL const T* query_row(const Query& query) const {
    return problem.queries + query.row * problem.shape.dimensions;
  }
  LOWSHOT_KERNEL Index prototype_at(const Query& query, int c) const {
    return (query.episode * problem.shape.classes + c) * problem.shape.dimensions;
  }

  LOWSHOT_KERNEL T direct_distance(const Query& query, int c) const {
    const int dimensions = int(problem.shape.dimensions);
    const T *own = query_row(query), *other = problem.prototypes + prototype_at(query, c);
    T sum = 0;
    auto load = [&](int first) { return load_quad(own, first, dimensions); };
    Group{kWarp}.each_loaded_quad<4>(dimensions, load, [&](int first, Quad<T> position) {
      const Quad<T> theirs = load_quad(other, first, dimensions);
      for (int k = 0; k < kQuad; ++k) sum += (position[k] - theirs[k]) * (position[k] - theirs[k]);
    });
    return Group{kWarp}.sum(sum);
  }

  // Also counts this warp's close pairs.
  LOWSHOT_KERNEL const T* find_distances(const Query& query, int& close_pairs) const {
    const int classes = int(problem.shape.classes);
    T* products = static_cast<T*>(arrays.products) + query.row * arrays.padded_classes;
    T* distances =
        fits_shared ? reinterpret_cast<T*>(shared_memory() + Group::kSharedBytes + group.place_in_block() * row_bytes)
                    : products;
    const T factor = -2 * query.unit;
    int first_close = classes, last_close = 0;
    auto load = [&](int first) { return quad_at(products + first); };
    group.each_loaded_quad<4>(classes, load, [&](int first, Quad<T> product) {
      const Quad<T> norms = quad_at(query.prototype_norms + first), units = quad_at(query.prototype_units + first);
      const Quad<T> found = make_quad([&](int i) { return query.norm + norms[i] + product[i] * units[i] * factor; });
      const Quad<bool> close = query.are_close(first, found);
      if (close[0] | close[1] | close[2] | close[3]) first_close = lesser(first_close, first), last_close = first;
      quad_at(distances + first) = found;
    });
    if (ballot(first_close < classes)) {
      const Group warp{kWarp};
      const int step = kQuad * group.lanes, begin = warp.minimum(first_close) & -step,
                end = warp.maximum(last_close) + 1;
      each_close_pair(query, distances, begin, end, [&](int c, int owner) {
        const T distance = direct_distance(query, c);
        if (lane_rank() == owner) distances[c] = distance;
        ++close_pairs;
      });
    }
    if (problem.distances)
      group.each_quad(classes, [&](int first) {
        store_quad(problem.distances + query.row * classes, first, classes, quad_at(distances + first));
      });
    return distances;
  }

  // A stored weight includes its prototype's unit, and is zero for a close pair.
  template <class Weight>
  LOWSHOT_KERNEL void store_weights(const Query& query, const T* distances, bool may_be_close, Weight weight,
                                    Stored* out) const {
    const int classes = int(problem.shape.classes);
    int any_close = 0;
    auto far_weights = [&](int first) {
      const Quad<T> own = load_quad(distances, first, classes);
      Quad<T> values = weight(first, own);
      if (may_be_close) {
        const Quad<bool> close = query.are_close(first, own);
        for (int i = 0; i < kQuad; ++i) any_close |= close[i] && values[i] != 0, values[i] = close[i] ? 0 : values[i];
      }
      return values;
    };
    // Units are taken relative to the largest, so that their products with weights stay in range.
    Peaks& peaks = work.peaks[query.episode];
    const int peak = peaks.prototype;
    const T per_peak = ldexp(T(1), -peak);
    const int weight_peak = peek(peaks.weight), weighted_query_peak = peek(peaks.weighted_query);
    T mass = 0;
    auto with_units = [&](int first) {
      const Quad<T> values = far_weights(first), units = quad_at(query.prototype_units + first);
      for (int i = 0; i < kQuad; ++i) mass += values[i];
      return make_quad([&](int i) { return values[i] * (units[i] * per_peak); });
    };
    // Where the distances are our own and will not be needed again, they make room to keep the weights.
    T* kept = may_be_close ? nullptr : const_cast<T*>(distances);
    T largest = 0;
    group.each_quad(classes, [&](int first) {
      const Quad<T> values = with_units(first);
      for (int i = 0; i < kQuad; ++i) largest = fmax(largest, fabs(values[i]));
      if (kept) quad_at(kept + first) = values;
    });
    mass = group.sum(mass);
    const bool has_close_pairs = group.maximum(any_close);
    const int exponent = Split<T>::unit_exponent(group.maximum(largest));
    if (group.rank() == 0) {
      work.row_weights[query.row] = {mass, exponent + peak, has_close_pairs};
      const int weighted_query = exponent + peak + ilogb(query.unit);
      if (exponent + peak > weight_peak) atomic_max(&peaks.weight, exponent + peak);
      if (weighted_query > weighted_query_peak) atomic_max(&peaks.weighted_query, weighted_query);
    }

    const T factor = ldexp(T(1), -exponent);
    group.each_quad(int(arrays.padded_classes), [&](int first) {
      const Quad<T> values = first >= classes ? Quad<T>{} : kept ? quad_at(kept + first) : with_units(first);
      Split<T>::store(out + first, arrays.padded_classes, kLowFirst,
                      make_quad([&](int i) { return values[i] * factor; }));
    });
    if (has_close_pairs) add_close_pairs(query, distances, may_be_close, weight);
  }

  template <class Weight>
  LOWSHOT_KERNEL void add_close_pairs(const Query& query, const T* distances, bool in_this_warp, Weight weight) const {
    const Index dimensions = problem.shape.dimensions;
    const bool is_alone = group.lanes == kWarp;
    T* gradient = problem.query_gradient + query.row * dimensions;
    group.each(int(dimensions), [&](int k) { gradient[k] = 0; });
    if (!is_alone) sync_block();
    if (!in_this_warp) return;
    each_close_pair(query, distances, 0, int(problem.shape.classes), [&](int c, int owner) {
      const int first = c / kQuad * kQuad;
      T value = 0;
      if (lane_rank() == owner) {
        const Quad<T> values = weight(first, load_quad(distances, first, int(problem.shape.classes)));
        for (int i = 0; i < kQuad; ++i) value = first + i == c ? values[i] : value;
      }
      value = shuffle(value, owner);
      if (value == 0) return;
      const Index at = prototype_at(query, c);
      Group{kWarp}.each(int(dimensions), [&](int k) {
        const T pull = value * (read_only(query_row(query) + k) - read_only(problem.prototypes + at + k));
        if (is_alone)
          gradient[k] += pull;
        else
          atomic_add(gradient + k, pull);
        atomic_add(work.class_sums + at + k, -double(pull));
      });
    });
  }
};

}  // namespace lowshot::cuda
