// Moves a patch of a weight to a batch with one cell for each tap, and a batch back to the gradient.
#pragma once

#include <algorithm>

#include "common/transpose.h"
#include "orthogonality/transform.h"

namespace lowshot::LOWSHOT_ISA {

using orthogonality::Layer;
using orthogonality::volume;

// Part of the layer's [depth, side] matrix. In a batch its rows lie `width` apart.
struct Patch {
  Index row, rows, column, columns, width;
};

class TapMover {
 public:
  explicit TapMover(const Layer& layer)
      : by_columns(layer.by_columns()),
        kernel(volume(layer.kernel)),
        phases(volume(layer.phases)),
        taps(volume(layer.taps())),
        filter_size(layer.channels * kernel),
        places(layer.places()) {}

  template <class T>
  void gather(const T* weight, const Patch& patch, Cells<T> cells) const {
    if (patch.columns < patch.width || taps * phases > kernel)
      for (Index tap = 0; tap < taps; ++tap) std::fill_n(cells.at(tap), patch.rows * patch.width, T(0));
    for_pieces(
        patch, cells,
        [&](Index at, Index stride, T* cell, Index cell_stride, Index rows, Index columns, bool turned) {
          if (turned)
            transpose(rows, columns, weight + at, stride, cell, cell_stride);
          else
            copy_rows(rows, columns, weight + at, stride, cell, cell_stride);
        },
        [&](Index at, T& entry) { entry = weight[at]; });
  }

  template <class T>
  void scatter(Cells<T> cells, const Patch& patch, T* gradient) const {
    for_pieces(
        patch, cells,
        [&](Index at, Index stride, T* cell, Index cell_stride, Index rows, Index columns, bool turned) {
          if (turned)
            transpose(columns, rows, cell, cell_stride, gradient + at, stride);
          else
            copy_rows(rows, columns, cell, cell_stride, gradient + at, stride);
        },
        [&](Index at, T& entry) { gradient[at] = entry; });
  }

  // Calls body(first, size) for each run of the weight that holds part of the patch.
  template <class Body>
  void for_runs(const Patch& patch, Body body) const {
    const Index filter = by_columns ? patch.row : patch.column, filters = by_columns ? patch.rows : patch.columns;
    const Index input = by_columns ? patch.column : patch.row, inputs = by_columns ? patch.columns : patch.rows;
    const Index first = input / phases * kernel, end = ceil_div(input + inputs, phases) * kernel;
    for (Index f = filter; f < filter + filters; ++f) body(f * filter_size + first, end - first);
  }

 private:
  const bool by_columns;
  const Index kernel, phases, taps, filter_size;
  const std::vector<Layer::Place> places;

  // Pairs the weight with the cells, by rectangles of the weight where it can, and else by entries.
  template <class T, class Rectangle, class Entry>
  void for_pieces(const Patch& patch, Cells<T> cells, Rectangle rectangle, Entry entry) const {
    const Index filter = by_columns ? patch.row : patch.column, filters = by_columns ? patch.rows : patch.columns;
    const Index input = by_columns ? patch.column : patch.row, inputs = by_columns ? patch.columns : patch.rows;
    if (taps == 1)
      return rectangle(filter * filter_size + input, filter_size, cells.data, patch.width, filters, inputs,
                       !by_columns);
    if (phases == 1) {
      const Index row_step = by_columns ? filter_size : kernel, column_step = by_columns ? kernel : filter_size;
      for (Index r = 0; r < patch.rows; ++r)
        rectangle((patch.row + r) * row_step + patch.column * column_step, column_step, cells.data + r * patch.width,
                  cells.stride, patch.columns, kernel, true);
      return;
    }
    const Index filter_step = by_columns ? patch.width : 1, input_step = by_columns ? 1 : patch.width;
    for (Index channel = input / phases; channel * phases < input + inputs; ++channel) {
      for (Index t = 0; t < kernel; ++t) {
        const Index i = channel * phases + places[t].phase - input;
        if (i < 0 || i >= inputs) continue;
        T* cell = cells.at(places[t].tap) + i * input_step;
        for (Index f = 0; f < filters; ++f)
          entry((filter + f) * filter_size + channel * kernel + t, cell[f * filter_step]);
      }
    }
  }
};

}  // namespace lowshot::LOWSHOT_ISA
