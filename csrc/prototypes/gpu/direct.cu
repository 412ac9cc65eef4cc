#include "prototypes/gpu/direct_distances.h"
#include "prototypes/gpu/direct_gradients.h"

namespace lowshot::cuda {
namespace {

// One side's gradient kernel, and where its parts go if it has several.
template <class T>
struct Side {
  DirectGradient<T> kernel;
  T* parts;

  Side(Arena& arena, const DirectGradient<T>& sizes, bool wanted)
      : kernel(sizes), parts(arena.take<T>(wanted && kernel.parts > 1 ? kernel.parts * kernel.size() : 0)) {}

  // Sets the kernel's arrays, and returns the kernel that must follow it.
  AddParts<T> aim(const T* own, const T* other, const T* weights, const double* denominator, T* gradient,
                  bool accumulate) {
    const bool is_whole = kernel.parts == 1;
    kernel.own = own, kernel.other = other, kernel.weights = weights, kernel.denominator = denominator;
    kernel.out = is_whole ? gradient : parts;
    kernel.accumulate = is_whole && accumulate;
    return {parts, kernel.parts, kernel.size(), gradient, accumulate};
  }
};

template <class T>
struct DirectWorkspace {
  Totals<T> totals;
  T* pairs;  // [rows, classes]: distances, and then weights
  Side<T> by_query, by_class;

  DirectWorkspace(Arena& arena, const prototypes::Shape& shape, Chunk chunk, bool gradients)
      : totals(arena, shape),
        pairs(arena.take<T>(chunk.episodes * chunk.queries * shape.classes)),
        by_query(arena, {chunk.episodes, chunk.queries, shape.classes, shape.dimensions, shape.classes, 1}, gradients),
        by_class(arena, {chunk.episodes, shape.classes, chunk.queries, shape.dimensions, 1, shape.classes}, gradients) {
  }
};

}  // namespace

template <class T>
Index DirectRoute<T>::workspace_bytes(const prototypes::Shape& shape, Chunk chunk, bool gradients) {
  Arena measure;
  DirectWorkspace<T>(measure, shape, chunk, gradients);
  return measure.slow_used;
}

template <class T>
void DirectRoute<T>::run(const Problem& whole, Chunk chunk, char* workspace, Stream stream) {
  const bool gradients = whole.query_gradient;
  Arena arena{workspace};
  DirectWorkspace<T> work(arena, whole.shape, chunk, gradients);
  const Problem part = work.totals.part(whole, chunk);

  T* distances = part.distances ? part.distances : work.pairs;
  const DirectDistances<T> measure{part, distances, work.pairs};
  const bool were_kept = gradients && part.distances;
  if (!were_kept) launch(Beside(work.totals.before(whole, chunk), measure), stream, Group::kSharedBytes);
  if (were_kept || !measure.with_heads)
    launch(StoredHeads<T>{part, distances, work.pairs}, stream, Group::kSharedBytes);
  if (!gradients) return launch(work.totals.after(whole, chunk), stream, Group::kSharedBytes);

  const double* denominator = work.totals.denominator(whole);
  const auto query_parts =
      work.by_query.aim(part.queries, part.prototypes, work.pairs, denominator, part.query_gradient, false);
  const auto class_parts = work.by_class.aim(part.prototypes, part.queries, work.pairs, denominator,
                                             part.prototype_gradient, chunk.first_query > 0);
  const Beside both_sides(work.by_class.kernel, work.by_query.kernel);
  launch(Beside(work.totals.after(whole, chunk), both_sides), stream, DirectGradient<T>::kSharedBytes);
  launch(Beside(query_parts, class_parts), stream);
}

template <class T>
void DirectRoute<T>::topk_gradients(const Problem& problem, double* class_sums, Stream stream) {
  const Index cells = problem.shape.episodes * problem.shape.classes * problem.shape.dimensions;
  launch(elementwise(cells, SetToZero{class_sums}), stream);
  launch(NeighbourGradients<T>{problem, class_sums}, stream);
  launch(elementwise(cells, RoundSums<T>{class_sums, problem.prototype_gradient}), stream);
}

template <class T>
void DirectRoute<T>::scale_gradients(const T* factor, T* const (&gradients)[3], const Index (&sizes)[3],
                                     Stream stream) {
  auto rescale = [&](int i) { return Rescale<T>{factor, gradients[i], sizes[i]}; };
  launch(Beside(rescale(0), Beside(rescale(1), rescale(2))), stream);
}

template struct DirectRoute<float>;
template struct DirectRoute<double>;

}  // namespace lowshot::cuda
