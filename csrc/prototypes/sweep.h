// Takes some of an episode's queries, a tile at a time, through distances, head and gradients,
// so that no queries x classes array exists.
#pragma once

#include "prototypes/centred.h"
#include "prototypes/direct.h"
#include "prototypes/heads.h"

namespace lowshot::LOWSHOT_ISA {

template <class T>
struct TileBuffers {
  Index rows, stride, centred_stride;
  T *tile, *weights, *centred, *norms, *class_weights;
  Neighbour<T>* heap;

  TileBuffers(Arena& arena, const prototypes::Shape& shape, Index k)
      : rows(lesser(shape.queries, shape.direct() ? 8 : greater<Index>(24, lesser<Index>(192, (1 << 21) / shape.classes / 6 * 6)))),
        stride(padded_stride<T>(round_up(shape.classes, kWidth<T>))),
        centred_stride(shape.direct() ? 0 : padded_stride<T>(shape.dimensions)),
        tile(arena.take<T>(rows * stride)),
        weights(arena.take<T>(stride)),
        centred(arena.take<T>(rows * centred_stride)),
        norms(arena.take<T>(rows)),
        class_weights(arena.take<T>(stride)),
        heap(arena.take<Neighbour<T>>(k)) {}
};

template <class T>
class Sweep {
 public:
  // `gradient` is where this sweep's share of the prototypes' gradient goes.
  Sweep(const prototypes::Problem<T>& given, Index episode, const CentredPrototypes<T>& prepared, const TileBuffers<T>& buffers, T* gradient)
      : problem(given), classes(given.shape.classes), dimensions(given.shape.dimensions), direct(given.shape.direct()),
        prototypes(given.prototypes + episode * classes * dimensions), moved(prepared), work(buffers), prototype_gradient(gradient) {}

  void run(Index begin, Index end) const {
    using prototypes::Head;
    const bool backward = problem.query_gradient;
    if (backward) std::fill_n(prototype_gradient, classes * dimensions, T(0));
    if (backward && problem.head == Head::topk) return topk_gradients(begin, end);
    if (backward && !direct) std::fill_n(work.class_weights, classes, T(0));

    const bool distances_saved = backward && problem.distances;
    for (Index first = begin; first < end; first += work.rows) {
      const Index rows = lesser(work.rows, end - first);
      if (!direct) centre_queries(first, rows);
      if (!distances_saved) find_distances(first, rows);
      for (Index i = 0; i < rows; ++i) {
        const T* distances = distances_saved ? problem.distances + (first + i) * classes : tile_row(i);
        const RowHead<T> head(problem, first + i, distances, work.weights);
        if (problem.head == Head::cross_entropy) head.cross_entropy();
        else if (problem.head == Head::topk) head.topk(work.heap);
        else if (backward) head.scores_backward();
        else head.scores();
        if (backward) keep_weights(first + i, i, distances);
      }
      if (backward) add_gradients(first, rows);
    }
    if (backward && !direct) add_prototypes_own_terms();
  }

 private:
  // |q|^2 + |p|^2 - 2 q.p has lost too many digits when it is below this share of |q|^2 + |p|^2.
  static constexpr T kCancelled = T(1) / 8;

  const prototypes::Problem<T>& problem;
  const Index classes, dimensions;
  const bool direct;
  const T* const prototypes;
  const CentredPrototypes<T>& moved;
  const TileBuffers<T>& work;
  T* const prototype_gradient;

  T* tile_row(Index i) const { return work.tile + i * work.stride; }
  const T* query(Index row) const { return problem.queries + row * dimensions; }
  T* query_gradient(Index row) const { return problem.query_gradient + row * dimensions; }

  void centre_queries(Index first, Index rows) const {
    for (Index i = 0; i < rows; ++i) {
      T* to = work.centred + i * work.centred_stride;
      work.norms[i] = moved.subtract_centre(query(first + i), [&](Index j, Vec<T> value) { store(to + j, value); });
    }
  }

