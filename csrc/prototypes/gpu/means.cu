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

// For few rows or few classes. A warp takes some columns of one class. It lists that class's rows among
// a run of labels, and then adds them up. With `sums`, each run has a warp of its own, which adds to those.
template <class T>
struct MeansByScan {
  static constexpr int kLongestRun = 1024, kAtOnce = 4;
  static constexpr Index kSharedBytes = kBlockWarps * kLongestRun * sizeof(short);
  Means<T> problem;
  T* shares;
  ClassSums sums;
  Group columns{lanes_for(ceil_div(problem.dimensions, kQuad))};  // The warp's other lanes take other rows.
  Index tiles = ceil_div(problem.dimensions, (kQuad * columns.lanes));
  Index run = sums.data ? lesser<Index>(kLongestRun, problem.classes * kWarp * kWarp / columns.lanes) : problem.rows;
  Index runs = sums.data ? ceil_div(problem.rows, run) : 1;

  Index blocks() const { return ceil_div(problem.episodes * runs * problem.classes * tiles, kBlockWarps); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index task = block * kBlockWarps + warp_rank(), own_class = task / tiles % problem.classes;
    const Index episode = task / (tiles * problem.classes * runs), own_run = task / (tiles * problem.classes) % runs;
    if (episode >= problem.episodes) return;
    const int width = int(problem.dimensions), column = (int(task % tiles) * columns.lanes + columns.rank()) * kQuad;
    short* members = reinterpret_cast<short*>(shared_memory()) + warp_rank() * kLongestRun;
    Quad<double> total{};
    double count = 0;
    bool saw_stray = false;
    for (Index first = own_run * run, end = lesser(problem.rows, first + run); first < end; first += kLongestRun) {
      const int size = int(lesser<Index>(kLongestRun, end - first));
      const int found = list_members(labels_of(problem, episode) + first, size, own_class, members, saw_stray);
      add_members(problem.in + (episode * problem.rows + first) * width, members, found, column, total);
      count += found;
    }
    for (int distance = columns.lanes; distance < kWarp; distance *= 2)
      for (int k = 0; k < kQuad; ++k) total[k] += shuffle_xor(total[k], distance);
    saw_stray = ballot(saw_stray);
    if (lane_rank() >= columns.lanes) return;

    if (sums.data) {
      double* to = sums.row(own_run % sums.copies, episode, own_class);
      for (int k = 0; k < kQuad; ++k)
        if (column + k < width) atomic_add(to + column + k, total[k]);
      if (column == 0) atomic_add(to + width, count);
      if (column == 0 && saw_stray) atomic_add(sums.row(0, episode, problem.classes) + width, 1.0);
      return;
    }
    const Index mean = episode * problem.classes + own_class;
    const double share = share_for(count, saw_stray);
    if (column == 0) shares[mean] = T(share);
    store_quad(problem.out + mean * width, column, width, make_quad([&](int k) { return T(total[k] * share); }));
  }

  // Returns how many there are.
  LOWSHOT_KERNEL int list_members(const Index* labels, int size, Index own_class, short* members,
                                  bool& saw_stray) const {
    int found = 0;
    sync_warp();
    LOWSHOT_ROLLED
    for (int first = lane_rank(); first - lane_rank() < size; first += kAtOnce * kWarp) {
      Index loaded[kAtOnce];
      for (int n = 0; n < kAtOnce; ++n)
        loaded[n] = first + n * kWarp < size ? read_only(labels + first + n * kWarp) : 0;
      for (int n = 0; n < kAtOnce; ++n) {
        saw_stray |= loaded[n] < 0 || loaded[n] >= problem.classes;
        const bool is_member = loaded[n] == own_class && first + n * kWarp < size;
        const unsigned votes = ballot(is_member);
        if (is_member) members[found + bit_count(votes & ((1u << lane_rank()) - 1))] = short(first + n * kWarp);
        found += bit_count(votes);
      }
    }
    sync_warp();
    return found;
  }

  LOWSHOT_KERNEL void add_members(const T* rows, const short* members, int count, int column,
                                  Quad<double>& total) const {
    const int width = int(problem.dimensions), step = kWarp / columns.lanes;
    LOWSHOT_ROLLED
    for (int first = lane_rank() / columns.lanes; first < count; first += kAtOnce * step) {
      Quad<T> loaded[kAtOnce] = {};
      for (int n = 0; n < kAtOnce; ++n)
        if (first + n * step < count)
          loaded[n] = load_quad(rows + Index(members[first + n * step]) * width, column, width);
      for (int n = 0; n < kAtOnce; ++n)
        for (int k = 0; k < kQuad; ++k) total[k] += loaded[n][k];
    }
  }
};

// For many classes, which would each have to look through all labels.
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
    const double share =
        share_for(sums.total(episode, c, dimensions), sums.total(episode, problem.classes, dimensions) > 0);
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
  constexpr Index kMaxScannedClasses = 64;
  const ClassSums sums{scratch, copies, problem.episodes, problem.classes, problem.dimensions};
  const MeansByScan<T> scan{problem, shares, sums};
  if (!scratch) return launch(scan, stream, scan.kSharedBytes);
  launch(elementwise(sums.size(), SetToZero{scratch}), stream);
  if (problem.classes <= kMaxScannedClasses)
    launch(scan, stream, scan.kSharedBytes);
  else
    launch(AddRows<T>{problem, sums}, stream);
  launch(elementwise(problem.episodes * problem.classes * problem.dimensions, DivideSums<T>{problem, sums, shares}),
         stream);
}

template <class T>
void ClassMeans<T>::backward(const Means& problem, const T* shares, Stream stream) {
  launch(SpreadGradient<T>{problem, shares}, stream);
}

template struct ClassMeans<float>;
template struct ClassMeans<double>;

}  // namespace lowshot::cuda
