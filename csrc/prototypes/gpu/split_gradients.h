// From the products of the weights to the gradients. With centred rows,
//
//   a query's gradient     = (its weights' sum) q - sum_c weight p
//   a prototype's gradient = (its weights' sum) p - sum_i weight q
#pragma once

#include "prototypes/gpu/split_operands.h"

namespace lowshot::cuda {

// A warp finishes a query's gradient, and splits the query again for the prototypes' gradient.
// Each query's weights have a scale of their own, so that scale must go into the other operand.
// The column after the last dimension stands for a 1, so that the product also sums each class's weights.
template <class T>
struct QueryGradients {
  using Stored = typename Split<T>::Stored;
  Problem<T> problem;
  SplitArrays arrays;
  SplitWorkspace<T> work;
  const double* denominator;
  Index padded_rows = arrays.pieces * arrays.piece_rows;

  Index blocks() const { return ceil_div(problem.shape.episodes * padded_rows, kBlockWarps); }
  LOWSHOT_KERNEL void operator()(Index block) const {
    const Group warp{kWarp};
    const Index padded_row = warp.number(block), episode = padded_row / padded_rows;
    if (episode >= problem.shape.episodes) return;
    const int dimensions = int(problem.shape.dimensions), width = int(arrays.weighted_width);
    Stored* weighted = static_cast<Stored*>(arrays.weighted_queries) + padded_row * Split<T>::kPlanes * width;
    if (padded_row % padded_rows >= problem.shape.queries)
      return warp.each_quad(width, [&](int first) { Split<T>::store(weighted + first, width, kLowSecond, {}); });

    const Index row = episode * problem.shape.queries + padded_row % padded_rows;
    const RowWeights<T> weights = work.row_weights[row];
    const Peaks peaks = work.peaks[episode];
    const T share = share_of<T>(denominator), unit = ldexp(T(1), weights.exponent);
    const T factor = ldexp(T(1), weights.exponent - peaks.weighted_query);
    const T *query = problem.queries + row * dimensions, *centre = work.centres + episode * dimensions;
    const T* pulls = static_cast<const T*>(arrays.query_pulls) + padded_row * arrays.padded_dimensions;
    T* gradient = problem.query_gradient + row * dimensions;
    const T one = ldexp(T(1), weights.exponent - peaks.weight + Split<T>::kTopExponent);

    struct Loaded {
      Quad<T> position, pull;
    };
    auto load = [&](int first) {
      return Loaded{load_quad(query, first, dimensions), load_quad(pulls, first, dimensions)};
    };
    warp.each_loaded_quad<2>(width, load, [&](int first, Loaded loaded) {
      const Quad<T> middle = load_quad(centre, first, dimensions);
      const Quad<T> centred = make_quad([&](int k) { return loaded.position[k] - middle[k]; });
      const Quad<T> close = load_quad(gradient, first, weights.has_close_pairs ? dimensions : 0);
      store_quad(gradient, first, dimensions, make_quad([&](int k) {
                   return (weights.mass * centred[k] - loaded.pull[k] * unit + close[k]) * share;
                 }));
      Split<T>::store(weighted + first, width, kLowSecond,
                      make_quad([&](int k) { return first + k == dimensions ? one : centred[k] * factor; }));
    });
  }
};

// Adds the chunk's pieces to the prototypes' sums in float64. An episode's last chunk writes the gradient.
template <class T>
struct PrototypeGradients {
  Problem<T> problem;
  SplitArrays arrays;
  SplitWorkspace<T> work;
  const double* denominator;
  bool ends_episode;

  LOWSHOT_KERNEL void operator()(Index cell) const {
    const Index dimensions = problem.shape.dimensions, prototype = cell / dimensions, k = cell % dimensions;
    const Index episode = prototype / problem.shape.classes, c = prototype % problem.shape.classes;
    const Index piece_size = arrays.padded_classes * arrays.weighted_width;
    const T* pulls =
        static_cast<const T*>(arrays.class_pulls) + episode * arrays.pieces * piece_size + c * arrays.weighted_width;
    double pull = 0, mass = 0;
#pragma unroll 8
    for (Index piece = 0; piece < arrays.pieces; ++piece) {
      pull += read_only(pulls + piece * piece_size + k);
      mass += read_only(pulls + piece * piece_size + dimensions);
    }
    const Peaks peaks = work.peaks[episode];
    const int own_exponent = ilogb(work.prototype_scales.units[episode * arrays.padded_classes + c]);
    pull = ldexp(pull, peaks.weighted_query - own_exponent);
    mass = ldexp(mass, peaks.weight - Split<T>::kTopExponent - own_exponent);
    const double centred = double(problem.prototypes[cell]) - work.centres[episode * dimensions + k];
    const double sum = work.class_sums[cell] + (mass * centred - pull);
    if (ends_episode)
      problem.prototype_gradient[cell] = T(sum * share_of<double>(denominator));
    else
      work.class_sums[cell] = sum;
  }
};

}  // namespace lowshot::cuda
