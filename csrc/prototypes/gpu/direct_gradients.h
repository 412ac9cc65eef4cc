// The gradients of squared distances by plain differences. Nothing is atomic, so bits repeat.
#pragma once

#include "prototypes/gpu/totals.h"

namespace lowshot::cuda {

// out[i] = sum_j weight[i, j] (own[i] - other[j]), where the own rows are the queries or the prototypes.
//
// A task is a tile of own rows and dimensions. With many others, a block's warps share them out. With
// very many, several blocks do, and each writes a part that `AddParts` then sums.
template <class T>
struct DirectGradient {
  static constexpr int kRows = 8, kColumns = 2;  // in each thread
  static constexpr Index kSharedBytes = kBlockThreads * kRows * kColumns * sizeof(T);
  static constexpr Index kBusyBlocks = 512;
  static constexpr Index kMostUnshared = 48;    // others for a warp that works alone
  static constexpr Index kMostInOnePart = 2048;  // Up to here a further launch would cost more than it saves.
  static constexpr Index kLongestPart = 16384;   // Longer float32 sums would lose digits.

  Index episodes, owns, others, dimensions;
  Index own_stride, other_stride;  // in the weights
  int lanes = lanes_for(ceil_div(dimensions, kColumns));  // along the dimensions; the warp's other lanes take other rows
  int warps = others * lanes > kMostUnshared * kWarp ? kBlockWarps : 1;  // for one task
  Index row_tiles = ceil_div(owns, kRows), column_tiles = ceil_div(dimensions, lanes * kColumns);
  Index parts = part_count();

  const T *own = nullptr, *other = nullptr, *weights = nullptr;
  const double* denominator = nullptr;
  T* out = nullptr;  // [parts, episodes, owns, D]
  bool accumulate = false;

  LOWSHOT_ANYWHERE Index tiles() const { return episodes * row_tiles * column_tiles; }
  Index size() const { return episodes * owns * dimensions; }
  Index blocks() const { return ceil_div(parts * tiles() * warps, kBlockWarps); }

  Index part_count() const {
    if (others <= kMostInOnePart) return 1;
    const Index to_fill_the_card = lesser(ceil_div(others, kMostInOnePart / 4), ceil_div(kBusyBlocks, tiles()));
    return greater(to_fill_the_card, ceil_div(others, kLongestPart));
  }

  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index task = warps == 1 ? block * kBlockWarps + warp_rank() : block;
    if (task >= parts * tiles()) return;
    const Index tile = task / column_tiles, episode = tile / row_tiles % episodes, part = tile / row_tiles / episodes;
    const Index first_own = tile % row_tiles * kRows;
    const int rows = int(lesser<Index>(kRows, owns - first_own));
    const int first_column = int(task % column_tiles) * lanes * kColumns + lane_rank() % lanes;

    T sums[kRows][kColumns] = {};
    add_others(sums, episode, part, first_own, rows, first_column);
    for (int distance = lanes; distance < kWarp; distance *= 2)
      each_cell([&](int i, int k) { sums[i][k] += shuffle_xor(sums[i][k], distance); });
    if (warps > 1 && !gather_in_first_warp(sums)) return;

    const T share = share_of<T>(denominator);
    T* corner = out + ((part * episodes + episode) * owns + first_own) * dimensions + first_column;
    each_cell([&](int i, int k) {
      if (i >= rows || lane_rank() >= lanes || first_column + k * lanes >= dimensions) return;
      T& to = corner[i * dimensions + k * lanes];
      to = share * sums[i][k] + (accumulate ? to : 0);
    });
  }

