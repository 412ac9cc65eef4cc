#include "common/gemm.h"

#include <algorithm>

#include "common/parallel.h"
#include "common/transpose.h"

namespace lowshot::LOWSHOT_ISA {
namespace {

constexpr int kTileRows = 6, kUnrolled = 4;
constexpr Index kRowBlock = 384;  // this much of a stays in L2

// Left to itself, the compiler derives more addresses from these values than it has registers for.
template <class Value>
LOWSHOT_INLINE Value opaque(Value value) {
  asm("" : "+r"(value));
  return value;
}

struct FetchNothing {
  void advance() {}
};

// Walks through the upcoming arrays in a given number of steps.
struct Fetcher {
  const char *read, *written;
  Index read_step, written_step;

  template <class T>
  Fetcher(const Upcoming<T>& upcoming, const T* nearby, Index steps) {
    const float share = float(sizeof(T)) / greater<Index>(steps, 1);
    auto start = [&](Span<T> span) { return reinterpret_cast<const char*>(span.size ? span.data : nearby); };
    read = start(upcoming.read), read_step = lesser<Index>(64, upcoming.read.size * share);
    written = start(upcoming.written), written_step = lesser<Index>(64, upcoming.written.size * share);
  }

  LOWSHOT_INLINE void advance() {
    __builtin_prefetch(read, 0, 2);
    prefetch_for_writing(written);
    read += read_step, written += written_step;
  }
};

// One register tile. b holds whole vectors; only the last vector of the output may be partial.
template <class T, int Rows, int Vectors, class Fetch>
__attribute__((noinline)) void multiply_tile(Index depth, const T* a_column, const View<T>& a, const T* b,
                                             Index b_stride, T* corner, const Output<T>& out, int last_count,
                                             Fetch& fetcher) {
  Vec<T> sums[Rows][Vectors] = {};
  const Index a_step = a.column_stride;
  Index a_rows[Rows] = {};
  for (int i = 1; i < Rows; ++i) a_rows[i] = opaque(i * a.row_stride);
  auto step = [&]() __attribute__((always_inline)) {
    Vec<T> b_row[Vectors];
    LOWSHOT_UNROLL
    for (int v = 0; v < Vectors; ++v) b_row[v] = load(b + v * kWidth<T>);
    LOWSHOT_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> factor = splat(a_column[a_rows[i]]);
      LOWSHOT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] += factor * b_row[v];
    }
    a_column = opaque(a_column + a_step), b = opaque(b + b_stride);
  };
  Fetch fetch = fetcher;
  for (Index k = depth / kUnrolled; k; --k) {
    fetch.advance();
    LOWSHOT_UNROLL
    for (int u = 0; u < kUnrolled; ++u) step();
  }
  fetcher = fetch;
  for (Index k = depth % kUnrolled; k; --k) step();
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

// Rows [first, first + rows) of a panel's product.
template <class T, class Fetch>
LOWSHOT_INLINE void multiply_rows(Index first, int rows, int columns, Index depth, const View<T>& a, const View<T>& b,
                                  const Output<T>& out, Fetch& fetcher) {
  // Old values in rows that lie far apart, which no hardware prefetcher follows.
  for (int i = 0; i < rows && out.accumulate && out.stride > kPanel<T>; ++i) {
    const T* row = out.data + (first + i) * out.stride;
    for (int j = 0; j < columns; j += kSymmetricTile<T>) __builtin_prefetch(row + j);
    __builtin_prefetch(row + columns - 1);
  }
  with_constant<kTileRows>(rows, [&](auto tile_rows) {
    with_constant<kPanel<T> / kWidth<T>>(ceil_div(columns, kWidth<T>), [&](auto vectors) {
      multiply_tile<T, tile_rows, vectors>(depth, &a(first, 0), a, b.data, b.row_stride, out.data + first * out.stride,
                                           out, (columns - 1) % kWidth<T> + 1, fetcher);
    });
  });
}

}  // namespace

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

template <class T>
void gemm(Index rows, Index columns, Index depth, View<T> a, View<T> b, Output<T> out) {
  if (depth == 0 && !out.accumulate)
    for (Index i = 0; i < rows; ++i) std::fill_n(out.data + i * out.stride, columns, T(0));
  FetchNothing nothing;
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
        const bool worth_packing =
            end_row - first_row > 4 * kTileRows && steps > 16 && b.row_stride * sizeof(T) >= 1024;
        if (b.column_stride != 1 || width % kWidth<T> || worth_packing) {
          pack_panel(steps, width, panel, packed);
          panel = {packed, kPanel<T>};
        }
        for (Index i = first_row; i < end_row; i += kTileRows) {
          const int skip = out.symmetric ? int(greater<Index>(0, i - i % kSymmetricTile<T> - j)) : 0;
          multiply_rows(i, int(lesser<Index>(kTileRows, end_row - i)), width - skip, steps, a.from(0, k),
                        panel.from(0, skip), {out.data + j + skip, out.stride, out.scale, out.accumulate}, nothing);
        }
      }
    }
  }
}

template <class T>
void gemm_panel(Index rows, int columns, Index depth, const View<T>& a, const View<T>& b, const Output<T>& out,
                const Upcoming<T>& upcoming) {
  Fetcher fetcher(upcoming, out.data, ceil_div(rows, kTileRows) * (depth / kUnrolled));
  for (Index i = 0, height; i < rows; i += height) {
    // Two middling tiles hide latency better than a full one and a short one.
    const Index left = rows - i;
    height = left <= kTileRows ? left : lesser<Index>(kTileRows, ceil_div(left, 2));
    multiply_rows(i, int(height), columns, depth, a, b, out, fetcher);
  }
}

template <class T>
void gemm_packed(Index rows, Index columns, Index depth, View<T> a, const T* panels, Output<T> out) {
  const Runs steps(depth, ceil_div(depth, kDepthBlock));
  auto piece = [&](Index j, Range k) {
    return Span<T>{panels + j * depth + k.first * kPanel<T>, k.size() * kPanel<T>};
  };
  for (Index step = 0; step < steps.count; ++step, out.accumulate = true) {
    for (Index j = 0; j < columns; j += kPanel<T>) {
      Upcoming<T> ahead;
      if (j + kPanel<T> < columns)
        ahead.read = piece(j + kPanel<T>, steps[step]);
      else if (step + 1 < steps.count)
        ahead.read = piece(0, steps[step + 1]);
      gemm_panel<T>(rows, int(lesser<Index>(kPanel<T>, columns - j)), steps[step].size(), a.from(0, steps[step].first),
                    {piece(j, steps[step]).data, kPanel<T>}, {out.data + j, out.stride, out.scale, out.accumulate},
                    ahead);
    }
  }
}

template void pack_panel(Index, int, View<float>, float*);
template void pack_panel(Index, int, View<double>, double*);
template void gemm_packed(Index, Index, Index, View<float>, const float*, Output<float>);
template void gemm_packed(Index, Index, Index, View<double>, const double*, Output<double>);
template void gemm(Index, Index, Index, View<float>, View<float>, Output<float>);
template void gemm(Index, Index, Index, View<double>, View<double>, Output<double>);
template void gemm_panel(Index, int, Index, const View<float>&, const View<float>&, const Output<float>&,
                         const Upcoming<float>&);
template void gemm_panel(Index, int, Index, const View<double>&, const View<double>&, const Output<double>&,
                         const Upcoming<double>&);

}  // namespace lowshot::LOWSHOT_ISA
