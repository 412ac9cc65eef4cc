// The penalty of one group through channel products at the scheme's points. A 3 x 3 kernel takes
// 25 half products for the value and 25 whole ones for the gradient.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/parallel.h"
#include "orthogonality/transform.h"

namespace lowshot::LOWSHOT_ISA {

using orthogonality::Layer;
using orthogonality::volume;

template <class T>
struct ProductBuffers {
  static constexpr Index kSquare = kSymmetricTile<T>, kSlab = 64, kRowSlab = 192;
  Index points, value_stride, product_row, product_stride, batch_channels, scratch_size;
  T *values, *products, *scratch;
  double* strip_totals;

  ProductBuffers(Arena& arena, const Layer& layer, int threads)
      : points(volume(points_for(layer.taps()))),
        value_stride(padded_stride<T>(layer.filters * layer.columns())),
        product_row(padded_stride<T>(layer.side())),
        product_stride(padded_stride<T>(product_row * layer.side())),
        batch_channels(ceil_div<Index>(256, volume(layer.phases))),
        scratch_size(padded_stride<T>(greater(2 * points * greater(kSquare * kSquare, batch_channels * volume(layer.phases)),
                                              layer.side() * (layer.by_columns() ? kRowSlab : kSlab)))),
        values(points > 1 ? arena.take<T>(points * value_stride) : nullptr),
        products(arena.take<T>(points * product_stride)),
        scratch(arena.take<T>(threads * scratch_size)),
        strip_totals(arena.take<double>(ceil_div(layer.side(), kSquare))) {}
};

template <class T>
class ByProducts {
 public:
  ByProducts(const Layer& shape, const Transforms<T>& schemes, const ProductBuffers<T>& buffers, int thread_count)
      : layer(shape), transforms(schemes), work(buffers), threads(thread_count), side(layer.side()), columns(layer.columns()),
        kernel(volume(layer.kernel)), phases(volume(layer.phases)), places(layer.places()) {}

  double run(const T* weight, T* gradient) const {
    // With one tap per phase, the weight is its own only point.
    const bool pointwise = work.points == 1;
    if (!pointwise) evaluate(weight);
    multiply(pointwise ? weight : work.values);
    const double value = residuals(gradient != nullptr);
    if (gradient) multiply_backward(pointwise ? weight : work.values, pointwise ? gradient : nullptr);
    if (gradient && !pointwise) evaluate_backward(gradient);
    return value;
  }

 private:
  static constexpr Index kSquare = ProductBuffers<T>::kSquare;
  const Layer& layer;
  const Transforms<T>& transforms;
  const ProductBuffers<T>& work;
  const int threads;
  const Index side, columns, kernel, phases;
  const std::vector<Layer::Place> places;

  Batch<T> batch_for(int worker, Index entries) const {
    T* scratch = work.scratch + worker * work.scratch_size;
    const Cells<T> first{scratch, entries}, second{scratch + work.points * entries, entries};
    return {first, second, first, entries};
  }

  T* product(Index point, Index row = 0, Index column = 0) const {
    return work.products + point * work.product_stride + row * work.product_row + column;
  }

  static void copy(const T* from, Index size, T* to) {
    for_vectors<T>(size, [&](Index j, int count) { store(to + j, load(from + j, count), count); });
  }

  // Calls body(first, count, batch) over runs of the weight's filter channels.
  template <class Body>
  void for_channel_batches(Body body) const {
    const Index all = layer.filters * layer.channels;
    parallel_for(ceil_div(all, work.batch_channels), threads, [&](Index task, int worker) {
      const Index first = task * work.batch_channels, count = lesser(work.batch_channels, all - first);
      body(first, count, batch_for(worker, count * phases));
    });
  }

  void evaluate(const T* weight) const {
    for_channel_batches([&](Index first, Index count, Batch<T> batch) {
      const T* from = weight + first * kernel;
      if (phases == 1) {
        transpose(count, kernel, from, kernel, batch.at(0), count);
      } else {
        std::fill_n(batch.at(0), volume(layer.taps()) * batch.entries, T(0));
        for (Index t = 0; t < kernel; ++t)
          for (Index c = 0; c < count; ++c) batch.at(places[t].tap)[c * phases + places[t].phase] = from[c * kernel + t];
      }
      transforms.evaluate(batch, {work.values + first * phases, work.value_stride});
    });
  }

  // Calls body(task, next, worker). Where the next task's matrices fit in the cache beside this one's, each
  // thread takes a fixed series, so that it knows `next`. Otherwise `next` is past the end.
  template <class Body>
  void for_series(Index tasks, Body body) const {
    if (!whole_points() || layer.filters * columns * sizeof(T) > 1 << 18)
      return parallel_for(tasks, threads, [&](Index task, int worker) { body(task, tasks, worker); });
    parallel_for(threads, threads, [&](Index series, int worker) {
      for (Index task = series; task < tasks; task += threads) body(task, task + threads, worker);
    });
  }

  static Upcoming upcoming(const T* first, Index first_size, const T* second, Index second_size) {
    return {{reinterpret_cast<const char*>(first), reinterpret_cast<const char*>(second)}, {first_size * Index(sizeof(T)), second_size * Index(sizeof(T))}};
  }

  // With enough points to go round, each is one thread's task, so that its matrices enter one cache.
  bool whole_points() const { return threads == 1 || work.points >= 4 * threads; }

