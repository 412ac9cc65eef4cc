// Vocabulary shared by host code, the per-instruction-set CPU builds and CUDA.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define LOWSHOT_KERNEL __device__ __forceinline__  // a real call spills registers
#define LOWSHOT_ROLLED _Pragma("unroll 1")
#define LOWSHOT_ANYWHERE __host__ __device__ inline
#define LOWSHOT_LANES
#else
#define LOWSHOT_KERNEL inline
#define LOWSHOT_ROLLED
#define LOWSHOT_ANYWHERE inline
#define LOWSHOT_LANES _Pragma("omp simd")
#endif

namespace lowshot {

using Index = std::int64_t;

template <class T>
LOWSHOT_ANYWHERE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
LOWSHOT_ANYWHERE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, class Step>
LOWSHOT_ANYWHERE constexpr T ceil_div(T value, Step step) {
  return (value + step - 1) / step;
}

template <class T, class Step>
LOWSHOT_ANYWHERE constexpr T round_up(T value, Step step) {
  return ceil_div(value, step) * step;
}

// A row stride that is a whole, odd number of cache lines, so that rows do not evict each other.
template <class T>
LOWSHOT_ANYWHERE constexpr Index padded_stride(Index columns) {
  constexpr Index line = 64 / sizeof(T);
  return (ceil_div(columns, line) | 1) * line;
}

// A read-only strided matrix. One of the two strides is 1.
template <class T>
struct View {
  const T* data;
  Index row_stride;
  Index column_stride = 1;

  LOWSHOT_ANYWHERE const T& operator()(Index row, Index column) const {
    return data[row * row_stride + column * column_stride];
  }
  LOWSHOT_ANYWHERE View transposed() const { return {data, column_stride, row_stride}; }
  LOWSHOT_ANYWHERE View from(Index row, Index column) const {
    return {&(*this)(row, column), row_stride, column_stride};
  }
};

// Symmetric matrices are stored in square tiles one cache line wide.
template <class T>
constexpr int kSymmetricTile = 64 / sizeof(T);
constexpr int kTile = kSymmetricTile<double>;

// Where a matrix product goes: data = scale * product, added to the old values on request.
template <class T>
struct Output {
  T* data;
  Index stride;
  T scale = 1;
  bool accumulate = false;
  bool symmetric = false;  // tiles below the diagonal may be skipped
};

// Hands out cache-line-aligned pieces of a workspace: from `fast` (shared memory on a GPU) while
// they fit, then from `slow`. With null pointers it only measures.
struct Arena {
  char* slow = nullptr;
  char* fast = nullptr;
  Index fast_capacity = 0;
  Index slow_used = 0;
  Index fast_used = 0;

  template <class T>
  LOWSHOT_ANYWHERE T* take(Index count) {
    const Index bytes = round_up(count * Index(sizeof(T)), 64);
    const bool fits = fast_used + bytes <= fast_capacity;
    char* pool = fits ? fast : slow;
    const Index offset = fits ? fast_used : slow_used;
    fast_used += fits ? bytes : 0;
    slow_used += fits ? 0 : bytes;
    return pool ? reinterpret_cast<T*>(pool + offset) : nullptr;
  }
};

}  // namespace lowshot
