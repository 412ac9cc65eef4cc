#include "covariance/matrix.h"

#include <algorithm>

namespace lowshot::LOWSHOT_ISA {

using covariance::Sets;

namespace {

// Many sets go to a thread each, and a few are each shared between the threads.
template <class T>
struct Plan {
  int threads, inner_threads;
  std::vector<SetCovariance<T>> forward;
  std::vector<GradientBlock<T>> backward;

  Plan(Arena& arena, const Sets& sets, bool is_backward) {
    const double each = 0.25 * (sets.rows + 16) * sets.dimensions * (sets.dimensions + 32);
    threads = threads_for(sets.count * each, sets.threads);
    const bool whole_sets = sets.count >= 4 * threads || sets.count % threads == 0 || each < 1e6;
    inner_threads = whole_sets ? 1 : threads;
    for (int worker = 0; worker < threads; ++worker) {
      if (is_backward)
        backward.emplace_back(arena, sets);
      else if (worker < sets.count && (whole_sets || worker == 0))
        forward.emplace_back(arena, sets, inner_threads);
    }
  }
};

}  // namespace

template <class T>
Index matrix_workspace(const Sets& sets, bool backward) {
  Arena measure;
  Plan<T>(measure, sets, backward);
  return measure.slow_used;
}

template <class T>
void matrix_forward(const Sets& sets, const T* data, const bool* mask, T* centred, T* out, char* workspace) {
  Arena arena{workspace};
  const Plan<T> plan(arena, sets, false);
  const Index cells = sets.rows * sets.dimensions;
  parallel_for(sets.count, int(plan.forward.size()), [&](Index set, int worker) {
    plan.forward[worker].run(data + set * cells, mask ? mask + set * sets.rows : nullptr, centred + set * cells,
                             out + set * sets.dimensions * sets.dimensions);
  });
}

template <class T>
void matrix_backward(const Sets& sets, const T* centred, const bool* mask, const T* upstream, T* out, char* workspace) {
  Arena arena{workspace};
  const Plan<T> plan(arena, sets, true);
  const Index strips = ceil_div(sets.dimensions, kPanel<T>),
              fewest = ceil_div(sets.dimensions, GradientBlock<T>::kColumns);
  // Every block packs its own columns, so a shared set is cut across its longer side.
  const bool by_rows = sets.rows > sets.dimensions;
  const Runs across(strips, by_rows ? fewest : round_up(fewest, plan.inner_threads)),
      down(sets.rows, by_rows ? plan.inner_threads : 1);
  const Index blocks = across.count * down.count, cells = sets.rows * sets.dimensions;
  parallel_for(sets.count * blocks, plan.threads, [&](Index task, int worker) {
    const Index set = task / blocks,
                count = mask ? std::count(mask + set * sets.rows, mask + (set + 1) * sets.rows, true) : sets.rows;
    const Range chosen = across[task % across.count],
                columns{chosen.first * kPanel<T>, lesser(sets.dimensions, chosen.end * kPanel<T>)};
    plan.backward[worker].run(centred + set * cells, upstream + set * sets.dimensions * sets.dimensions,
                              T(1 / std::sqrt(greater<double>(count, 1))), down[task % blocks / across.count], columns,
                              out + set * cells);
  });
}

template Index matrix_workspace<float>(const Sets&, bool);
template Index matrix_workspace<double>(const Sets&, bool);
template void matrix_forward(const Sets&, const float*, const bool*, float*, float*, char*);
template void matrix_forward(const Sets&, const double*, const bool*, double*, double*, char*);
template void matrix_backward(const Sets&, const float*, const bool*, const float*, float*, char*);
template void matrix_backward(const Sets&, const double*, const bool*, const double*, double*, char*);

}  // namespace lowshot::LOWSHOT_ISA
