// The block policy for one CPU core, where SIMD lanes play the part of a GPU block's threads.
// team_block.h has the same members and says what each one does.
#pragma once

#include "common/gemm.h"
#include "common/transpose.h"

namespace lowshot::LOWSHOT_ISA {

class VectorBlock {
 public:
  // Enough independent recurrences to hide the latency of a division.
  static constexpr int kSturmLanes = 24, kSolveLanes = 16;
  static constexpr int size() { return 1; }
  static constexpr int first_stored_column(int row) { return row / kTile * kTile; }

  void sync() {}

  template <class T>
  T share(T value) {
    return value;
  }

  template <class Body>
  void once(Body body) {
    body();
  }

  template <class Body>
  void tasks(int count, Body body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  LOWSHOT_INLINE void each(int begin, int end, Body body) {
#pragma omp simd
    for (int i = begin; i < end; ++i) body(i);
  }

  template <class Body>
  LOWSHOT_INLINE void each_unsynced(int begin, int end, Body body) {
    each(begin, end, body);
  }

  template <class Body>
  LOWSHOT_INLINE void each_cell(int rows, int columns, Body body) {
    for (int i = 0; i < rows; ++i) each(0, columns, [&](int j) { body(i, j); });
  }

  template <class Term>
  LOWSHOT_INLINE double sum(int begin, int end, Term term) {
    return fold(begin, end, term, [](auto a, auto b) { return a + b; });
  }

  template <class Term>
  LOWSHOT_INLINE double largest(int begin, int end, Term term) {
    return fold(begin, end, term, [](auto a, auto b) { return a < b ? b : a; });
  }

  template <class Term>
  LOWSHOT_INLINE double sum_stored(int size, Term term) {
    double total = 0;
    for (int i = 0; i < size; ++i) total += sum(first_stored_column(i), size, [&](int j) { return term(i, j); });
    return total;
  }

  template <class Term>
  LOWSHOT_INLINE double largest_stored(int size, Term term) {
    double most = 0;
    for (int i = 0; i < size; ++i)
      most = greater(most, largest(first_stored_column(i), size, [&](int j) { return term(i, j); }));
    return most;
  }

  template <class T>
  void multiply(int rows, int columns, int depth, View<T> a, View<T> b, Output<T> out) {
    gemm(rows, columns, depth, a, b, out);
  }

  template <class T>
  void load_symmetric(int size, const T* from, double* to, int stride) {
    constexpr int kSide = 32;
    alignas(64) T mirror[kSide * kSide];
    for (Index i = 0; i < size; i += kSide) {
      for (Index j = i; j < size; j += kSide) {
        const int rows = int(lesser<Index>(kSide, size - i)), columns = int(lesser<Index>(kSide, size - j));
        transpose<T>(columns, rows, from + j * size + i, size, mirror, kSide);
        each_cell(rows, columns, [&](int r, int c) {
          to[(i + r) * stride + j + c] = 0.5 * from[(i + r) * size + j + c] + 0.5 * mirror[r * kSide + c];
        });
      }
    }
  }

  void subtract_projections(double* rows, int count, int stride, const double* direction, int begin, int end) {
    for (int first = 0; first < count; first += 5) {
      with_constant<5>(count - first, [&](auto constant) {
        constexpr int group = constant;
        double* row = rows + Index(first) * stride;
        V dots[group] = {};
        for (int j = begin; j < end; j += kLanes) {
          LOWSHOT_UNROLL
          for (int r = 0; r < group; ++r) dots[r] += load(row + r * stride + j) * load(direction + j);
        }
        LOWSHOT_UNROLL
        for (int r = 0; r < group; ++r) dots[r] = splat(lane_sum<double>(dots[r]));
        for (int j = begin; j < end; j += kLanes) {
          const V along = load(direction + j);
          LOWSHOT_UNROLL
          for (int r = 0; r < group; ++r) store(row + r * stride + j, load(row + r * stride + j) - dots[r] * along);
        }
      });
    }
  }

  // One pass over the upper tiles does the update and both halves of the product.
  void update_and_multiply(double* a, int stride, int begin, int end, const double* v, const double* w, const double* x,
                           double* y) {
    constexpr int kRows = kRegisters == 32 ? 4 : 2;
    each(first_stored_column(begin), end, [&](int j) { y[j] = 0; });
    const int first = begin / kRows, groups = end / kRows - first;
    for (int group = 0; group < groups; ++group) {
      // Alternate directions, so that a pass starts on the rows that are still in cache.
      const int i = (first + (begin & 1 ? group : groups - 1 - group)) * kRows;
      double* row = a + Index(i) * stride;
      V v_i[kRows], w_i[kRows], x_i[kRows], dots[kRows] = {};
      LOWSHOT_UNROLL
      for (int r = 0; r < kRows; ++r) v_i[r] = splat(v[i + r]), w_i[r] = splat(w[i + r]), x_i[r] = splat(x[i + r]);
      auto sweep = [&](int j, bool mirrored) __attribute__((always_inline)) {
        const V v_j = load(v + j), w_j = load(w + j), x_j = load(x + j);
        V y_j = mirrored ? load(y + j) : V{};
        LOWSHOT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const V entry = load(row + r * stride + j) - v_i[r] * w_j - w_i[r] * v_j;
          store(row + r * stride + j, entry);
          dots[r] += entry * x_j;
          y_j += entry * x_i[r];
        }
        if (mirrored) store(y + j, y_j);
      };
      int j = first_stored_column(i);
      for (const int diagonal_end = j + kTile; j < diagonal_end; j += kLanes) sweep(j, false);
      for (; j < end; j += kLanes) sweep(j, true);
      LOWSHOT_UNROLL
      for (int r = 0; r < kRows; ++r) y[i + r] += lane_sum<double>(dots[r]);
    }
  }

 private:
  using V = Vec<double>;
  static constexpr int kLanes = kWidth<double>;

  template <class Term, class Combine>
  LOWSHOT_INLINE double fold(int begin, int end, Term term, Combine combine) {
    alignas(64) double partial[kTile] = {};
    for (; begin + kTile <= end; begin += kTile) {
#pragma omp simd
      for (int lane = 0; lane < kTile; ++lane) partial[lane] = combine(partial[lane], double(term(begin + lane)));
    }
    double total = combine(combine(combine(partial[0], partial[4]), combine(partial[2], partial[6])),
                           combine(combine(partial[1], partial[5]), combine(partial[3], partial[7])));
    for (; begin < end; ++begin) total = combine(total, double(term(begin)));
    return total;
  }
};

}  // namespace lowshot::LOWSHOT_ISA
