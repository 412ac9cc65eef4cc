#include <vector>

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

template <class T>
void covariance_centre(const Centring<T>& problem, int threads) {
  const Index cells = Index(problem.rows) * problem.dimensions;
  threads = threads_for(8.0 * problem.sets * cells, threads);
  std::vector<double> means(Index(threads) * padded_stride<double>(problem.dimensions));
  parallel_for(problem.sets, threads, [&](Index set, int worker) {
    VectorBlock block;
    RowSet<T> rows{problem.data + set * cells, problem.mask ? problem.mask + set * problem.rows : nullptr, problem.rows,
                   problem.dimensions, means.data() + worker * padded_stride<double>(problem.dimensions)};
    rows.find_mean(block);
    rows.write_centred(block, 0, problem.rows, problem.out + set * cells, problem.dimensions);
  });
}

template void covariance_forward(const Forward<float>&, char*, int);
template void covariance_forward(const Forward<double>&, char*, int);
template void covariance_backward(const Backward<float>&, int);
template void covariance_backward(const Backward<double>&, int);
template void covariance_centre(const Centring<float>&, int);
template void covariance_centre(const Centring<double>&, int);

}  // namespace lowshot::LOWSHOT_ISA
