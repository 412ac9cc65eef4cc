// Four neighbouring values, which a GPU thread moves in one instruction where their address allows.
#pragma once

#include "common/gpu.h"

namespace lowshot::cuda {

constexpr int kQuad = 4;

template <class T>
struct alignas(lesser<int>(16, kQuad * sizeof(T))) Quad {
  T values[kQuad];

  LOWSHOT_KERNEL T& operator[](int i) { return values[i]; }
  LOWSHOT_KERNEL T operator[](int i) const { return values[i]; }
};

template <class Value>
LOWSHOT_KERNEL auto make_quad(Value value) {
  return Quad<decltype(value(0))>{{value(0), value(1), value(2), value(3)}};
}

// For our own padded buffers, where every quad is whole and aligned.
template <class T>
LOWSHOT_KERNEL Quad<T>& quad_at(T* place) {
  return *reinterpret_cast<Quad<T>*>(place);
}
template <class T>
LOWSHOT_KERNEL Quad<T> quad_at(const T* place) {
  return *reinterpret_cast<const Quad<T>*>(place);
}

template <class T>
LOWSHOT_KERNEL bool is_whole_quad(const T* row, int first, int size) {
  return reinterpret_cast<std::uintptr_t>(row) % alignof(Quad<T>) == 0 && first + kQuad <= size;
}

// For a row of any length and address. `first` is a multiple of four, and values past the end read as zero.
template <class T>
LOWSHOT_KERNEL Quad<T> load_quad(const T* row, int first, int size) {
  if (is_whole_quad(row, first, size)) return quad_at(row + first);
  return make_quad([&](int i) { return first + i < size ? row[first + i] : T(0); });
}

template <class T>
LOWSHOT_KERNEL void store_quad(T* row, int first, int size, Quad<T> quad) {
  if (is_whole_quad(row, first, size)) {
    quad_at(row + first) = quad;
    return;
  }
  for (int i = 0; i < kQuad; ++i)
    if (first + i < size) row[first + i] = quad[i];
}

}  // namespace lowshot::cuda
