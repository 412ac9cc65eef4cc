// The penalty of many small groups, such as depthwise filters: the definition itself, with one
// group in each SIMD lane.
#pragma once

#include <algorithm>

#include "orthogonality/transform.h"

namespace lowshot::LOWSHOT_ISA {

template <class T>
class ByLags {
 public:
  ByLags(Arena& arena, const orthogonality::Layer& shape)
      : layer(shape),
        taps(volume(layer.taps())),
        lags(volume(lags_for(layer.taps()))),
        cells(layer.side() * layer.depth() * taps),
        filters(arena.take<Vec<T>>(cells)),
        gradients(arena.take<Vec<T>>(cells)),
        residual(arena.take<Vec<T>>(lags)),
        positions(arena.take<Index>(taps)) {}

  // For `count` groups, at most a vector's worth.
  double run(const T* weight, T* gradient, int count) const {
    const Sizes kernel = layer.taps(), grid = lags_for(kernel);
    for (Index t = 0; t < taps; ++t)
      positions[t] = (t / kernel[2] / kernel[1] * grid[1] + t / kernel[2] % kernel[1]) * grid[2] + t % kernel[2];
    const std::vector<orthogonality::Layer::Place> places = layer.places();
    std::fill_n(filters, cells, Vec<T>{});
    std::fill_n(gradients, cells, Vec<T>{});
    for_entries(places, count, [&](Index cell, int lane, Index at) { filters[cell][lane] = weight[at]; });

    double total = 0;
    const Index row_size = layer.depth() * taps;
    for (Index a = 0; a < layer.side(); ++a) {
      for (Index b = 0; b < layer.side(); ++b) {
        correlate(filters + a * row_size, filters + b * row_size);
        if (a == b) residual[lags / 2] -= first_lanes<T>(count) ? splat(T(1)) : Vec<T>{};
        Vec<T> squares{};
        for (Index lag = 0; lag < lags; ++lag) squares += residual[lag] * residual[lag];
        total += lane_sum<T>(squares);
        if (gradient) correlate_backward(filters + b * row_size, gradients + a * row_size);
      }
    }
    if (gradient)
      for_entries(places, count, [&](Index cell, int lane, Index at) { gradient[at] = 4 * gradients[cell][lane]; });
    return total;
  }

 private:
  static constexpr auto volume = orthogonality::volume;
  const orthogonality::Layer& layer;
  const Index taps, lags, cells;
  Vec<T>*filters, *gradients, *residual;  // the first two are [side, depth, taps]
  Index* positions;                       // of each tap on the grid of lags

  template <class Body>
  void for_entries(const std::vector<orthogonality::Layer::Place>& places, int count, Body body) const {
    const Index phases = volume(layer.phases), columns = layer.columns(), group_size = layer.group_size();
    const bool by_columns = layer.by_columns();
    for (Index n = 0, at = 0; n < layer.filters; ++n) {
      for (Index c = 0; c < layer.channels; ++c) {
        for (const auto& place : places) {
          const Index column = c * phases + place.phase;
          const Index cell = (by_columns ? column * layer.filters + n : n * columns + column) * taps + place.tap;
          for (int lane = 0; lane < count; ++lane) body(cell, lane, lane * group_size + at);
          ++at;
        }
      }
    }
  }

  void correlate(const Vec<T>* a, const Vec<T>* b) const {
    std::fill_n(residual, lags, Vec<T>{});
    for (Index row = 0; row < layer.depth() * taps; row += taps) {
      for (Index t = 0; t < taps; ++t) {
        const Vec<T> factor = a[row + t];
        Vec<T>* origin = residual + lags / 2 + positions[t];
        for (Index u = 0; u < taps; ++u) origin[-positions[u]] += factor * b[row + u];
      }
    }
  }

  void correlate_backward(const Vec<T>* b, Vec<T>* by_a) const {
    for (Index row = 0; row < layer.depth() * taps; row += taps) {
      for (Index t = 0; t < taps; ++t) {
        const Vec<T>* origin = residual + lags / 2 + positions[t];
        Vec<T> sum{};
        for (Index u = 0; u < taps; ++u) sum += origin[-positions[u]] * b[row + u];
        by_a[row + t] += sum;
      }
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
