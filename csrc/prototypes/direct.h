// Squared distances and their gradients from plain differences, which never cancel.
#pragma once

#include "common/parallel.h"
#include "common/simd.h"

namespace lowshot::LOWSHOT_ISA {

constexpr int kDirectRows = kRegisters == 32 ? 4 : 2;

template <class T, int Rows, int Classes>
void distance_tile(const T* queries, const T* prototypes, Index dimensions, T* out, Index stride) {
  Vec<T> sums[Rows][Classes] = {};
  for_vectors<T>(dimensions, [&](Index j, int count) __attribute__((always_inline)) {
    Vec<T> query[Rows];
    LOWSHOT_UNROLL
    for (int i = 0; i < Rows; ++i) query[i] = load(queries + i * dimensions + j, count);
    LOWSHOT_UNROLL
    for (int c = 0; c < Classes; ++c) {
      const Vec<T> prototype = load(prototypes + c * dimensions + j, count);
      LOWSHOT_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i][c] += (query[i] - prototype) * (query[i] - prototype);
    }
  });
  LOWSHOT_UNROLL
  for (int i = 0; i < Rows; ++i) {
    LOWSHOT_UNROLL
    for (int c = 0; c < Classes; ++c) out[i * stride + c] = lane_sum<T>(sums[i][c]);
  }
}

template <class T>
void direct_distances(const T* queries, Index rows, const T* prototypes, Index classes, Index dimensions, T* out,
                      Index stride) {
  for (Index c = 0; c < classes; c += 5)
    for (Index i = 0; i < rows; i += kDirectRows)
      with_constant<kDirectRows>(int(lesser<Index>(kDirectRows, rows - i)), [&](auto tile_rows) {
        with_constant<5>(int(lesser<Index>(5, classes - c)), [&](auto tile_classes) {
          distance_tile<T, tile_rows, tile_classes>(queries + i * dimensions, prototypes + c * dimensions, dimensions,
                                                    out + i * stride + c, stride);
        });
      });
}

template <class T, int Rows>
void gradient_tile(const T* queries, const T* prototypes, Index classes, Index columns, Index dimensions,
                   const T* weights, Index stride, bool add_to_queries, bool add_to_prototypes, T* query_gradient,
                   T* prototype_gradient) {
  for_vectors<T>(columns, [&](Index j, int count) __attribute__((always_inline)) {
    Vec<T> query[Rows], sums[Rows];
    LOWSHOT_UNROLL
    for (int i = 0; i < Rows; ++i) {
      query[i] = load(queries + i * dimensions + j, count);
      sums[i] = add_to_queries ? load(query_gradient + i * dimensions + j, count) : Vec<T>{};
    }
    for (Index c = 0; c < classes; ++c) {
      const Vec<T> prototype = load(prototypes + c * dimensions + j, count);
      Vec<T> pull = add_to_prototypes ? load(prototype_gradient + c * dimensions + j, count) : Vec<T>{};
      LOWSHOT_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vec<T> term = (query[i] - prototype) * weights[i * stride + c];
        sums[i] += term, pull -= term;
      }
      store(prototype_gradient + c * dimensions + j, pull, count);
    }
    LOWSHOT_UNROLL
    for (int i = 0; i < Rows; ++i) store(query_gradient + i * dimensions + j, sums[i], count);
  });
}

// In the first `columns` dimensions, sets each query's gradient to sum_c weight (q - p). The prototypes'
// gradient gets the negatives of those terms, added to it on request.
template <class T>
void direct_gradients(const T* queries, Index rows, const T* prototypes, Index classes, Index columns, Index dimensions,
                      const T* weights, Index stride, bool accumulate, T* query_gradient, T* prototype_gradient) {
  constexpr Index kClassBlock = 6;  // rows that are streamed at once
  const Runs blocks(classes, ceil_div(classes, kClassBlock));
  for (Index block = 0; block < blocks.count; ++block)
    for (Index i = 0, c = blocks[block].first; i < rows; i += 4)
      with_constant<4>(int(lesser<Index>(4, rows - i)), [&](auto tile_rows) {
        gradient_tile<T, tile_rows>(queries + i * dimensions, prototypes + c * dimensions, blocks[block].size(),
                                    columns, dimensions, weights + i * stride + c, stride, c > 0, accumulate || i > 0,
                                    query_gradient + i * dimensions, prototype_gradient + c * dimensions);
      });
}

template <class T>
void add_pair_gradient(const T* query, const T* prototype, Index dimensions, T weight, T* query_gradient,
                       T* prototype_gradient) {
  gradient_tile<T, 1>(query, prototype, 1, dimensions, dimensions, &weight, 0, true, true, query_gradient,
                      prototype_gradient);
}

}  // namespace lowshot::LOWSHOT_ISA
