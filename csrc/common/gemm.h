// Single-threaded matrix products for the cache-sized tiles inside fused kernels.
#pragma once

#include "common/simd.h"

namespace lowshot::LOWSHOT_ISA {

// Columns of the right operand that one register tile covers.
template <class T>
constexpr int kPanel = kWidth<T> * (kRegisters == 32 ? 4 : 2);
constexpr Index kDepthBlock = 256;  // a packed panel this deep stays close to L1

template <class T>
struct Span {
  const T* data = nullptr;
  Index size = 0;
};

// Arrays that will be needed after a product. Fetched a line at a time between its multiplications,
// they arrive from memory or from another core's cache at no cost.
template <class T>
struct Upcoming {
  Span<T> read, written;
};

// Copies b [depth x columns] to a panel [depth x kPanel], with zeros up to a whole vector.
template <class T>
void pack_panel(Index depth, int columns, View<T> b, T* panel);

// out = a [rows x depth] times b [depth x columns].
template <class T>
void gemm(Index rows, Index columns, Index depth, View<T> a, View<T> b, Output<T> out);

// The same where b is packed as [panel][depth][kPanel].
template <class T>
void gemm_packed(Index rows, Index columns, Index depth, View<T> a, const T* panels, Output<T> out);

// The same for one panel: at most kPanel columns, in rows that can be read
// as whole vectors.
template <class T>
void gemm_panel(Index rows, int columns, Index depth, const View<T>& a, const View<T>& b, const Output<T>& out,
                const Upcoming<T>& upcoming);

}  // namespace lowshot::LOWSHOT_ISA
