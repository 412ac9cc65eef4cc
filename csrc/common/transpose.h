// Copies and transposes cache-sized matrices through vector registers.
#pragma once

#include "common/simd.h"

namespace lowshot::LOWSHOT_ISA {

template <class T>
void copy_rows(Index rows, Index columns, const T* from, Index from_stride, T* to, Index to_stride) {
  for (Index r = 0; r < rows; ++r, from += from_stride, to += to_stride)
    for_vectors<T>(columns, [=](Index j, int count) { store(to + j, load(from + j, count), count); });
}

// Within each four lanes, the first or the last two of a and b in turn: one instruction on every CPU.
template <class T, bool Last>
struct Zipped {
  static constexpr int of(int lane) { return lane / 4 * 4 + Last * 2 + lane % 4 / 2 + lane % 2 * kWidth<T>; }
};

template <class T, int Run = kWidth<T> / 2>
LOWSHOT_INLINE void transpose_square(Vec<T> (&rows)[kWidth<T>]) {
  if constexpr (Run > 0) {
    LOWSHOT_UNROLL
    for (int i = 0; i < kWidth<T>; ++i) {
      if (i & Run) continue;
      const Vec<T> a = rows[i], b = rows[i + Run];
      if constexpr (Run * sizeof(T) < 16 && sizeof(T) == 4) {
        rows[i] = shuffle<T, Zipped<T, false>>(a, b), rows[i + Run] = shuffle<T, Zipped<T, true>>(a, b);
      } else {
        rows[i] = interleave<T, Run, false>(a, b), rows[i + Run] = interleave<T, Run, true>(a, b);
      }
    }
    transpose_square<T, Run / 2>(rows);
  }
}

template <class T>
LOWSHOT_INLINE void transpose_piece(int rows, int columns, const T* from, Index from_stride, T* to, Index to_stride) {
  Vec<T> square[kWidth<T>];
  LOWSHOT_UNROLL
  for (int r = 0; r < kWidth<T>; ++r) square[r] = r < rows ? load(from + r * from_stride, columns) : Vec<T>{};
  transpose_square<T>(square);
  LOWSHOT_UNROLL
  for (int c = 0; c < kWidth<T>; ++c)
    if (c < columns) store(to + c * to_stride, square[c], rows);
}

// to [columns x rows] = the transpose of from [rows x columns].
template <class T>
LOWSHOT_INLINE void transpose_inline(Index rows, Index columns, const T* from, Index from_stride, T* to,
                                     Index to_stride) {
  // One row or column past whole vectors, as for the nine taps of a 3 x 3 kernel, is cheaper to move a value at a time.
  if (rows % kWidth<T> == 1) {
    --rows;
    for (Index j = 0; j < columns; ++j) to[j * to_stride + rows] = from[rows * from_stride + j];
  }
  if (columns % kWidth<T> == 1) {
    --columns;
    for (Index i = 0; i < rows; ++i) to[columns * to_stride + i] = from[i * from_stride + columns];
  }
  for_vectors<T>(rows, [&](Index i, int row_count) __attribute__((always_inline)) {
    for_vectors<T>(columns, [&](Index j, int column_count) __attribute__((always_inline)) {
      transpose_piece(row_count, column_count, from + i * from_stride + j, from_stride, to + j * to_stride + i,
                      to_stride);
    });
  });
}

// Shapes that are known at compile time take half as long: a line's square, and a line of 3 x 3 kernels.
template <class T>
void transpose(Index rows, Index columns, const T* from, Index from_stride, T* to, Index to_stride) {
  constexpr Index kLine = kSymmetricTile<T>;
  if (rows == kLine && columns == kLine)
    transpose_inline(kLine, kLine, from, from_stride, to, to_stride);
  else if (rows == kLine && columns == 9)
    transpose_inline(kLine, 9, from, from_stride, to, to_stride);
  else if (rows == 9 && columns == kLine)
    transpose_inline(9, kLine, from, from_stride, to, to_stride);
  else
    transpose_inline(rows, columns, from, from_stride, to, to_stride);
}

}  // namespace lowshot::LOWSHOT_ISA