  // Only upper triangles: a product's lower one is its partner's upper one.
  void multiply(const T* values) const {
    const Index band = whole_points() ? side : round_up(ceil_div(side, 3 * threads), 48);
    for_series(work.points * ceil_div(side, band), [&](Index task, Index next, int) {
      const Index p = task % work.points, partner = transforms.partner[p], first = task / work.points * band;
      if (partner < p) return;
      const Index size = layer.filters * columns;
      Upcoming ahead;
      if (next < work.points && transforms.partner[next] >= next)
        ahead = upcoming(values + next * work.value_stride, size, values + transforms.partner[next] * work.value_stride, size);
      auto multiply_points = [&](Index left, Index right) {
        auto factor = [&](Index point) {
          const View<T> matrix{values + point * work.value_stride, columns};
          return (layer.by_columns() ? matrix.transposed() : matrix).from(first, 0);
        };
        gemm<T>(lesser(band, side - first), side - first, layer.depth(), factor(left), factor(right).transposed(),
                {product(left, first, first), work.product_row, 1, false, true}, &ahead);
      };
      multiply_points(p, partner);
      if (partner != p) multiply_points(partner, p);
    });
  }

  // Returns the sum of squares, and replaces the products with half the derivative by each.
  double residuals(bool backward) const {
    const Index strips = ceil_div(side, kSquare);
    parallel_for(strips, threads, [&](Index strip, int worker) {
      double total = 0;
      for (Index j = strip * kSquare; j < side; j += kSquare) total += residual_square(strip * kSquare, j, backward, worker);
      work.strip_totals[strip] = total;
    });
    return std::accumulate(work.strip_totals, work.strip_totals + strips, 0.0);
  }

  double residual_square(Index i, Index j, bool backward, int worker) const {
    const Index rows = lesser(kSquare, side - i), width = lesser(kSquare, side - j);
    Batch<T> batch = batch_for(worker, rows * kSquare);
    if (width < kSquare) std::fill_n(batch.at(0), work.points * batch.entries, T(0));
    for (Index p = 0; p < work.points; ++p) {
      for (Index r = 0; r < rows; ++r) copy(product(p, i + r, j), width, batch.at(p) + r * kSquare);
      for (Index r = 0; r < rows && i == j; ++r) batch.at(p)[r * kSquare + r] -= transforms.identity[p];
    }
    transforms.interpolate(batch);
    double total = 0;
    for (Index lag = 0; lag < volume(lags_for(layer.taps())); ++lag) {
      const T* residual = batch.at(lag);
      total += row_sum<T>(batch.entries, [&](Index e, int) { return load(residual + e) * load(residual + e); });
    }
    if (backward) {
      transforms.interpolate_backward(batch);
      for (Index p = 0; p < work.points; ++p) {
        for (Index r = 0; r < rows; ++r) copy(batch.at(p) + r * kSquare, width, product(p, i + r, j));
        if (i != j) transpose(rows, width, batch.at(p), kSquare, product(transforms.partner[p], j, i), work.product_row);
      }
    }
    return i == j ? total : 2 * total;
  }

  // A point's gradient needs only its partner's values, so it replaces them, a slab at a time.
  void multiply_backward(const T* values, T* pointwise_gradient) const {
    const bool by_columns = layer.by_columns();
    const Index slab = by_columns ? work.kRowSlab : work.kSlab, slabs = ceil_div(layer.depth(), slab);
    // The points that do not go round the threads evenly are shared out by slabs.
    const Index whole = whole_points() ? work.points / threads * threads : 0;
    for_series(whole + (work.points - whole) * slabs, [&](Index task, Index next, int worker) {
      const Index slot = task < whole ? task : whole + (task - whole) / slabs;
      const Index begin = task < whole ? 0 : (task - whole) % slabs * slab, run = task < whole ? layer.depth() : slab;
      const View<T> residual{product(by_columns ? slot : transforms.partner[slot]), work.product_row};
      Upcoming ahead;
      if (next < whole)
        ahead = upcoming(values + next * work.value_stride, layer.filters * columns, product(by_columns ? next : transforms.partner[next]), side * work.product_row);
      T* scratch = work.scratch + worker * work.scratch_size;
      for (Index first = begin; first < lesser(begin + run, layer.depth()); first += slab) {
        const Index size = lesser(slab, layer.depth() - first), at = slot * work.value_stride + (by_columns ? first * columns : first);
        const Index rows = by_columns ? size : side, width = by_columns ? side : size;
        const Output<T> out = pointwise_gradient ? Output<T>{pointwise_gradient + at, columns, 4} : Output<T>{scratch, width, 4};
        const View<T> value{values + at, columns};
        gemm<T>(rows, width, side, by_columns ? value : residual, by_columns ? residual : value, out, &ahead);
        for (Index r = 0; r < rows && !pointwise_gradient; ++r) copy(scratch + r * width, width, work.values + at + r * columns);
      }
    });
  }

  void evaluate_backward(T* gradient) const {
    for_channel_batches([&](Index first, Index count, Batch<T> batch) {
      batch.cells = {work.values + first * phases, work.value_stride};
      transforms.evaluate_backward(batch);
      T* to = gradient + first * kernel;
      if (phases == 1) return transpose(kernel, count, batch.at(0), count, to, kernel);
      for (Index t = 0; t < kernel; ++t)
        for (Index c = 0; c < count; ++c) to[c * kernel + t] = batch.at(places[t].tap)[c * phases + places[t].phase];
    });
  }
};

}  // namespace lowshot::LOWSHOT_ISA
