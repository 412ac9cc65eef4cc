// Vectors of the widest width that this build's instruction set has.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "common/base.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define LOWSHOT_INLINE inline __attribute__((always_inline))
#define LOWSHOT_UNROLL _Pragma("GCC unroll 32")

namespace lowshot::LOWSHOT_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
  typedef T unaligned __attribute__((vector_size(kVectorBytes), aligned(alignof(T))));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
using IntegerLike = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
constexpr int kWidth = kVectorBytes / sizeof(T);

template <class T>
LOWSHOT_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
LOWSHOT_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

template <class T>
LOWSHOT_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

// Stores to an aligned address without reading its cache line or keeping it, where the build can.
template <class T>
LOWSHOT_INLINE void store_streaming(T* to, Vec<T> value) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(value));
#else
  store(to, value);
#endif
}

// Other threads may read what this one has streamed only after this call.
LOWSHOT_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Asks for a cache line that is about to be written, so that other cores give up their copies.
LOWSHOT_INLINE void prefetch_for_writing(const void* address) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(address));  // the builtin fetches only for reading on Haswell targets
#else
  __builtin_prefetch(address, 1);
#endif
}

// All bits set in the first `count` lanes.
template <class T>
LOWSHOT_INLINE auto first_lanes(int count) {
  Vec<IntegerLike<T>> lane;
  LOWSHOT_UNROLL
  for (int i = 0; i < kWidth<T>; ++i) lane[i] = i;
  return lane < count;
}

// The first `count` values, then zeros. Reads nothing past them.
template <class T>
LOWSHOT_INLINE Vec<T> load(const T* from, int count) {
  if (count >= kWidth<T>) return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  else
    return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskload_ps(from, __m256i(first_lanes<T>(count)));
  else
    return _mm256_maskload_pd(from, __m256i(first_lanes<T>(count)));
#else
  Vec<T> value{};
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
#endif
}

template <class T>
LOWSHOT_INLINE void store(T* to, Vec<T> value, int count) {
  if (count >= kWidth<T>) return store(to, value);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
  else
    _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
  for (int i = 0; i < count; ++i) to[i] = value[i];
#endif
}

// Calls body(offset, count) over [0, size) in vectors. `count` is a constant except in the tail.
template <class T, class Body>
LOWSHOT_INLINE void for_vectors(Index size, Body body) {
  Index at = 0;
  for (; at + kWidth<T> <= size; at += kWidth<T>) body(at, kWidth<T>);
  if (at < size) body(at, int(size - at));
}

// Calls body(std::integral_constant<int, count>), so that loops to `count` unroll.
template <int Most, class Body>
LOWSHOT_INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Each lane of the result is the lane Source::of(lane) of a and b, laid end to end.
template <class T, class Source, int... Lane>
LOWSHOT_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source::of(Lane)...);
#else
  return __builtin_shuffle(a, b, Vec<IntegerLike<T>>{Source::of(Lane)...});
#endif
}

template <class T, class Source>
LOWSHOT_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return shuffle<T, Source>(a, b, std::make_integer_sequence<int, kWidth<T>>{});
}

// Alternating runs of `Run` lanes from a and b: their even-numbered runs, or their odd ones.
template <class T, int Run, bool Odd>
struct Interleaved {
  static constexpr int of(int lane) { return (lane & Run ? kWidth<T> + lane - Run : lane) + Odd * Run; }
};

template <class T, int Run, bool Odd>
LOWSHOT_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b) {
  return shuffle<T, Interleaved<T, Run, Odd>>(a, b);
}

template <class T, int Run = kWidth<T> / 2>
LOWSHOT_INLINE T lane_sum(Vec<T> value) {
  if constexpr (Run == 0)
    return value[0];
  else
    return lane_sum<T, Run / 2>(value + interleave<T, Run, true>(value, value));
}

// The sum over a row of term(offset, count), with lanes past the end left out.
template <class T, class Term>
LOWSHOT_INLINE T row_sum(Index size, Term term) {
  Vec<T> total{};
  for_vectors<T>(size, [&](Index c, int count) __attribute__((always_inline)) {
    const Vec<T> value = term(c, count);
    total += count < kWidth<T> ? (first_lanes<T>(count) ? value : Vec<T>{}) : value;
  });
  return lane_sum<T>(total);
}

// NaN lanes may be ignored.
template <class T, int Run = kWidth<T> / 2>
LOWSHOT_INLINE T lane_max(Vec<T> value) {
  if constexpr (Run == 0) {
    return value[0];
  } else {
    const Vec<T> other = interleave<T, Run, true>(value, value);
    return lane_max<T, Run / 2>(value < other ? other : value);
  }
}

// A bit for each of the first `count` lanes in which a >= b fails, as it does for NaN.
template <class T>
LOWSHOT_INLINE unsigned lanes_not_at_least(Vec<T> a, Vec<T> b, int count) {
  unsigned bits = 0;
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    bits = _mm512_cmp_ps_mask(a, b, _CMP_NGE_UQ);
  else
    bits = _mm512_cmp_pd_mask(a, b, _CMP_NGE_UQ);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    bits = _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NGE_UQ));
  else
    bits = _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_NGE_UQ));
#else
  for (int i = 0; i < kWidth<T>; ++i) bits |= unsigned(!(a[i] >= b[i])) << i;
#endif
  return bits & ((1u << count) - 1);
}

}  // namespace lowshot::LOWSHOT_ISA
