// Matrix products on operands that are stored as strips of columns, two vectors wide.
#pragma once

#include "orthogonality/fetch_queue.h"

namespace lowshot::LOWSHOT_ISA {

template <class T>
constexpr Index kStripWidth = 2 * kWidth<T>;

// The left operand is strips side by side, or the transpose of one strip.
enum class LeftOperand { row_of_strips, transposed_strip };

// out [rows x columns] = left [rows x depth] times right [depth x columns], where `right` and `out`
// are one strip each.
template <class T>
struct StripProduct {
  Index rows, columns, depth;
  const T* left;
  Index left_stride;  // between the pieces of `left` that cover kStripWidth of the depth each
  const T* right;
  T* out;
  bool accumulate;
};

// One register tile: `Rows` rows from `row` on.
template <class T, LeftOperand Left, int Rows, int Vectors>
LOWSHOT_INLINE void multiply_strip_rows(const StripProduct<T>& product, Index row, FetchQueue& upcoming) {
  constexpr Index kStrip = kStripWidth<T>;
  constexpr Index kRowStep = Left == LeftOperand::row_of_strips ? kStrip : 1;
  constexpr Index kDepthStep = Left == LeftOperand::row_of_strips ? 1 : kStrip;
  const T* left = product.left + row * kRowStep;
  const T* right = product.right;
  T* out = product.out + row * kStrip;
  LOWSHOT_UNROLL
  for (int i = 0; i < Rows; ++i) prefetch_for_writing(out + i * kStrip);

  Vec<T> sums[Rows][Vectors] = {};
  auto step = [&](Index k) __attribute__((always_inline)) {
    Vec<T> right_row[Vectors];
    LOWSHOT_UNROLL
    for (int v = 0; v < Vectors; ++v) right_row[v] = load(right + k * kStrip + v * kWidth<T>);
    LOWSHOT_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> factor = splat(left[i * kRowStep + k * kDepthStep]);
      LOWSHOT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] += factor * right_row[v];
    }
  };
  for (Index piece = product.depth / kStrip; piece > 0; --piece) {
    upcoming.fetch<Purpose::reading>(1);
    LOWSHOT_UNROLL
    for (Index k = 0; k < kStrip; ++k) step(k);
    left += product.left_stride;
    right += kStrip * kStrip;
  }
#pragma GCC unroll 1
  for (Index k = 0; k < product.depth % kStrip; ++k) step(k);

  const bool accumulate = product.accumulate;
  LOWSHOT_UNROLL
  for (int i = 0; i < Rows; ++i) {
    LOWSHOT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      T* to = out + i * kStrip + v * kWidth<T>;
      store(to, accumulate ? sums[i][v] + load(to) : sums[i][v]);
    }
  }
}

// Writes whole vectors. Unlike gemm_panel, it reads a row of strips where it lies, with no copy.
template <class T, LeftOperand Left>
__attribute__((noinline)) void multiply_strips(const StripProduct<T>& product, FetchQueue& upcoming) {
  constexpr Index kTileRows = 6;
  for (Index row = 0, height; row < product.rows; row += height) {
    // Two middling tiles hide latency better than a full one and a short one.
    const Index remaining = product.rows - row;
    height = remaining <= kTileRows ? remaining : lesser(kTileRows, ceil_div(remaining, 2));
    with_constant<kTileRows>(int(height), [&](auto rows) __attribute__((always_inline)) {
      if (product.columns > kWidth<T>)
        multiply_strip_rows<T, Left, rows, 2>(product, row, upcoming);
      else
        multiply_strip_rows<T, Left, rows, 1>(product, row, upcoming);
    });
  }
}

}  // namespace lowshot::LOWSHOT_ISA
