#include "common/gemm.h"

#include <algorithm>

namespace lowshot::LOWSHOT_ISA {
namespace {

constexpr int kTileRows = 6;
constexpr Index kDepthBlock = 256;  // a packed panel of b stays close to L1
constexpr Index kRowBlock = 384;    // and this much of a in L2

// One register tile. b holds whole vectors; only the last vector of the output may be partial.
template <class T, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(Index depth, const T* a_column, const View<T>& a, const T* b, Index b_stride,
                                             T* corner, const Output<T>& out, int last_count) {
  Vec<T> sums[Rows][Vectors] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, a_column += a.column_stride, b += b_stride) {
    Vec<T> b_row[Vectors];
    LOWSHOT_UNROLL
    for (int v = 0; v < Vectors; ++v) b_row[v] = load(b + v * kWidth<T>);
    LOWSHOT_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> factor = splat(a_column[i * a.row_stride]);
      LOWSHOT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] += factor * b_row[v];
    }
  }
  const Index stride = out.stride;
  const T scale = out.scale;
  const bool accumulate = out.accumulate;
  LOWSHOT_UNROLL
  for (int i = 0; i < Rows; ++i) {
    LOWSHOT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      T* to = corner + i * stride + v * kWidth<T>;
      const int count = v + 1 < Vectors ? kWidth<T> : last_count;
      const Vec<T> value = sums[i][v] * scale;
      store(to, accumulate ? value + load(to, count) : value, count);
    }
  }
}

template <class T>
void pack_panel(Index depth, int columns, View<T> b, T* panel) {
  if (b.column_stride == 1) {
    for (Index k = 0; k < depth; ++k) {
      // The next panel's part of this row. Hardware prefetchers do not follow such long strides.
      __builtin_prefetch(&b(k, 0) + kPanel<T>, 0, 2);
      for_vectors<T>(columns, [&](Index j, int count) { store(panel + k * kPanel<T> + j, load(&b(k, j), count)); });
    }
    return;
  }
  if (columns % kWidth<T>)
    for (Index k = 0; k < depth; ++k) store(panel + k * kPanel<T> + columns / kWidth<T> * kWidth<T>, Vec<T>{});
  transpose(columns, depth, b.data, b.column_stride, panel, kPanel<T>);
}

}  // namespace

template <class T>
void transpose(Index rows, Index columns, const T* from, Index from_stride, T* to, Index to_stride) {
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
      Vec<T> square[kWidth<T>];
      LOWSHOT_UNROLL
      for (int r = 0; r < kWidth<T>; ++r)
        square[r] = r < row_count ? load(from + (i + r) * from_stride + j, column_count) : Vec<T>{};
      transpose_square<T>(square);
      LOWSHOT_UNROLL
      for (int c = 0; c < kWidth<T>; ++c)
        if (c < column_count) store(to + (j + c) * to_stride + i, square[c], row_count);
    });
  });
}

template <class T>
void gemm(Index rows, Index columns, Index depth, View<T> a, View<T> b, Output<T> out, Upcoming* upcoming) {
  if (depth == 0 && !out.accumulate)
    for (Index i = 0; i < rows; ++i) std::fill_n(out.data + i * out.stride, columns, T(0));
  alignas(64) T packed[kDepthBlock * kPanel<T>];
  for (Index k = 0; k < depth; k += kDepthBlock, out.accumulate = true) {
    const Index steps = lesser(kDepthBlock, depth - k);
    for (Index first_row = 0; first_row < rows; first_row += kRowBlock) {
      for (Index j = 0; j < columns; j += kPanel<T>) {
        const int width = int(lesser<Index>(kPanel<T>, columns - j));
        Index end_row = lesser(rows, first_row + kRowBlock);
        if (out.symmetric) end_row = lesser(end_row, round_up(j + width, kSymmetricTile<T>));
        if (end_row <= first_row) continue;

        View<T> panel = b.from(k, j);
        const bool worth_packing = end_row - first_row > 4 * kTileRows && steps > 16 && b.row_stride * sizeof(T) >= 1024;
        if (b.column_stride != 1 || width % kWidth<T> || worth_packing) {
          pack_panel(steps, width, panel, packed);
          panel = {packed, kPanel<T>};
        }
        for (Index i = first_row; i < end_row; i += kTileRows) {
          if (upcoming) upcoming->fetch(1 + steps / 20);
          const int skip = out.symmetric ? int(greater<Index>(0, i - i % kSymmetricTile<T> - j)) : 0;
          with_constant<kTileRows>(int(lesser<Index>(kTileRows, end_row - i)), [&](auto tile_rows) {
            with_constant<kPanel<T> / kWidth<T>>(ceil_div(width - skip, kWidth<T>), [&](auto vectors) {
              multiply_tile<T, tile_rows, vectors>(steps, &a(i, k), a, panel.data + skip, panel.row_stride,
                                                   out.data + i * out.stride + j + skip, out, (width - 1) % kWidth<T> + 1);
            });
          });
        }
      }
    }
  }
}

template void gemm(Index, Index, Index, View<float>, View<float>, Output<float>, Upcoming*);
template void gemm(Index, Index, Index, View<double>, View<double>, Output<double>, Upcoming*);
template void transpose(Index, Index, const float*, Index, float*, Index);
template void transpose(Index, Index, const double*, Index, double*, Index);

}  // namespace lowshot::LOWSHOT_ISA
