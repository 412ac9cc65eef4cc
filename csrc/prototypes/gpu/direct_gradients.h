// The gradients of squared distances by plain differences. Nothing is atomic, so bits repeat.
#pragma once

#include <type_traits>

#include "prototypes/gpu/totals.h"

namespace lowshot::cuda {

// out[i] = sum_j weight[i, j] (own[i] - other[j]), where the own rows are the queries or the prototypes.
//
// A task is a tile of own rows and dimensions. With many others, a block's warps share them out. With
// very many, several blocks do, and each writes a part that `AddParts` then sums.
template <class T>
struct DirectGradient {
  static constexpr int kRows = 32 / sizeof(T);  // Each thread has a quad of dimensions in this many own rows.
  static constexpr Index kSharedBytes = kBlockThreads * kRows * sizeof(Quad<T>);
  static constexpr Index kBusyBlocks = 256;
  static constexpr Index kShortSum = 16;        // So few others for each lane are never worth sharing out.
  static constexpr Index kMaxInOnePart = 2048;  // Up to here a further launch would cost more than it saves.
  static constexpr Index kLongestSum = 2048;    // A longer float32 sum in one lane would lose digits.

  Index episodes, owns, others, dimensions;
  Index own_stride, other_stride;  // in the weights
  int lanes = greater(
      +kRows, lanes_for(ceil_div(dimensions, kQuad)));  // along the dimensions; the warp's other lanes take other rows
  Index row_tiles = ceil_div(owns, kRows), column_tiles = ceil_div(dimensions, (lanes * kQuad));
  Index tiles = episodes * row_tiles * column_tiles;
  int warps = warp_count();  // for one task
  Index parts = part_count();

  const T *own = nullptr, *other = nullptr, *weights = nullptr;
  const double* denominator = nullptr;
  T* out = nullptr;  // [parts, episodes, owns, D]
  bool accumulate = false;

  Index size() const { return episodes * owns * dimensions; }
  Index blocks() const { return ceil_div(parts * tiles * warps, kBlockWarps); }

  int warp_count() const {
    const Index length = others * lanes / kWarp;
    // The more tasks there are to keep the GPU busy, the longer a sum one warp may take alone.
    return length <= lesser(greater(kShortSum, tiles / kBlockWarps), kLongestSum / 4) ? 1 : kBlockWarps;
  }

  Index part_count() const {
    if (others <= kMaxInOnePart || warps == 1) return 1;
    const Index to_fill_the_gpu = lesser(ceil_div(others, kMaxInOnePart / 4), ceil_div(2 * kBusyBlocks, tiles));
    return greater(to_fill_the_gpu, ceil_div(others, kLongestSum * kBlockWarps));
  }

  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index task = warps == 1 ? block * kBlockWarps + warp_rank() : block;
    if (task >= parts * tiles) return;
    const Index tile = task / column_tiles, matrix = tile / row_tiles;
    const Index part = parts == 1 ? 0 : matrix / episodes, episode = matrix - part * episodes;
    const Index first_own = (tile - matrix * row_tiles) * kRows;
    const int rows = int(lesser<Index>(kRows, owns - first_own)), width = int(dimensions);
    const int column = (int(task - tile * column_tiles) * lanes + Group{lanes}.rank()) * kQuad;
    const T share = share_of<T>(denominator);

    Quad<T> sums[kRows] = {};
    add_others(sums, episode, part, first_own, rows, column);
    LOWSHOT_ROLLED
    for (int distance = lanes; distance < kWarp; distance *= 2)
      each_cell([&](int i, int k) { sums[i][k] += shuffle_xor(sums[i][k], distance); });

