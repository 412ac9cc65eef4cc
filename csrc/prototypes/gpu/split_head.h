// From a query's products to its distances, its head, and its split weights.
//
// The expanded square cancels for a pair that is close beside its distance from the centre. Such a
// pair's distance and gradient are made by plain differences instead.
#pragma once

#include "prototypes/gpu/split_operands.h"

namespace lowshot::cuda {

template <class T>
struct SplitHeads {
  using Stored = typename Split<T>::Stored;
  static constexpr T kCloseShare = T(1) / 4;  // of |q|^2 + |p|^2
  static constexpr Index kMostShared = 47 << 10;

  Problem<T> problem;
  SplitArrays arrays;
  SplitWorkspace<T> work;
  // Every group has whole warps, which the close pairs need.
  Group group{greater(+kWarp, group_for_classes(problem.shape.classes * sizeof(T) / 4).lanes)};
  Index padded_rows = problem.query_gradient ? arrays.pieces * arrays.piece_rows : problem.shape.queries;
  Index row_bytes = arrays.padded_classes * sizeof(T);
  // The head passes over a row several times. One that is too long for shared memory overwrites its products.
  bool fits_shared = arrays.products && group.per_block() * row_bytes <= kMostShared;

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
    Stored* weights = arrays.weights ? static_cast<Stored*>(arrays.weights) + padded_row * Split<T>::kPlanes * width : nullptr;
    const Index place = padded_row - episode * padded_rows;
    if (place >= shape.queries) return group.each_quad(int(width), [&](int first) { Split<T>::store(weights + first, width, kLowFirst, {}); });

    const Index row = episode * shape.queries + place;
    const Query query{episode, row, work.query_scales.norms[row], work.query_scales.units[row],
                      work.prototype_scales.norms + episode * width, work.prototype_scales.units + episode * width};
    // Backward from kept distances has to find out for itself whether any pair is close.
    bool any_close = true;
    const T* distances = arrays.products ? find_distances(query, any_close) : problem.distances + row * shape.classes;
    RowHead<T>(problem, group, row, true, distances).run([&](auto weight) { store_weights(query, distances, any_close, weight, weights); });
  }

  // Calls body(c, owner) with the whole warp for each close class, where lane `owner` has class c in its quads.
  template <class Body>
  LOWSHOT_KERNEL void each_close_pair(const Query& query, const T* distances, Body body) const {
    const int classes = int(problem.shape.classes);
    for (int first = kQuad * (group.rank() - lane_rank()); first < classes; first += kQuad * group.lanes) {
      const int own = first + kQuad * lane_rank();
      unsigned mine = 0;
      if (own < classes) {
        const Quad<bool> close = query.are_close(own, load_quad(distances, own, classes));
        for (int i = 0; i < kQuad; ++i) mine |= unsigned(close[i] && own + i < classes) << i;
      }
      for (unsigned owners = ballot(mine); owners; owners &= owners - 1) {
        const int owner = lowest_bit(owners);
        for (unsigned theirs = shuffle(mine, owner); theirs; theirs &= theirs - 1) body(first + kQuad * owner + lowest_bit(theirs), owner);
      }
    }
  }

  // Calls body(k, q[k] - p[k]) for this lane's share of the dimensions.
  template <class Body>
  LOWSHOT_KERNEL void each_gap(const Query& query, int c, Body body) const {
    const Index dimensions = problem.shape.dimensions;
    const T* own = problem.queries + query.row * dimensions;
    const T* other = problem.prototypes + (query.episode * problem.shape.classes + c) * dimensions;
    Group{kWarp}.each(int(dimensions), [&](int k) { body(k, read_only(own + k) - read_only(other + k)); });
  }

  // `any_close` says whether this warp has a close pair.
  LOWSHOT_KERNEL const T* find_distances(const Query& query, bool& any_close) const {
    const int classes = int(problem.shape.classes);
    T* products = static_cast<T*>(arrays.products) + query.row * arrays.padded_classes;
    T* distances = fits_shared ? reinterpret_cast<T*>(shared_memory() + Group::kSharedBytes + group.place_in_block() * row_bytes) : products;
    const T factor = -2 * query.unit;
    any_close = false;
    auto load = [&](int first) { return quad_at(products + first); };
    group.each_loaded_quad<4>(classes, load, [&](int first, Quad<T> product) {
      const Quad<T> norms = quad_at(query.prototype_norms + first), units = quad_at(query.prototype_units + first);
      const Quad<T> found = make_quad([&](int i) { return query.norm + norms[i] + product[i] * units[i] * factor; });
      const Quad<bool> close = query.are_close(first, found);
      for (int i = 0; i < kQuad; ++i) any_close |= close[i] && first + i < classes;
      quad_at(distances + first) = found;
    });
    any_close = ballot(any_close);
    if (any_close)
      each_close_pair(query, distances, [&](int c, int owner) {
        T sum = 0;
        each_gap(query, c, [&](int, T gap) { sum += gap * gap; });
        sum = Group{kWarp}.sum(sum);
        if (lane_rank() == owner) distances[c] = sum;
      });
    if (problem.distances)
      group.each_quad(classes, [&](int first) { store_quad(problem.distances + query.row * classes, first, classes, quad_at(distances + first)); });
    return distances;
  }

  // A stored weight includes its prototype's unit, and is zero for a close pair.
  template <class Weight>
  LOWSHOT_KERNEL void store_weights(const Query& query, const T* distances, bool may_be_close, Weight weight, Stored* out) const {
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
    const bool has_close_pairs = group.most(any_close);
    const int exponent = Split<T>::unit_exponent(group.most(largest));
    if (group.rank() == 0) {
      work.row_weights[query.row] = {mass, exponent + peak, has_close_pairs};
      const int weighted_query = exponent + peak + ilogb(query.unit);
      if (exponent + peak > weight_peak) atomic_max(&peaks.weight, exponent + peak);
      if (weighted_query > weighted_query_peak) atomic_max(&peaks.weighted_query, weighted_query);
    }

    const T factor = ldexp(T(1), -exponent);
    group.each_quad(int(arrays.padded_classes), [&](int first) {
      const Quad<T> values = first >= classes ? Quad<T>{} : kept ? quad_at(kept + first) : with_units(first);
      Split<T>::store(out + first, arrays.padded_classes, kLowFirst, make_quad([&](int i) { return values[i] * factor; }));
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
    each_close_pair(query, distances, [&](int c, int owner) {
      const int first = c / kQuad * kQuad;
      T value = 0;
      if (lane_rank() == owner) {
        const Quad<T> values = weight(first, load_quad(distances, first, int(problem.shape.classes)));
        for (int i = 0; i < kQuad; ++i) value = first + i == c ? values[i] : value;
      }
      value = shuffle(value, owner);
      if (value == 0) return;
      double* class_sums = work.class_sums + (query.episode * problem.shape.classes + c) * dimensions;
      each_gap(query, c, [&](int k, T gap) {
        if (is_alone) gradient[k] += value * gap;
        else atomic_add(gradient + k, value * gap);
        atomic_add(class_sums + k, -double(value * gap));
      });
    });
  }
};

}  // namespace lowshot::cuda
