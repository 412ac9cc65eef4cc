// Class means, summed in float64. A label out of range makes its whole episode NaN.
#include "common/gpu_group.h"
#include "prototypes/gpu/launchers.h"

namespace lowshot::cuda {
namespace {

using prototypes::Means;

template <class T>
LOWSHOT_KERNEL const Index* labels_of(const Means<T>& problem, Index episode) {
  return problem.labels + (problem.shared_labels ? 0 : episode * problem.rows);
}

LOWSHOT_KERNEL double share_for(double count, bool any_stray) { return any_stray ? NAN : 1 / greater(count, 1.0); }

// For few rows. A warp takes some columns of one class, and looks through the labels for its rows.
template <class T>
struct MeansByScan {
  static constexpr int kColumns = 4;  // in each lane
  Means<T> problem;
  T* shares;
  Index tiles = ceil_div(problem.dimensions, kColumns * kWarp);

  Index blocks() const { return ceil_div(problem.episodes * problem.classes * tiles, kBlockWarps); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index task = block * kBlockWarps + warp_rank(), mean = task / tiles;
    const Index episode = mean / problem.classes, own_class = mean % problem.classes, dimensions = problem.dimensions;
    if (episode >= problem.episodes) return;
    const Index first_column = task % tiles * kColumns * kWarp + lane_rank();
    const Index* labels = labels_of(problem, episode);
    double sums[kColumns] = {};
    Index count = 0;
    bool saw_stray = false;
    for (Index first = 0; first < problem.rows; first += kWarp) {
      const bool inside = first + lane_rank() < problem.rows;
      const Index label = inside ? read_only(labels + first + lane_rank()) : 0;
      saw_stray |= label < 0 || label >= problem.classes;
      for (unsigned members = ballot(inside && label == own_class); members; members &= members - 1, ++count) {
        const T* row = problem.in + (episode * problem.rows + first + lowest_bit(members)) * dimensions;
        for (int k = 0; k < kColumns; ++k) sums[k] += read_only(row + lesser(first_column + k * kWarp, dimensions - 1));
      }
    }
    const double share = share_for(double(count), ballot(saw_stray));
    if (first_column == 0) shares[mean] = T(share);
    for (int k = 0; k < kColumns; ++k)
      if (first_column + k * kWarp < dimensions) problem.out[mean * dimensions + first_column + k * kWarp] = T(sums[k] * share);
  }
};

// [copies, episodes, classes + 1, D + 1]. The last column counts rows, and the last class takes the stray ones.
// Copies spread the atomic adds of large classes, which would otherwise wait for each other.
struct ClassSums {
  double* data;
  Index copies, episodes, classes, dimensions;

  Index size() const { return copies * episodes * (classes + 1) * (dimensions + 1); }
  LOWSHOT_KERNEL double* row(Index copy, Index episode, Index c) const {
    return data + ((copy * episodes + episode) * (classes + 1) + c) * (dimensions + 1);
  }
  LOWSHOT_KERNEL double total(Index episode, Index c, Index column) const {
    double sum = 0;
#pragma unroll 8
    for (Index copy = 0; copy < copies; ++copy) sum += read_only(row(copy, episode, c) + column);
    return sum;
  }
};

template <class T>
struct AddRows {
  Means<T> problem;
  ClassSums sums;
  Group group{lanes_for(problem.dimensions)};

  Index blocks() const { return ceil_div(problem.episodes * problem.rows, group.per_block()); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index row = group.number(block), episode = row / problem.rows;
    if (episode >= problem.episodes) return;
    const Index label = labels_of(problem, episode)[row % problem.rows];
    double* to = sums.row(row % sums.copies, episode, label < 0 || label >= problem.classes ? problem.classes : label);
    const T* from = problem.in + row * problem.dimensions;
    group.each(int(problem.dimensions), [&](int k) { atomic_add(to + k, double(read_only(from + k))); });
    if (group.rank() == 0) atomic_add(to + problem.dimensions, 1.0);
  }
};

template <class T>
struct DivideSums {
  Means<T> problem;
  ClassSums sums;
  T* shares;

  LOWSHOT_KERNEL void operator()(Index cell) const {
    const Index dimensions = problem.dimensions, mean = cell / dimensions, column = cell % dimensions;
    const Index episode = mean / problem.classes, c = mean % problem.classes;
    const double share = share_for(sums.total(episode, c, dimensions), sums.total(episode, problem.classes, dimensions) > 0);
    if (column == 0) shares[mean] = T(share);
    problem.out[cell] = T(sums.total(episode, c, column) * share);
  }
};

template <class T>
struct SpreadGradient {
  Means<T> problem;
  const T* shares;
  Group group{lanes_for(ceil_div(problem.dimensions, kQuad))};

  Index blocks() const { return ceil_div(problem.episodes * problem.rows, group.per_block()); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index row = group.number(block), episode = row / problem.rows;
    if (episode >= problem.episodes) return;
    // A stray label has made all its episode's shares NaN, so any class will do for it.
    const Index label = greater<Index>(0, lesser(labels_of(problem, episode)[row % problem.rows], problem.classes - 1));
    const Index mean = episode * problem.classes + label;
    const T share = shares[mean], *from = problem.in + mean * problem.dimensions;
    T* to = problem.out + row * problem.dimensions;
    const int dimensions = int(problem.dimensions);
    auto load = [&](int first) { return load_quad(from, first, dimensions); };
    group.each_loaded_quad<2>(dimensions, load, [&](int first, Quad<T> values) {
      store_quad(to, first, dimensions, make_quad([&](int k) { return values[k] * share; }));
    });
  }
};

}  // namespace

template <class T>
void ClassMeans<T>::forward(const Means& problem, T* shares, double* scratch, Index copies, Stream stream) {
  if (!scratch) return launch(MeansByScan<T>{problem, shares}, stream);
  const ClassSums sums{scratch, copies, problem.episodes, problem.classes, problem.dimensions};
  launch(elementwise(sums.size(), SetToZero{scratch}), stream);
  launch(AddRows<T>{problem, sums}, stream);
  launch(elementwise(problem.episodes * problem.classes * problem.dimensions, DivideSums<T>{problem, sums, shares}), stream);
}

template <class T>
void ClassMeans<T>::backward(const Means& problem, const T* shares, Stream stream) {
  launch(SpreadGradient<T>{problem, shares}, stream);
}

template struct ClassMeans<float>;
template struct ClassMeans<double>;

}  // namespace lowshot::cuda
