// What each block of a launch does. cuda.cu runs this on a GPU, and the tests run it on CPU threads.
#pragma once

#include "common/team_block.h"
#include "covariance/distance.h"
#include "covariance/gradient.h"

namespace lowshot::covariance {

// Where a block's buffers go: shared memory while they fit, and then its share of a global workspace.
struct TeamPlan {
  static constexpr Index kMaxWorkspace = Index(1) << 31;
  Index shared_capacity, shared_bytes, global_bytes;
  int blocks;

  TeamPlan(Shape shape, Index pairs, Index capacity, int max_blocks) : shared_capacity(capacity) {
    Arena measure{nullptr, nullptr, capacity};
    Workspace(measure, shape, 1);
    shared_bytes = measure.fast_used, global_bytes = measure.slow_used;
    const Index affordable = greater<Index>(1, kMaxWorkspace / greater<Index>(1, global_bytes));
    blocks = int(lesser(lesser<Index>(pairs, max_blocks), affordable));
  }

  LOWSHOT_KERNEL Workspace workspace(Shape shape, char* global, char* shared, int block) const {
    Arena arena{global ? global + block * global_bytes : nullptr, shared, shared_capacity};
    return Workspace(arena, shape, 1);
  }
};

template <class T, class Threads>
LOWSHOT_KERNEL void forward_block(Threads threads, const Forward<T>& problem, const Workspace& work, int first,
                                  int blocks) {
  static_assert(TeamBlock<Threads>::kSolveLanes == 1, "TeamPlan measures for one lane");
  TeamBlock<Threads> block(threads);
  for (Index pair = first; pair < problem.pairs; pair += blocks)
    PairDistance<T, TeamBlock<Threads>>(block, problem, work, pair);
}

template <class T, class Threads>
LOWSHOT_KERNEL void backward_block(Threads threads, const Backward<T>& problem, int first, int blocks) {
  TeamBlock<Threads> block(threads);
  for (Index task = first; task < problem.tasks(); task += blocks) gradient_task(block, problem, task);
}

}  // namespace lowshot::covariance
