#include "common/parallel.h"
#include "common/vector_block.h"
#include "covariance/distance.h"
#include "covariance/gradient.h"

namespace lowshot::LOWSHOT_ISA {

using namespace covariance;

Index covariance_workspace(const Shape& shape) {
  Arena measure;
  Workspace(measure, shape, VectorBlock::kSolveLanes);
  return measure.slow_used;
}

template <class T>
void covariance_forward(const Forward<T>& problem, char* workspace, int workers) {
  const Index bytes = covariance_workspace(problem.shape);
  parallel_for(problem.pairs, workers, [&](Index pair, int worker) {
    Arena arena{workspace + worker * bytes};
    const Workspace work(arena, problem.shape, VectorBlock::kSolveLanes);
    VectorBlock block;
    PairDistance<T, VectorBlock>(block, problem, work, pair);
  });
}

template <class T>
void covariance_backward(const Backward<T>& problem, int threads) {
  const double work = double(problem.pairs) * problem.rows() * problem.shape.dimensions * problem.shape.rank;
  parallel_for(problem.tasks(), threads_for(work, threads), [&](Index task, int) {
    VectorBlock block;
    gradient_task(block, problem, task);
  });
}

template void covariance_forward(const Forward<float>&, char*, int);
template void covariance_forward(const Forward<double>&, char*, int);
template void covariance_backward(const Backward<float>&, int);
template void covariance_backward(const Backward<double>&, int);

}  // namespace lowshot::LOWSHOT_ISA