  void find_distances(Index first, Index rows) const {
    if (direct) return direct_distances(query(first), rows, prototypes, classes, dimensions, work.tile, work.stride);
    for (Index c = 0; c < classes; c += kPanel<T>)
      gemm<T>(rows, round_up(lesser<Index>(kPanel<T>, classes - c), kWidth<T>), dimensions, {work.centred, work.centred_stride},
              {moved.by_class_panel + c * dimensions, kPanel<T>}, {work.tile + c, work.stride, -2});
    for (Index i = 0; i < rows; ++i) {
      T *row = tile_row(i), own = work.norms[i];
      for_vectors<T>(classes, [&](Index c, int count) __attribute__((always_inline)) {
        const Vec<T> norms = load(moved.norms + c, count) + own, distance = norms + load(row + c);
        store(row + c, distance);
        for (unsigned redo = lanes_not_at_least<T>(distance, norms * kCancelled, count); redo; redo &= redo - 1) {
          const Index which = c + __builtin_ctz(redo);
          distance_tile<T, 1, 1>(query(first + i), prototypes + which * dimensions, dimensions, row + which, 0);
        }
      });
    }
  }

  // Moves a row's weights into the tile. Pairs that would cancel in the products are done here instead.
  void keep_weights(Index row, Index i, const T* distances) const {
    T *weights = work.weights, *kept = tile_row(i), *class_weights = work.class_weights;
    if (direct) return for_vectors<T>(classes, [&](Index c, int count) { store(kept + c, load(weights + c, count)); });
    T *gradient = query_gradient(row), own = work.norms[i];
    std::fill_n(gradient, dimensions, T(0));
    const T total = row_sum<T>(classes, [&](Index c, int count) __attribute__((always_inline)) {
      const Vec<T> limit = (load(moved.norms + c, count) + own) * kCancelled;
      for (unsigned redo = lanes_not_at_least<T>(load(distances + c, count), limit, count); redo; redo &= redo - 1) {
        const Index which = c + __builtin_ctz(redo);
        add_pair_gradient(query(row), prototypes + which * dimensions, dimensions, weights[which], gradient, prototype_gradient + which * dimensions);
        weights[which] = 0;
      }
      const Vec<T> weight = load(weights + c, count);
      store(kept + c, weight);
      store(class_weights + c, load(class_weights + c, count) + weight, count);
      return weight;
    });
    const T* centred = work.centred + i * work.centred_stride;
    for_vectors<T>(dimensions, [&](Index j, int count) { store(gradient + j, load(gradient + j, count) + load(centred + j) * total, count); });
  }

  void add_gradients(Index first, Index rows) const {
    if (direct)
      return direct_gradients(query(first), rows, prototypes, classes, dimensions, work.tile, work.stride, query_gradient(first), prototype_gradient);
    const View<T> weights{work.tile, work.stride};
    for (Index j = 0; j < dimensions; j += kPanel<T>)
      gemm<T>(rows, lesser<Index>(kPanel<T>, dimensions - j), classes, weights, {moved.by_dimension_panel + j * classes, kPanel<T>},
              {query_gradient(first) + j, dimensions, -1, true});
    gemm<T>(classes, dimensions, rows, weights.transposed(), {work.centred, work.centred_stride}, {prototype_gradient, dimensions, -1, true});
  }

  void add_prototypes_own_terms() const {
    for (Index c = 0; c < classes; ++c) {
      const T weight = work.class_weights[c], *prototype = prototypes + c * dimensions;
      T* gradient = prototype_gradient + c * dimensions;
      for_vectors<T>(dimensions, [&](Index j, int count) {
        store(gradient + j, load(gradient + j, count) + (load(prototype + j, count) - load(moved.centre + j, count)) * weight, count);
      });
    }
  }

  void topk_gradients(Index begin, Index end) const {
    for (Index row = begin; row < end; ++row) {
      std::fill_n(query_gradient(row), dimensions, T(0));
      for (Index at = row * problem.k; at < (row + 1) * problem.k; ++at) {
        const Index offset = problem.nearest[at] * dimensions;
        add_pair_gradient(query(row), prototypes + offset, dimensions, 2 * problem.upstream[at], query_gradient(row), prototype_gradient + offset);
      }
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
