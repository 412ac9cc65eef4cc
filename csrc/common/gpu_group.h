// Threads of a CUDA block that work on one row together, and small kernels that several ops use.
#pragma once

#include "common/gpu_quad.h"

namespace lowshot::cuda {

constexpr int kBlockWarps = kBlockThreads / kWarp;

LOWSHOT_KERNEL int lane_rank() { return thread_rank() % kWarp; }
LOWSHOT_KERNEL int warp_rank() { return thread_rank() / kWarp; }

// The fewest lanes, as a power of two, that give each of `count` items its own; at most a warp.
inline int lanes_for(Index count) {
  int lanes = 1;
  while (lanes < kWarp && lanes < count) lanes *= 2;
  return lanes;
}

// A power of two of a warp's lanes, or else the whole block. Every thread of the warp or block must
// take part in a reduction. A whole block does so through the start of shared memory.
struct Group {
  static constexpr Index kSharedBytes = kBlockWarps * sizeof(double);
  int lanes;

  int per_block() const { return kBlockThreads / lanes; }
  LOWSHOT_KERNEL int rank() const { return thread_rank() & (lanes - 1); }
  LOWSHOT_KERNEL int place_in_block() const { return thread_rank() >> lowest_bit(lanes); }
  LOWSHOT_KERNEL Index number(Index block) const {
    return block * (kBlockThreads >> lowest_bit(lanes)) + place_in_block();
  }

  // Calls body(i) for this thread's share of [0, count).
  template <class Count, class Body>
  LOWSHOT_KERNEL void each(Count count, Body body) const {
#pragma unroll 4
    for (Count i = rank(); i < count; i += lanes) body(i);
  }

  // Calls body(first) for this thread's share of the quads that start in [0, count).
  template <class Body>
  LOWSHOT_KERNEL void each_quad(int count, Body body) const {
    LOWSHOT_ROLLED
    for (int first = kQuad * rank(); first < count; first += kQuad * lanes) body(first);
  }

  // Likewise body(first, load(first)), with several loads in flight before the first body.
  template <int AtOnce, class Load, class Body>
  LOWSHOT_KERNEL void each_loaded_quad(int count, Load load, Body body) const {
    const int step = kQuad * lanes;
    LOWSHOT_ROLLED
    for (int first = kQuad * rank(); first < count; first += AtOnce * step) {
      decltype(load(0)) loaded[AtOnce];
#pragma unroll
      for (int n = 0; n < AtOnce; ++n) loaded[n] = load(first + n * step < count ? first + n * step : first);
#pragma unroll
      for (int n = 0; n < AtOnce; ++n)
        if (first + n * step < count) body(first + n * step, loaded[n]);
    }
  }

  template <class T, class Combine>
  LOWSHOT_KERNEL T reduce(T value, Combine combine) const {
    if (lanes >= kWarp) {
#pragma unroll
      for (int distance = kWarp / 2; distance > 0; distance /= 2) value = combine(value, shuffle_xor(value, distance));
    } else {
      for (int distance = lanes / 2; distance > 0; distance /= 2) value = combine(value, shuffle_xor(value, distance));
    }
    if (lanes <= kWarp) return value;
    T* by_warp = reinterpret_cast<T*>(shared_memory());
    if (lane_rank() == 0) by_warp[warp_rank()] = value;
    sync_block();
    value = by_warp[0];
    for (int warp = 1; warp < kBlockWarps; ++warp) value = combine(value, by_warp[warp]);
    sync_block();
    return value;
  }

  template <class T>
  LOWSHOT_KERNEL T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }
  template <class T>
  LOWSHOT_KERNEL T minimum(T value) const {
    return reduce(value, [](T a, T b) { return lesser(a, b); });
  }
  template <class T>
  LOWSHOT_KERNEL T maximum(T value) const {
    return reduce(value, [](T a, T b) { return greater(a, b); });
  }
};

// Two independent kernels in one launch.
template <class First, class Second>
struct Beside {
  First first;
  Second second;
  Index first_blocks;

  Beside(const First& a, const Second& b) : first(a), second(b), first_blocks(a.blocks()) {}

  Index blocks() const { return first_blocks + second.blocks(); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    if (block < first_blocks)
      first(block);
    else
      second(block - first_blocks);
  }
};

// A kernel that calls body(i) for each i in [0, count).
template <class Body>
struct Elementwise {
  Index count;
  Body body;

  Index blocks() const { return ceil_div(count, kBlockThreads); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index i = block * kBlockThreads + thread_rank();
    if (i < count) body(i);
  }
};

template <class Body>
Elementwise<Body> elementwise(Index count, Body body) {
  return {count, body};
}

struct SetToZero {
  double* values;
  LOWSHOT_KERNEL void operator()(Index i) const { values[i] = 0; }
};

}  // namespace lowshot::cuda