    auto write = [&](int i, Quad<T> sum) {
      if (i >= rows || lane_rank() >= lanes) return;
      T* row = out + (matrix * owns + first_own + i) * dimensions;
      const Quad<T> before = accumulate ? load_quad(row, column, width) : Quad<T>{};
      store_quad(row, column, width, make_quad([&](int k) { return share * sum[k] + before[k]; }));
    };
    if (warps == 1) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) write(i, sums[i]);
    } else {
      const Quad<T> total = total_of_own_row(sums);
      write(warp_rank(), total);
    }
  }

  template <class Body>
  LOWSHOT_KERNEL static void each_cell(Body body) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      for (int k = 0; k < kQuad; ++k) body(i, k);
  }

  // Own rows past the edge repeat the last one.
  LOWSHOT_KERNEL void add_others(Quad<T> (&sums)[kRows], Index episode, Index part, Index first_own, int rows,
                                 int column) const {
    const int width = int(dimensions), step = warps * kWarp >> lowest_bit(lanes);
    Quad<T> mine[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      mine[i] = load_quad(own + (episode * owns + first_own + lesser(i, rows - 1)) * dimensions, column, width);

    const Index begin = parts == 1 ? 0 : others * part / parts, end = parts == 1 ? others : others * (part + 1) / parts;
    const int own_turn = lane_rank() >> lowest_bit(lanes);
    const Index first = begin + (Group{lanes}.place_in_block() & (step - 1)) - own_turn;  // the warp's first other
    const T* their_row = other + (episode * others + first) * dimensions;
    const T* their_weights = weights + episode * owns * others +
                             (first_own + lesser(lane_rank() % kRows, rows - 1)) * own_stride + first * other_stride;

    // Several others are loaded at once. A lane loads the weights of one own row, and shuffles hand them round.
    // Where the whole warp has the same others, one load fetches all their weights.
    auto add_all = [&](auto width_tag) {
      constexpr bool is_wide = decltype(width_tag)::value;
      constexpr int kAtOnce = sizeof(T) == 8 ? 1 : kTightOnRegisters || !is_wide ? 2 : 4;
      LOWSHOT_ROLLED
      for (int left = int(end - first); left > 0; left -= kAtOnce * step) {
        auto load_weight = [&](int turn) { return turn < left ? read_only(their_weights + turn * other_stride) : 0; };
        T loaded[kAtOnce];
        Quad<T> positions[kAtOnce];
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          const int turn = n * step + (is_wide ? 0 : own_turn);
          if (!is_wide || n == 0) loaded[n] = load_weight(is_wide ? lane_rank() / kRows % kAtOnce * step : turn);
          positions[n] = load_quad(their_row + (turn < left ? turn : 0) * dimensions, column, width);
        }
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          if (n * step >= left) continue;
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
            const T weight =
                is_wide ? shuffle(loaded[0], n * kRows + i) : shuffle(loaded[n], (lane_rank() & -kRows) + i);
            for (int k = 0; k < kQuad; ++k) sums[i][k] += weight * (mine[i][k] - positions[n][k]);
          }
        }
        their_row += kAtOnce * step * dimensions, their_weights += kAtOnce * step * other_stride;
      }
    };
    if (lanes == kWarp)
      add_all(std::true_type{});
    else
      add_all(std::false_type{});
  }

  // Warp i gets the block's total of own row i.
  LOWSHOT_KERNEL static Quad<T> total_of_own_row(Quad<T> (&sums)[kRows]) {
    Quad<T>* posted = reinterpret_cast<Quad<T>*>(shared_memory());
#pragma unroll
    for (int i = 0; i < kRows; ++i) posted[i * kBlockThreads + thread_rank()] = sums[i];
    sync_block();
    Quad<T> total{};
    for (int warp = 0; warp < kBlockWarps && warp_rank() < kRows; ++warp) {
      const Quad<T> theirs = posted[warp_rank() * kBlockThreads + warp * kWarp + lane_rank()];
      for (int k = 0; k < kQuad; ++k) total[k] += theirs[k];
    }
    return total;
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
  static constexpr Index kMaxBlocks = 2048;
  const T* factor;
  T* values;
  Index size;
  Index block_count = lesser(kMaxBlocks, ceil_div(size, 4 * kBlockThreads));

  Index blocks() const { return block_count; }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const T by = *factor;
    if (by == 1) return;
    for (Index first = block * 4 * kBlockThreads + thread_rank(); first < size;
         first += block_count * 4 * kBlockThreads) {
      T loaded[4];
      for (int i = 0; i < 4; ++i) loaded[i] = first + i * kBlockThreads < size ? values[first + i * kBlockThreads] : 0;
      for (int i = 0; i < 4; ++i)
        if (first + i * kBlockThreads < size) values[first + i * kBlockThreads] = loaded[i] * by;
    }
  }
};

}  // namespace lowshot::cuda
