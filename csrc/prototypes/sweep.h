// Takes some of an episode's queries, a tile at a time, through distances, head and gradients,
// so that no queries x classes array exists.
#pragma once

#include "prototypes/centred.h"
#include "prototypes/direct.h"
#include "prototypes/heads.h"

namespace lowshot::LOWSHOT_ISA {

constexpr Index kMaxTileRows = 192;

template <class T>
struct TileBuffers {
  Index rows, stride, centred_stride;
  T *tile, *weights, *targets;
  T *centred, *panels;  // the centred queries by rows, and packed for the prototypes' gradient
  T *norms, *class_weights;
  Neighbour<T>* heap;

  TileBuffers(Arena& arena, const prototypes::Shape& shape, Index k, bool gradients)
      : rows(tile_rows(shape)),
        stride(padded_stride<T>(round_up(shape.classes, kWidth<T>))),
        centred_stride(shape.direct() ? 0 : padded_stride<T>(shape.dimensions)),
        tile(arena.take<T>(rows * stride)),
        weights(arena.take<T>(stride)),
        targets(arena.take<T>(stride)),
        centred(arena.take<T>(rows * centred_stride)),
        panels(gradients ? arena.take<T>(rows * round_up(centred_stride, kPanel<T>)) : nullptr),
        norms(arena.take<T>(rows)),
        class_weights(arena.take<T>(stride)),
        heap(arena.take<Neighbour<T>>(k)) {}

  // Each tile is a pass over the prototypes. Where they fit in L2, the tile should fit beside them.
  static Index tile_rows(const prototypes::Shape& shape) {
    if (shape.direct()) return lesser<Index>(shape.queries, 8);
    const Index cached = (128 << 10) / sizeof(T) / shape.dimensions;
    const Index most =
        lesser<Index>(lesser<Index>(kMaxTileRows, greater(cached, shape.classes)), (1 << 21) / shape.classes);
    return lesser(shape.queries, greater<Index>(24, most / 6 * 6));
  }
};

template <class T>
class Sweep {
 public:
  // `gradient` is where this sweep's share of the prototypes' gradient goes. With more than one
  // thread, each pass over the prototypes is shared out.
  Sweep(const prototypes::Problem<T>& given, Index episode, const CentredPrototypes<T>& prepared,
        const TileBuffers<T>& buffers, T* gradient, int thread_count)
      : problem(given),
        classes(given.shape.classes),
        dimensions(given.shape.dimensions),
        direct(given.shape.direct()),
        prototypes(given.prototypes + episode * classes * dimensions),
        moved(prepared),
        work(buffers),
        prototype_gradient(gradient),
        threads(thread_count) {}

  void run(Index begin, Index end) const {
    using prototypes::Head;
    const bool backward = problem.query_gradient;
    if (backward && (!direct || problem.head == Head::topk))
      for_runs(classes, kClassRun, [&](Index c, Index count) {
        std::fill_n(prototype_gradient + c * dimensions, count * dimensions, T(0));
      });
    if (backward && problem.head == Head::topk) return topk_gradients(begin, end);
    if (backward && !direct) std::fill_n(work.class_weights, classes, T(0));

    const bool distances_saved = backward && problem.distances;
    const Index step =
        direct ? work.rows : lesser(work.rows, round_up(ceil_div(end - begin, ceil_div(end - begin, work.rows)), 6));
    for (Index first = begin; first < end; first += step) {
      const Index rows = lesser(step, end - first);
      if (!direct) centre_queries(first, rows);
      if (!distances_saved) find_distances(first, rows);
      for (Index i = 0; i < rows; ++i) {
        const T* distances = distances_saved ? problem.distances + (first + i) * classes : tile_row(i);
        const RowHead<T> head(problem, first + i, distances, work.weights);
        if (problem.head == Head::cross_entropy)
          head.cross_entropy(work.targets);
        else if (problem.head == Head::topk)
          head.topk(work.heap);
        else if (backward)
          head.scores_backward();
        else
          head.scores();
        if (backward) keep_weights(first + i, i, distances);
      }
      if (backward) add_gradients(first, rows, first == begin, first + rows == end);
    }
  }

 private:
  // |q|^2 + |p|^2 - 2 q.p has lost too many digits when it is below this share of |q|^2 + |p|^2.
  static constexpr T kCancelled = T(1) / 8;
  static constexpr Index kClassRun = 60;  // classes in one task

  const prototypes::Problem<T>& problem;
  const Index classes, dimensions;
  const bool direct;
  const T* const prototypes;
  const CentredPrototypes<T>& moved;
  const TileBuffers<T>& work;
  T* const prototype_gradient;
  const int threads;

  T* tile_row(Index i) const { return work.tile + i * work.stride; }
  const T* query(Index row) const { return problem.queries + row * dimensions; }
  T* query_gradient(Index row) const { return problem.query_gradient + row * dimensions; }

