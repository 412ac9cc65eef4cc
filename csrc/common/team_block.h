// The block policy for a team of threads that share memory: a CUDA block, or its simulation.
//
// Algorithms are written once against these members. Every thread calls them in the same order, and
// each ends with a barrier unless it says otherwise. `Threads` supplies rank(), size(), sync(),
// kWarp, warp_combine(value, combine) and scratch(), which has a double per warp.
#pragma once

#include "common/base.h"

namespace lowshot {

template <class Threads>
class TeamBlock {
 public:
  // Independent recurrences per thread in the tridiagonal solver.
  static constexpr int kSturmLanes = 1, kSolveLanes = 1;

  LOWSHOT_KERNEL explicit TeamBlock(Threads team) : threads(team) {}

  LOWSHOT_KERNEL int size() const { return threads.size(); }

  // Symmetric matrices are stored whole, so that neighbouring threads read neighbouring entries.
  LOWSHOT_KERNEL static int first_stored_column(int) { return 0; }

  LOWSHOT_KERNEL void sync() { threads.sync(); }

  // Returns a value that every thread has just read, once it is safe to overwrite its source.
  template <class T>
  LOWSHOT_KERNEL T share(T value) {
    sync();
    return value;
  }

  template <class Body>
  LOWSHOT_KERNEL void once(Body body) {
    if (threads.rank() == 0) body();
    sync();
  }

  // No barrier. Loops with the same `begin` give an index to the same thread.
  template <class Body>
  LOWSHOT_KERNEL void each_unsynced(int begin, int end, Body body) {
    LOWSHOT_ROLLED
    for (int i = begin + threads.rank(); i < end; i += size()) body(i);
  }

  template <class Body>
  LOWSHOT_KERNEL void each(int begin, int end, Body body) {
    each_unsynced(begin, end, body);
    sync();
  }

  // Like `each`, for bodies with loops of their own.
  template <class Body>
  LOWSHOT_KERNEL void tasks(int count, Body body) {
    each(0, count, body);
  }

  template <class Body>
  LOWSHOT_KERNEL void each_cell(int rows, int columns, Body body) {
    for (int i = warp(); i < rows; i += warps()) {
      LOWSHOT_ROLLED
      for (int j = lane(); j < columns; j += kWarp) body(i, j);
    }
    sync();
  }

  template <class Term>
  LOWSHOT_KERNEL double sum(int begin, int end, Term term) {
    double total = 0;
    each_unsynced(begin, end, [&](int i) { total += term(i); });
    return reduce(total, Add{});
  }

  // At least 0, and NaN terms are ignored.
  template <class Term>
  LOWSHOT_KERNEL double largest(int begin, int end, Term term) {
    double most = 0;
    each_unsynced(begin, end, [&](int i) { most = greater(most, double(term(i))); });
    return reduce(most, Larger{});
  }

  // The same two reductions over the stored cells of a symmetric matrix.
  template <class Term>
  LOWSHOT_KERNEL double sum_stored(int side, Term term) {
    double total = 0;
    each_cell(side, side, [&](int i, int j) { total += term(i, j); });
    return reduce(total, Add{});
  }

  template <class Term>
  LOWSHOT_KERNEL double largest_stored(int side, Term term) {
    double most = 0;
    each_cell(side, side, [&](int i, int j) { most = greater(most, double(term(i, j))); });
    return reduce(most, Larger{});
  }

  // out = a [rows x depth] times b [depth x columns].
  template <class T>
  LOWSHOT_KERNEL void multiply(int rows, int columns, int depth, View<T> a, View<T> b, Output<T> out) {
    if (b.column_stride != 1 && a.column_stride == 1 && depth >= 4 * kWarp)
      multiply_along_rows(rows, columns, depth, a, b, out);
    else if (Index(rows) * columns >= 8 * size())
      multiply_in_tiles<4>(rows, columns, depth, a, b, out);
    else
      multiply_in_tiles<1>(rows, columns, depth, a, b, out);
    sync();
  }

  // to = (from + its transpose) / 2.
  template <class T>
  LOWSHOT_KERNEL void load_symmetric(int side, const T* from, double* to, int stride) {
    each_cell(side, side,
              [&](Index i, Index j) { to[i * stride + j] = 0.5 * from[i * side + j] + 0.5 * from[j * side + i]; });
  }

  // row -= (row . direction) direction, over whole tiles [begin, end) of each row.
  LOWSHOT_KERNEL void subtract_projections(double* rows, int count, int stride, const double* direction, int begin,
                                           int end) {
    for (int r = warp(); r < count; r += warps()) {
      double* row = rows + Index(r) * stride;
      double dot = 0;
      LOWSHOT_ROLLED
      for (int j = begin + lane(); j < end; j += kWarp) dot += row[j] * direction[j];
      dot = threads.warp_combine(dot, Add{});
      LOWSHOT_ROLLED
      for (int j = begin + lane(); j < end; j += kWarp) row[j] -= dot * direction[j];
    }
    sync();
  }

  // On rows and columns [begin, end) of symmetric a: a -= v w' + w v', then y = a x.
  // v, w and x are zero from the start of the tile up to `begin`.
  LOWSHOT_KERNEL void update_and_multiply(double* a, int stride, int begin, int end, const double* v, const double* w,
                                          const double* x, double* y) {
    // Large matrices are in global memory, so a whole row's loads go out before its first store.
    if (end - begin > 4 * kWarp)
      update_rows<16>(a, stride, begin, end, v, w, x, y);
    else
      update_rows<4>(a, stride, begin, end, v, w, x, y);
    sync();
  }

