// Single-threaded matrix products for the cache-sized tiles inside fused kernels.
#pragma once

#include "common/simd.h"

namespace lowshot::LOWSHOT_ISA {

// Columns of the right operand that one register tile covers.
template <class T>
constexpr int kPanel = kWidth<T> * (kRegisters == 32 ? 4 : 2);

// Two arrays that the next product will read. Fetched a little before each register tile, they
// arrive from another core's cache while this one computes.
struct Upcoming {
  const char* arrays[2] = {};
  Index bytes[2] = {}, done = 0;

  void fetch(Index lines) {
    for (const Index end = done + 64 * lines; done < end; done += 64)
      for (int which = 0; which < 2; ++which)
        if (done < bytes[which]) take(arrays[which] + done);
  }

  // For writing, since this thread will overwrite them.
  static void take(const char* line) {
#ifdef __x86_64__
    asm("prefetchw %0" : : "m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
};

// out = a [rows x depth] times b [depth x columns].
template <class T>
void gemm(Index rows, Index columns, Index depth, View<T> a, View<T> b, Output<T> out, Upcoming* upcoming = nullptr);

// to [columns x rows] = the transpose of from [rows x columns].
template <class T>
void transpose(Index rows, Index columns, const T* from, Index from_stride, T* to, Index to_stride);

}  // namespace lowshot::LOWSHOT_ISA