  // Calls body(first, count) over [0, size), `step` at a time.
  template <class Body>
  void for_runs(Index size, Index step, Body body) const {
    parallel_for(ceil_div(size, step), threads,
                 [&](Index run, int) { body(run * step, lesser(step, size - run * step)); });
  }

  Index share_of(Index size) const { return round_up(ceil_div(size, threads), greater(kPanel<T>, kSymmetricTile<T>)); }

  void centre_queries(Index first, Index rows) const {
    for (Index i = 0; i < rows; ++i) {
      T* to = work.centred + i * work.centred_stride;
      work.norms[i] = moved.subtract_centre(query(first + i), [&](Index j, Vec<T> value) { store(to + j, value); });
    }
  }

  void find_distances(Index first, Index rows) const {
    if (direct)
      return for_runs(classes, kClassRun, [&](Index c, Index count) {
        direct_distances(query(first), rows, prototypes + c * dimensions, count, dimensions, work.tile + c,
                         work.stride);
      });
    for_runs(classes, share_of(classes), [&](Index c, Index count) {
      gemm_packed<T>(rows, round_up(count, kWidth<T>), dimensions, {work.centred, work.centred_stride},
                     moved.by_class_panel + c * dimensions, {work.tile + c, work.stride, -2});
    });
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
    const T own = work.norms[i], *norms = moved.norms;
    auto limit = [&](Index c, int count) { return (load(norms + c, count) + own) * kCancelled; };
    unsigned any_cancels = 0;
    const T total = row_sum<T>(classes, [&](Index c, int count) __attribute__((always_inline)) {
      any_cancels |= lanes_not_at_least<T>(load(distances + c, count), limit(c, count), count);
      const Vec<T> weight = load(distances + c, count) >= limit(c, count) ? load(weights + c, count) : Vec<T>{};
      store(class_weights + c, load(class_weights + c, count) + weight, count);
      return weight;
    });
    T* gradient = query_gradient(row);
    const T* centred = work.centred + i * work.centred_stride;
    for_vectors<T>(dimensions, [=](Index j, int count) { store(gradient + j, load(centred + j) * total, count); });
    if (any_cancels)
      for_vectors<T>(classes, [&](Index c, int count) {
        for (unsigned redo = lanes_not_at_least<T>(load(distances + c, count), limit(c, count), count); redo;
             redo &= redo - 1) {
          const Index which = c + __builtin_ctz(redo);
          add_pair_gradient(query(row), prototypes + which * dimensions, dimensions, weights[which], gradient,
                            prototype_gradient + which * dimensions);
          weights[which] = 0;
        }
      });
    for_vectors<T>(classes, [=](Index c, int count) { store(kept + c, load(weights + c, count)); });
  }

  void add_gradients(Index first, Index rows, bool is_first, bool is_last) const {
    if (direct)
      return for_runs(dimensions, share_of(dimensions), [&](Index j, Index count) {
        direct_gradients(query(first) + j, rows, prototypes + j, classes, count, dimensions, work.tile, work.stride,
                         !is_first, query_gradient(first) + j, prototype_gradient + j);
      });
    const View<T> weights{work.tile, work.stride};
    for_runs(dimensions, share_of(dimensions), [&](Index j, Index count) {
      gemm_packed<T>(rows, count, classes, weights, moved.by_dimension_panel + j * classes,
                     {query_gradient(first) + j, dimensions, -1, true});
    });
    for (Index j = 0; j < dimensions; j += kPanel<T>)
      copy_rows(rows, round_up(lesser<Index>(kPanel<T>, dimensions - j), kWidth<T>), work.centred + j,
                work.centred_stride, work.panels + j * rows, kPanel<T>);
    for_runs(classes, kClassRun, [&](Index c, Index count) {
      if (is_last) add_prototypes_own_terms(c, count);
      gemm_packed<T>(count, dimensions, rows, weights.transposed().from(c, 0), work.panels,
                     {prototype_gradient + c * dimensions, dimensions, -1, true});
    });
  }

  void add_prototypes_own_terms(Index first, Index size) const {
    for (Index c = first; c < first + size; ++c) {
      const T weight = work.class_weights[c], *prototype = prototypes + c * dimensions, *centre = moved.centre;
      T* gradient = prototype_gradient + c * dimensions;
      for_vectors<T>(dimensions, [=](Index j, int count) {
        store(gradient + j, load(gradient + j, count) + (load(prototype + j, count) - load(centre + j, count)) * weight,
              count);
      });
    }
  }

  void topk_gradients(Index begin, Index end) const {
    for (Index row = begin; row < end; ++row) {
      std::fill_n(query_gradient(row), dimensions, T(0));
      for (Index at = row * problem.k; at < (row + 1) * problem.k; ++at) {
        const Index offset = problem.nearest[at] * dimensions;
        add_pair_gradient(query(row), prototypes + offset, dimensions, 2 * problem.upstream[at], query_gradient(row),
                          prototype_gradient + offset);
      }
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