 private:
  template <int Batch>
  LOWSHOT_KERNEL void update_rows(double* a, int stride, int begin, int end, const double* v, const double* w,
                                  const double* x, double* y) {
    LOWSHOT_ROLLED
    for (int i = begin + warp(); i < end; i += warps()) {
      double* row = a + Index(i) * stride;
      const double v_i = v[i], w_i = w[i];
      double dot = 0;
      for (int first = begin + lane(); first < end; first += Batch * kWarp) {
        double entries[Batch];
        for (int b = 0; b < Batch; ++b) entries[b] = first + b * kWarp < end ? row[first + b * kWarp] : 0;
        for (int b = 0; b < Batch; ++b) {
          const int j = first + b * kWarp;
          if (j >= end) continue;
          const double entry = entries[b] - (v_i * w[j] + w_i * v[j]);
          dot += entry * x[j];
          row[j] = entry;
        }
      }
      dot = threads.warp_combine(dot, Add{});
      if (lane() == 0) y[i] = dot;
    }
  }

  static constexpr int kWarp = Threads::kWarp;
  struct Add {
    LOWSHOT_KERNEL double operator()(double a, double b) const { return a + b; }
  };
  struct Larger {
    LOWSHOT_KERNEL double operator()(double a, double b) const { return greater(a, b); }
  };

  LOWSHOT_KERNEL int lane() const { return threads.rank() % kWarp; }
  LOWSHOT_KERNEL int warp() const { return threads.rank() / kWarp; }
  LOWSHOT_KERNEL int warps() const { return size() / kWarp; }

  // Every thread combines the warps' results in the same order, so all get the same bits.
  template <class Combine>
  LOWSHOT_KERNEL double reduce(double value, Combine combine) {
    value = threads.warp_combine(value, combine);
    if (lane() == 0) threads.scratch()[warp()] = value;
    sync();
    value = threads.scratch()[0];
    for (int w = 1; w < warps(); ++w) value = combine(value, threads.scratch()[w]);
    return share(value);
  }

  template <class T>
  LOWSHOT_KERNEL static void write(const Output<T>& out, int i, int j, T product) {
    T& to = out.data[i * out.stride + j];
    to = out.scale * product + (out.accumulate ? to : T(0));
  }

  // sums += the outer product of column k of a and row k of b, at Side spaced positions of each.
  template <int Side, class T>
  LOWSHOT_KERNEL static void add_outer(T (&sums)[Side][Side], View<T> a, View<T> b, int k, int i, int rows, int j,
                                       int column_step, int columns) {
    T from_b[Side];
    for (int c = 0; c < Side; ++c) from_b[c] = b(k, lesser(j + c * column_step, columns - 1));
    for (int r = 0; r < Side; ++r) {
      const T from_a = a(lesser(i + r, rows - 1), k);
      for (int c = 0; c < Side; ++c) sums[r][c] += from_a * from_b[c];
    }
  }

  // A thread per tile. Its columns are spread out, so that a warp reads b's rows contiguously.
  template <int Side, class T>
  LOWSHOT_KERNEL void multiply_in_tiles(int rows, int columns, int depth, View<T> a, View<T> b, Output<T> out) {
    const int across = ceil_div(columns, Side);
    each_unsynced(0, ceil_div(rows, Side) * across, [&](int tile) {
      const int i = tile / across * Side, j = tile % across;
      T sums[Side][Side] = {};
      LOWSHOT_ROLLED
      for (int k = 0; k < depth; ++k) add_outer(sums, a, b, k, i, rows, j, across, columns);
      for (int r = 0; r < Side; ++r)
        for (int c = 0; c < Side; ++c)
          if (i + r < rows && j + c * across < columns) write(out, i + r, j + c * across, sums[r][c]);
    });
  }

  // A warp per tile, its lanes along the depth: both operands are contiguous that way.
  template <class T>
  LOWSHOT_KERNEL void multiply_along_rows(int rows, int columns, int depth, View<T> a, View<T> b, Output<T> out) {
    constexpr int kSide = 4;
    const int across = ceil_div(columns, kSide);
    for (int tile = warp(); tile < ceil_div(rows, kSide) * across; tile += warps()) {
      const int i = tile / across * kSide, j = tile % across * kSide;
      if (out.symmetric && j < i) continue;
      T sums[kSide][kSide] = {};
      LOWSHOT_ROLLED
      for (int k = lane(); k < depth; k += kWarp) add_outer(sums, a, b, k, i, rows, j, 1, columns);
      // Each lane keeps one sum of a run of cells, and then they write side by side.
      T mine = 0;
      for (int cell = 0; cell < kSide * kSide; ++cell) {
        const T product = T(threads.warp_combine(sums[cell / kSide][cell % kSide], Add{}));
        if (cell % kWarp == lane()) mine = product;
        if (cell % kWarp != kWarp - 1 && cell != kSide * kSide - 1) continue;
        const int own = cell - cell % kWarp + lane(), r = i + own / kSide, c = j + own % kSide;
        if (own > cell || r >= rows || c >= columns) continue;
        write(out, r, c, mine);
        if (out.symmetric && j > i) write(out, c, r, mine);
      }
    }
  }

  Threads threads;
};

}  // namespace lowshot
