// Threading on the OpenMP runtime that torch has already loaded.
#pragma once

#include <atomic>
#include <vector>

#include "common/base.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace lowshot::LOWSHOT_ISA {

struct Range {
  Index first, end;

  Index size() const { return end - first; }
};

// [0, size) cut into at most `most` ranges of one length, but for the last.
struct Runs {
  Index size, length, count;

  Runs(Index items, Index max_runs) : size(items), length(ceil_div(size, max_runs)), count(ceil_div(size, length)) {}

  Range operator[](Index run) const { return {run * length, lesser(size, (run + 1) * length)}; }
};

// How many of `threads` are worth waking for about this many multiply-adds.
inline int threads_for(double work, int threads) { return work < 1e5 ? 1 : threads; }

// Runs body(task, worker) for every task, with worker < threads. Each worker starts on its own run of
// tasks, so that successive loops find their data in its cache, and then helps the others. A result
// must therefore not depend on the worker.
template <class Body>
void parallel_for(Index tasks, int threads, Body body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
    const int team = int(lesser<Index>(threads, tasks));
    const Index chunk = greater<Index>(1, tasks / (32 * team));
    struct alignas(128) Progress {
      std::atomic<Index> taken{0};
    };
    std::vector<Progress> runs(team);
#pragma omp parallel num_threads(team)
    for (int worker = omp_get_thread_num(), turn = 0; turn < team; ++turn) {
      const int run = (worker + turn) % team;
      const Index start = tasks * run / team, end = tasks * (run + 1) / team;
      for (Index first; (first = start + runs[run].taken.fetch_add(chunk, std::memory_order_relaxed)) < end;)
        for (Index task = first; task < lesser(end, first + chunk); ++task) body(task, worker);
    }
    return;
  }
#endif
  (void)threads;
  for (Index task = 0; task < tasks; ++task) body(task, 0);
}

}  // namespace lowshot::LOWSHOT_ISA
