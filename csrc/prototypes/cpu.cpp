#include <atomic>
#include <memory>
#include <vector>

#include "prototypes/sweep.h"

namespace lowshot::LOWSHOT_ISA {

using namespace prototypes;

namespace {

// For one episode, allocating a workspace takes as long as the arithmetic.
constexpr Index kStackWorkspace = 1 << 15;

// Many episodes go to a thread each. A few are each split between the threads: by queries, in fixed
// parts whose prototype gradients are then added in order, or with few queries, inside each pass.
template <class T>
struct Plan {
  int threads, parts = 1, inner_threads = 1;
  std::vector<CentredPrototypes<T>> prepared;
  std::vector<TileBuffers<T>> buffers;
  std::vector<T*> gradient_parts;

  Plan(Arena& arena, const Shape& shape, Index k, bool gradients) {
    const Index cells = shape.classes * shape.dimensions;
    // A query's head has a cost for each class and a fixed one, which outweigh short distances.
    threads =
        threads_for(0.25 * shape.episodes * (shape.queries + 2) * (cells + 64 * shape.classes + 1024), shape.threads);
    // Sharing a pass moves data between cores, which pays only for many prototypes.
    const bool large = cells >= (shape.direct() ? 1 << 19 : 1 << 16);
    if (shape.episodes >= 4 * threads || shape.episodes % threads == 0 ||
        (shape.queries < 64 && !large && shape.episodes >= threads)) {
      threads = int(lesser<Index>(threads, shape.episodes));
    } else if (large && shape.queries <= lesser<Index>(lesser(shape.classes, shape.dimensions), kMaxTileRows)) {
      inner_threads = threads, threads = 1;
    } else {
      const Index affordable = gradients ? 2 + (Index(1) << 26) / cells : threads;
      threads = parts = int(lesser<Index>(lesser<Index>(threads, affordable), ceil_div(shape.queries, 8)));
    }
    for (int worker = 0; worker < threads; ++worker) {
      buffers.emplace_back(arena, shape, k, gradients);
      if (parts == 1 || worker == 0)
        prepared.emplace_back(arena, shape, gradients);
      else if (gradients)
        gradient_parts.push_back(arena.take<T>(cells));
    }
  }
};

}  // namespace

template <class T>
Index prototypes_workspace(const Shape& shape, Index k, bool gradients) {
  Arena measure;
  Plan<T>(measure, shape, k, gradients);
  return measure.slow_used > kStackWorkspace ? measure.slow_used : 0;
}

template <class T>
void prototypes_run(const Problem<T>& problem, char* workspace) {
  const Shape& shape = problem.shape;
  const bool gradients = problem.query_gradient;
  const Index cells = shape.classes * shape.dimensions;
  alignas(64) char stack[kStackWorkspace];
  Arena arena{workspace ? workspace : stack};
  const Plan<T> plan(arena, shape, problem.k, gradients);

  parallel_for(shape.episodes, plan.parts > 1 ? 1 : plan.threads, [&](Index episode, int worker) {
    const CentredPrototypes<T>& prepared = plan.prepared[worker];
    if (!shape.direct() && !(gradients && problem.head == Head::topk))
      prepared.prepare(problem.prototypes + episode * cells, !(gradients && problem.distances),
                       plan.parts * plan.inner_threads);
    T* gradient = gradients ? problem.prototype_gradient + episode * cells : nullptr;
    parallel_for(plan.parts, plan.parts, [&](Index part, int) {
      const Sweep<T> sweep(problem, episode, prepared, plan.buffers[worker + part],
                           gradients && part ? plan.gradient_parts[part - 1] : gradient, plan.inner_threads);
      sweep.run(episode * shape.queries + shape.queries * part / plan.parts,
                episode * shape.queries + shape.queries * (part + 1) / plan.parts);
    });
    if (plan.gradient_parts.empty()) return;
    const Runs shares(cells, threads_for(4.0 * cells, plan.parts));
    parallel_for(shares.count, plan.parts, [&](Index share, int) {
      T* to = gradient + shares[share].first;
      for (const T* part : plan.gradient_parts) {
        const T* from = part + shares[share].first;
        for_vectors<T>(shares[share].size(),
                       [=](Index j, int count) { store(to + j, load(to + j, count) + load(from + j, count), count); });
      }
    });
  });
}

// Forward, a task is a band of columns of one episode, summed in float64 and in row order. Backward, it is a run of
// rows. Returns whether every label was in range.
template <class T>
bool class_means(const Means<T>& problem, bool backward, int threads) {
  const Index rows = problem.rows, classes = problem.classes, dimensions = problem.dimensions;
  threads = threads_for(2.0 * problem.episodes * (rows + classes) * dimensions, threads);
  const Index band =
                  round_up(ceil_div(dimensions,
                                    problem.episodes >= 4 * threads || problem.episodes % threads == 0 ? 1 : threads),
                           16),
              bands = ceil_div(dimensions, band);
  const Index share = padded_stride<double>(classes * (1 + (backward ? 0 : band)));
  const std::unique_ptr<double[]> scratch(new double[threads * share]);
  std::vector<Index> all_counts(threads * padded_stride<double>(classes));
  std::atomic<bool> all_valid{true};

  parallel_for(problem.episodes * bands, threads, [&](Index task, int worker) {
    const Index episode = task / bands, first = task % bands * band, width = lesser(band, dimensions - first);
    const Index* labels = problem.labels + (problem.shared_labels ? 0 : episode * rows);
    const Index rows_at = episode * rows * dimensions + first, means_at = episode * classes * dimensions + first;
    Index* counts = all_counts.data() + worker * padded_stride<double>(classes);
    double *shares = scratch.get() + worker * share, *sums = shares + classes;
    std::fill_n(counts, classes, 0);
    for (Index i = 0, limit = classes, end = rows; i < end; ++i) {
      if (labels[i] < 0 || labels[i] >= limit) {
        for (Index r = 0; r < (backward ? rows : classes); ++r)
          std::fill_n(problem.out + (backward ? rows_at : means_at) + r * dimensions, width, T(NAN));
        all_valid = false;
        return;
      }
      ++counts[labels[i]];
    }
    for (Index c = 0; c < classes; ++c) shares[c] = counts[c] ? 1.0 / counts[c] : 0;

    if (backward) {
      const Index size = dimensions, end = rows * (task % bands + 1) / bands;
      const T* in = problem.in + episode * classes * size;
      T* out = problem.out + episode * rows * size;
      for (Index i = rows * (task % bands) / bands; i < end; ++i) {
        const T *from = in + labels[i] * size, scale = T(shares[labels[i]]);
        for_vectors<T>(size,
                       [&](Index j, int count) { store(out + i * size + j, load(from + j, count) * scale, count); });
      }
      return;
    }
    for (Index c = 0; c < classes; ++c) std::fill_n(sums + c * band, counts[c] ? width : 0, 0.0);
    for (Index i = 0; i < rows; ++i) {
      const T* from = problem.in + rows_at + i * dimensions;
      double* to = sums + labels[i] * band;
      LOWSHOT_LANES
      for (Index j = 0; j < width; ++j) to[j] += from[j];
    }
    for (Index c = 0; c < classes; ++c) {
      T* to = problem.out + means_at + c * dimensions;
      const double *from = sums + c * band, scale = shares[c];
      if (counts[c] == 0)
        std::fill_n(to, width, T(0));
      else
        for (Index j = 0; j < width; ++j) to[j] = T(from[j] * scale);
    }
  });
  return all_valid;
}

template Index prototypes_workspace<float>(const Shape&, Index, bool);
template Index prototypes_workspace<double>(const Shape&, Index, bool);
template void prototypes_run(const Problem<float>&, char*);
template void prototypes_run(const Problem<double>&, char*);
template bool class_means(const Means<float>&, bool, int);
template bool class_means(const Means<double>&, bool, int);

}  // namespace lowshot::LOWSHOT_ISA
