// A fast autocorrelation along one axis, for K taps w[t] that are matrices:
//
//   V[p] = sum_t evaluate[p][t] w[t]
//   sum_t w[t + lag] w[t]' = sum_p interpolate[lag][p] V[p] V[partner[p]]'
//
// Partners' products are transposes of each other, so half of them come free.
#pragma once

#include <array>
#include <vector>

#include "common/base.h"

namespace lowshot::orthogonality {

inline Index point_count(Index taps) { return taps <= 3 ? 2 * taps - 1 : 3 * taps - 2; }

// The schemes for two and three taps are constants, so that code can leave out their zeros and ones.
// Point p's partner is the p-th from the end.
template <int Taps>
struct ToomCook;

// The points 0, 1 and infinity.
template <>
struct ToomCook<2> {
  static constexpr double evaluate[3][2] = {{1, 0}, {1, 1}, {0, 1}};
  static constexpr double interpolate[3][3] = {{1, 0, 0}, {-1, 1, -1}, {0, 0, 1}};
  static constexpr double identity[3] = {0, 1, 0};
};

// The points 0, -1/2, 1, -2 and infinity.
template <>
struct ToomCook<3> {
  static constexpr double evaluate[5][3] = {{1, 0, 0}, {4, -2, 1}, {1, 1, 1}, {1, -2, 4}, {0, 0, 1}};
  static constexpr double interpolate[5][5] = {{1, 0, 0, 0, 0},
                                               {1.5, -1.0 / 9, 2.0 / 9, 1.0 / 18, -1},
                                               {-1.5, 1.0 / 18, 5.0 / 9, 1.0 / 18, -1.5},
                                               {-1, 1.0 / 18, 2.0 / 9, -1.0 / 9, 1.5},
                                               {0, 0, 0, 0, 1}};
  static constexpr double identity[5] = {0, 4, 1, 4, 0};
};

struct Scheme {
  std::vector<double> evaluate;     // [points, K]
  std::vector<double> interpolate;  // [2 K - 1, points]
  std::vector<Index> partner;
  std::vector<double> identity;  // multiples of I at the points that interpolate to I at lag 0
};

// Real Toom-Cook points lose digits past three taps. The DFT does not: it takes one real point, and
// for each frequency the cosine part, the sine part and their sum.
inline Scheme fourier_scheme(Index taps) {
  const Index lags = 2 * taps - 1, points = point_count(taps);
  Scheme scheme{std::vector<double>(points * taps, 1.0), std::vector<double>(lags * points, 1.0 / lags), {0}, {1}};
  for (Index p = 1; p < points; p += 3) {
    const double step = 2 * M_PI * (p / 3 + 1) / lags;
    for (Index t = 0; t < taps; ++t) {
      const double c = std::cos(step * (t - taps / 2)), s = std::sin(step * (t - taps / 2));
      double* column = &scheme.evaluate[p * taps + t];
      column[0] = c, column[taps] = s, column[2 * taps] = c + s;
    }
    for (Index lag = 0; lag < lags; ++lag) {
      const double c = 2 * std::cos(step * (lag - taps + 1)) / lags, s = 2 * std::sin(step * (lag - taps + 1)) / lags;
      double* row = &scheme.interpolate[lag * points + p];
      row[0] = -c - s, row[1] = s - c, row[2] = c;
    }
    scheme.partner.insert(scheme.partner.end(), {p + 1, p, p + 2});
    scheme.identity.insert(scheme.identity.end(), {0, 0, 1});
  }
  return scheme;
}

template <int Taps>
Scheme toom_cook_scheme() {
  using Tables = ToomCook<Taps>;
  Scheme scheme;
  for (Index p = 0; p < 2 * Taps - 1; ++p) {
    scheme.evaluate.insert(scheme.evaluate.end(), std::begin(Tables::evaluate[p]), std::end(Tables::evaluate[p]));
    scheme.interpolate.insert(scheme.interpolate.end(), std::begin(Tables::interpolate[p]),
                              std::end(Tables::interpolate[p]));
    scheme.partner.push_back(2 * Taps - 2 - p);
    scheme.identity.push_back(Tables::identity[p]);
  }
  return scheme;
}

inline Scheme scheme_for(Index taps) {
  return taps == 2 ? toom_cook_scheme<2>() : taps == 3 ? toom_cook_scheme<3>() : fourier_scheme(taps);
}

}  // namespace lowshot::orthogonality
