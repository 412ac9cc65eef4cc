// Prepares rows for matrix products on tensor cores, at float32's accuracy.
//
// A row is centred, scaled by a power of two into float16's range, and split as high + low. With one
// operand stored as (low, high, high) and the other as (high, low, high), one product of three times
// the depth gives all but the low x low term. Tensor cores truncate their sums, so the small terms
// come first. Float64 has one plane, and is neither scaled nor split.
//
// With E episodes and Q queries in the chunk, padded sizes D', C' and Q' = pieces * piece_rows:
//
//   products    [E, Q, C']  = queries [E, Q, planes * D'] x prototypes [E, C', planes * D'], transposed
//   query_pulls [E, Q', D'] = weights [E, Q', planes * C'] x stacked_prototypes [E, planes * C', D']
//   class_pulls [E * pieces, C', width] = weights, transposed, x weighted_queries [E, Q' * planes, width]
#pragma once

#include <type_traits>

#include "prototypes/gpu/totals.h"

namespace lowshot::cuda {

enum LowPlane { kLowFirst = 0, kLowSecond = 1 };

template <class T>
struct Split {
  static constexpr bool kHalves = std::is_same_v<T, float>;
  static constexpr int kPlanes = kHalves ? 3 : 1;
  // The largest value goes just below 2^15, which leaves the low halves as many digits as can be.
  static constexpr int kTopExponent = kHalves ? 14 : 0;
  static constexpr int kMinExponent = -110;  // Below this, a scale would overflow float32.
  using Stored = std::conditional_t<kHalves, Half, T>;

  // Values up to `largest` are stored in units of 2 to this power.
  LOWSHOT_KERNEL static int unit_exponent(T largest) {
    if (!kHalves || !(largest < INFINITY)) return 0;
    return greater(ilogb(greater(largest, T(1e-37))), +kMinExponent) - kTopExponent;
  }

  LOWSHOT_KERNEL static void store(Stored* to, Index plane_stride, LowPlane low_plane, Quad<T> values) {
    if constexpr (kHalves) {
      const Quad<Half> high = make_quad([&](int i) { return to_half(values[i]); });
      const Quad<Half> low = make_quad([&](int i) { return to_half(values[i] - to_float(high[i])); });
      quad_at(to + low_plane * plane_stride) = low;
      quad_at(to + (1 - low_plane) * plane_stride) = high;
      quad_at(to + 2 * plane_stride) = high;
    } else {
      quad_at(to) = values;
    }
  }
};

// What is known of each centred row.
template <class T>
struct RowScales {
  T* norms;  // its squared length
  T* units;  // the power of two that its stored values must be multiplied by

  RowScales(Arena& arena, Index rows) : norms(arena.take<T>(rows)), units(arena.take<T>(rows)) {}
};

// The coordinate-wise median of three medians of three prototypes: a few outliers cannot move it.
template <class T>
struct FindCentre {
  const T* prototypes;
  Index classes, dimensions;
  T* centres;  // [episodes, D]

  LOWSHOT_KERNEL static T median(T a, T b, T c) { return greater(lesser(a, b), lesser(greater(a, b), c)); }
  LOWSHOT_KERNEL void operator()(Index cell) const {
    const T* column = prototypes + cell / dimensions * classes * dimensions + cell % dimensions;
    auto sample = [&](Index i) { return read_only(column + (2 * i + 1) * classes / 18 * dimensions); };
    auto of_three = [&](Index i) { return median(sample(i), sample(i + 3), sample(i + 6)); };
    const T middle = median(of_three(0), of_three(1), of_three(2));
    centres[cell] = middle - middle == 0 ? middle : 0;
  }
};

// Exponents of units, the largest in an episode.
struct Peaks {
  static constexpr int kNone = -1000;
  int prototype;
  int weight, weighted_query;  // These two are for one chunk, and set the scale of the prototypes' gradient.
};

// A peak as it stands, while others may be raising it. Looking first spares nearly every row its atomic.
LOWSHOT_KERNEL int peek(const int& peak) { return *static_cast<const volatile int*>(&peak); }

struct ResetPeaks {
  Peaks* peaks;
  bool starts_episode;

  LOWSHOT_KERNEL void operator()(Index episode) const {
    peaks[episode] = {starts_episode ? Peaks::kNone : peaks[episode].prototype, Peaks::kNone, Peaks::kNone};
  }
};

// The queries or the prototypes, read about their episode's centre by a warp for each row.
template <class T>
struct CentredRows {
  const T *rows, *centres;
  Index episodes, count, dimensions;

