// Prefetching that is spread over a loop.
#pragma once

#include "common/simd.h"

namespace lowshot::LOWSHOT_ISA {

enum class Purpose { reading, writing };

// Arrays that will be needed soon. A loop fetches a few of their lines between its own steps, so that
// they arrive from memory or from another core's cache at no cost.
class FetchQueue {
 public:
  // A fetch is only a hint, so a full queue drops the array.
  template <class T>
  void push(const T* data, Index size) {
    const char* first = reinterpret_cast<const char*>(data);
    if (count < kCapacity) waiting[count++] = {first, first + size * sizeof(T)};
  }

  // Each turn fetches the next few lines.
  template <Purpose purpose>
  LOWSHOT_INLINE void fetch(int turns) {
    for (int turn = 0; turn < turns; ++turn) {
      if (current.next >= current.end) {
        if (taken == count) return;
        current = waiting[taken++];
      }
      const char* lines = current.next;
      current.next += kLinesPerTurn * kLineBytes;
      LOWSHOT_UNROLL
      for (int line = 0; line < kLinesPerTurn; ++line) {
        if (purpose == Purpose::writing)
          prefetch_for_writing(lines + line * kLineBytes);
        else
          __builtin_prefetch(lines + line * kLineBytes, 0, 2);
      }
    }
  }

 private:
  static constexpr int kCapacity = 48, kLineBytes = 64, kLinesPerTurn = 4;

  struct Bytes {
    const char *next, *end;
  };
  Bytes current{}, waiting[kCapacity];
  int count = 0, taken = 0;
};

}  // namespace lowshot::LOWSHOT_ISA