  template <class Body>
  LOWSHOT_KERNEL static void each_cell(Body body) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      for (int k = 0; k < kColumns; ++k) body(i, k);
  }

  // Rows and columns past the edge repeat the last one.
  LOWSHOT_KERNEL void add_others(T (&sums)[kRows][kColumns], Index episode, Index part, Index first_own, int rows, int first_column) const {
    int columns[kColumns], weight_offsets[kRows];
    for (int k = 0; k < kColumns; ++k) columns[k] = lesser(first_column + k * lanes, int(dimensions) - 1);
    for (int i = 0; i < kRows; ++i) weight_offsets[i] = lesser(i, rows - 1) * int(own_stride);
    T mine[kRows][kColumns];
    each_cell([&](int i, int k) { mine[i][k] = read_only(own + (episode * owns + first_own + lesser(i, rows - 1)) * dimensions + columns[k]); });

    const int step = warps * kWarp / lanes;
    const Index first = others * part / parts + (warps == 1 ? lane_rank() : thread_rank()) / lanes;
    const T* their_row = other + (episode * others + first) * dimensions;
    const T* their_weights = weights + episode * owns * others + first_own * own_stride + first * other_stride;
#pragma unroll 2
    for (int left = int(others * (part + 1) / parts - first); left > 0; left -= step) {
      T theirs[kColumns], weight[kRows];
      for (int k = 0; k < kColumns; ++k) theirs[k] = read_only(their_row + columns[k]);
      for (int i = 0; i < kRows; ++i) weight[i] = read_only(their_weights + weight_offsets[i]);
      each_cell([&](int i, int k) { sums[i][k] += weight[i] * (mine[i][k] - theirs[k]); });
      their_row += step * dimensions, their_weights += step * other_stride;
    }
  }

  // Returns whether this is the first warp, whose sums become the block's.
  LOWSHOT_KERNEL static bool gather_in_first_warp(T (&sums)[kRows][kColumns]) {
    T* posted = reinterpret_cast<T*>(shared_memory()) + thread_rank();
    each_cell([&](int i, int k) { posted[(i * kColumns + k) * kBlockThreads] = sums[i][k]; });
    sync_block();
    if (warp_rank() > 0) return false;
    LOWSHOT_ROLLED
    for (int warp = 1; warp < kBlockWarps; ++warp)
      each_cell([&](int i, int k) { sums[i][k] += posted[(i * kColumns + k) * kBlockThreads + warp * kWarp]; });
    return true;
  }
};

template <class T>
struct AddParts {
  const T* from;  // [parts, size]
  Index parts, size;
  T* to;
  bool accumulate;
  Group group{parts >= 32 ? 8 : 1};

  Index blocks() const { return parts > 1 ? ceil_div(size, group.per_block()) : 0; }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index i = group.number(block);
    double sum = 0;
    group.each(i < size ? parts : 0, [&](Index part) { sum += read_only(from + part * size + i); });
    sum = group.sum(sum);
    if (i < size && group.rank() == 0) to[i] = T(sum + (accumulate ? to[i] : 0));
  }
};

// Top-k's backward. A warp takes a query, and adds to its neighbours' sums atomically.
template <class T>
struct NeighbourGradients {
  Problem<T> problem;
  double* class_sums;
  Group group{lanes_for(problem.shape.dimensions)};

  Index blocks() const { return ceil_div(problem.shape.rows(), group.per_block()); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index row = group.number(block), dimensions = problem.shape.dimensions;
    if (row >= problem.shape.rows()) return;
    const Index first_class = row / problem.shape.queries * problem.shape.classes;
    for (Index k = group.rank(); k < dimensions; k += group.lanes) {
      const T query = problem.queries[row * dimensions + k];
      T sum = 0;
      for (Index at = row * problem.k; at < (row + 1) * problem.k; ++at) {
        const Index cell = (first_class + read_only(problem.nearest + at)) * dimensions + k;
        const T pull = 2 * read_only(problem.upstream + at) * (query - read_only(problem.prototypes + cell));
        sum += pull;
        atomic_add(class_sums + cell, -double(pull));
      }
      problem.query_gradient[row * dimensions + k] = sum;
    }
  }
};

template <class T>
struct RoundSums {
  const double* sums;
  T* out;
  LOWSHOT_KERNEL void operator()(Index i) const { out[i] = T(sums[i]); }
};

// Multiplies an array in place. A loss's upstream gradient is usually 1, and then nothing is touched.
template <class T>
struct Rescale {
  static constexpr Index kMostBlocks = 2048;
  const T* factor;
  T* values;
  Index size;
  Index block_count = lesser(kMostBlocks, ceil_div(size, 4 * kBlockThreads));

  Index blocks() const { return block_count; }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const T by = *factor;
    if (by == 1) return;
    for (Index first = block * 4 * kBlockThreads + thread_rank(); first < size; first += block_count * 4 * kBlockThreads) {
      T loaded[4];
      for (int i = 0; i < 4; ++i) loaded[i] = first + i * kBlockThreads < size ? values[first + i * kBlockThreads] : 0;
      for (int i = 0; i < 4; ++i)
        if (first + i * kBlockThreads < size) values[first + i * kBlockThreads] = loaded[i] * by;
    }
  }
};

}  // namespace lowshot::cuda
