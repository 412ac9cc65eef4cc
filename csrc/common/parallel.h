// Threading on the OpenMP runtime that torch has already loaded.
#pragma once

#include "common/base.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace lowshot::LOWSHOT_ISA {

// How many of `threads` are worth waking for about this many multiply-adds.
inline int threads_for(double work, int threads) { return work < 1e5 ? 1 : threads; }

// Runs body(task, worker) for every task, with worker < threads. Tasks go to whichever worker is
// free, so a result must not depend on the worker.
template <class Body>
void parallel_for(Index tasks, int threads, Body body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
    const int team = int(lesser<Index>(threads, tasks));
    const Index chunk = greater<Index>(1, tasks / (16 * team));
#pragma omp parallel for num_threads(team) schedule(dynamic, chunk)
    for (Index task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
    return;
  }
#endif
  (void)threads;
  for (Index task = 0; task < tasks; ++task) body(task, 0);
}

}  // namespace lowshot::LOWSHOT_ISA