  // Calls body(first, values) for this lane's quads of [0, width). Values past the row's end are zero.
  template <class Body>
  LOWSHOT_KERNEL void each_quad(Index episode, Index i, int width, Body body) const {
    const T *row = rows + (episode * count + i) * dimensions, *centre = centres + episode * dimensions;
    const int filled = i < count ? int(dimensions) : 0;
    auto load = [&](int first) { return load_quad(row, first, filled); };
    Group{kWarp}.each_loaded_quad<4>(width, load, [&](int first, Quad<T> values) {
      const Quad<T> middle = load_quad(centre, first, filled);
      body(first, make_quad([&](int k) { return values[k] - middle[k]; }));
    });
  }

  // The row's squared length, and the exponent of its own unit.
  LOWSHOT_KERNEL void measure(Index episode, Index i, T& norm, int& exponent) const {
    T squares = 0, largest = 0;
    each_quad(episode, i, int(dimensions), [&](int, Quad<T> values) {
      for (int k = 0; k < kQuad; ++k) squares += values[k] * values[k], largest = fmax(largest, fabs(values[k]));
    });
    norm = Group{kWarp}.sum(squares);
    exponent = Split<T>::unit_exponent(Group{kWarp}.maximum(largest));
  }
};

template <class T>
struct FindPrototypePeak {
  CentredRows<T> prototypes;
  Peaks* peaks;

  Index blocks() const { return ceil_div(prototypes.episodes * prototypes.count, kBlockWarps); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index row = Group{kWarp}.number(block), episode = row / prototypes.count;
    if (episode >= prototypes.episodes) return;
    T norm;
    int exponent;
    prototypes.measure(episode, row % prototypes.count, norm, exponent);
    if (lane_rank() == 0 && exponent > peek(peaks[episode].prototype)) atomic_max(&peaks[episode].prototype, exponent);
  }
};

// A warp centres and splits a row. Rows and columns past the edges become zeros.
template <class T>
struct SplitRows {
  using Stored = typename Split<T>::Stored;
  // A prototype's unit goes into its weights, which must still fit float16 beside the other prototypes'.
  static constexpr int kMaxBelowPeak = 14;
  CentredRows<T> rows;
  Index padded_count, padded_dimensions;
  LowPlane low_plane;
  const Peaks* peaks;   // for prototypes; null for queries
  RowScales<T> scales;  // [episodes, padded_count]
  Stored* by_row;       // [episodes, padded_count, planes, padded_dimensions], or null
  Stored* by_plane;     // [episodes, planes, padded_count, padded_dimensions], or null

  Index blocks() const { return ceil_div(rows.episodes * padded_count, kBlockWarps); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Index padded_row = Group{kWarp}.number(block), episode = padded_row / padded_count,
                i = padded_row % padded_count;
    if (episode >= rows.episodes) return;
    T norm;
    int exponent;
    rows.measure(episode, i, norm, exponent);
    if (peaks) exponent = greater(exponent, peaks[episode].prototype - kMaxBelowPeak);
    if (lane_rank() == 0) scales.norms[padded_row] = norm, scales.units[padded_row] = ldexp(T(1), exponent);

    const T factor = ldexp(T(1), -exponent);
    auto write = [&](Stored* to, Index plane_stride) {
      rows.each_quad(episode, i, int(padded_dimensions), [&](int first, Quad<T> values) {
        Split<T>::store(to + first, plane_stride, low_plane, make_quad([&](int k) { return values[k] * factor; }));
      });
    };
    constexpr int kPlanes = Split<T>::kPlanes;
    if (by_row) write(by_row + padded_row * kPlanes * padded_dimensions, padded_dimensions);
    if (by_plane)
      write(by_plane + (episode * kPlanes * padded_count + i) * padded_dimensions, padded_count * padded_dimensions);
  }
};

// What the head leaves for the gradient kernels about a query's stored weights.
template <class T>
struct RowWeights {
  T mass;  // their sum
  int exponent;
  bool has_close_pairs;  // whose terms are already in the query's gradient
};

// The small arrays that pass between the steps. Those that serve all chunks of an episode come first.
template <class T>
struct SplitWorkspace {
  Totals<T> totals;
  T* centres;
  RowScales<T> prototype_scales;
  double* class_sums;  // the prototypes' gradient so far
  Peaks* peaks;
  RowScales<T> query_scales;
  RowWeights<T>* row_weights;

  SplitWorkspace(Arena& arena, const prototypes::Shape& shape, Chunk chunk, bool gradients)
      : totals(arena, shape),
        centres(arena.take<T>(chunk.episodes * shape.dimensions)),
        prototype_scales(arena, chunk.episodes * round_up(shape.classes, kSplitAlignment)),
        class_sums(arena.take<double>(gradients ? chunk.episodes * shape.classes * shape.dimensions : 0)),
        peaks(arena.take<Peaks>(chunk.episodes)),
        query_scales(arena, chunk.episodes * chunk.queries),
        row_weights(arena.take<RowWeights<T>>(chunk.episodes * chunk.queries)) {}
};

}  // namespace lowshot::cuda
