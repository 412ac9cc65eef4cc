// Single-threaded matrix products for the cache-sized tiles inside fused kernels.
#pragma once

#include "common/simd.h"

namespace lowshot::LOWSHOT_ISA {

// Columns of the right operand that one register tile covers.
template <class T>
constexpr int kPanel = kWidth<T> * (kRegisters == 32 ? 4 : 2);

// out = a [rows x depth] times b [depth x columns].
template <class T>
void gemm(Index rows, Index columns, Index depth, View<T> a, View<T> b, Output<T> out);

// to [columns x rows] = the transpose of from [rows x columns].
template <class T>
void transpose(Index rows, Index columns, const T* from, Index from_stride, T* to, Index to_stride);

}  // namespace lowshot::LOWSHOT_ISA
