// One episode's prototypes, moved to a robust centre and laid out for matrix products.
#pragma once

#include "common/gemm.h"
#include "common/parallel.h"
#include "common/transpose.h"
#include "prototypes/problem.h"

namespace lowshot::LOWSHOT_ISA {

template <class T>
struct CentredPrototypes {
  Index classes, dimensions;
  T *centre, *norms;
  T* by_class_panel;      // [panel of classes][D][kPanel], for queries x prototypes'
  T* by_dimension_panel;  // [panel of dimensions][classes][kPanel], for weights x prototypes

  CentredPrototypes(Arena& arena, const prototypes::Shape& shape, bool gradients)
      : classes(shape.direct() ? 0 : shape.classes),
        dimensions(shape.direct() ? 0 : shape.dimensions),
        centre(arena.take<T>(dimensions)),
        norms(arena.take<T>(classes)),
        by_class_panel(arena.take<T>(round_up(classes, kPanel<T>) * dimensions)),
        by_dimension_panel(gradients ? arena.take<T>(round_up(dimensions, kPanel<T>) * classes) : nullptr) {}

  // Lays the prototypes out for the products that will be needed.
  void prepare(const T* prototypes, bool for_distances, int threads) const {
    find_centre(prototypes);
    parallel_for(ceil_div(classes, kPanel<T>), threads_for(16.0 * classes * dimensions, threads),
                 [&](Index panel, int) {
                   const Index first = panel * kPanel<T>, end = lesser(classes, first + kPanel<T>);
                   for (Index c = first; c < end && for_distances; c += kWidth<T>)
                     transpose_centred(prototypes + c * dimensions, int(lesser<Index>(kWidth<T>, end - c)),
                                       by_class_panel + first * dimensions + c - first, norms + c);
                   for (Index c = first; c < end && by_dimension_panel; ++c) {
                     norms[c] = subtract_centre(prototypes + c * dimensions, [&](Index j, Vec<T> moved) {
                       store(by_dimension_panel + (j / kPanel<T> * classes + c) * kPanel<T> + j % kPanel<T>, moved);
                     });
                   }
                 });
  }

  // Passes row - centre to keep(offset, vector), zero past the end, and returns its squared length.
  template <class Keep>
  LOWSHOT_INLINE T subtract_centre(const T* row, Keep keep) const {
    Vec<T> squares{};
    const T* from = centre;
    for_vectors<T>(dimensions, [&](Index j, int count) __attribute__((always_inline)) {
      const Vec<T> moved = load(row + j, count) - load(from + j, count);
      keep(j, moved);
      squares += moved * moved;
    });
    return lane_sum<T>(squares);
  }

 private:
  // Makes a vector of each dimension of `count` prototypes, and one of their squared lengths.
  void transpose_centred(const T* rows, int count, T* panel, T* lengths) const {
    const Index stride = dimensions;
    const T* from = centre;
    Vec<T> squares[kWidth<T>] = {};
    for_vectors<T>(stride, [&](Index j, int lanes) __attribute__((always_inline)) {
      Vec<T> square[kWidth<T>];
      const Vec<T> middle = load(from + j, lanes);
      LOWSHOT_UNROLL
      for (int c = 0; c < kWidth<T>; ++c) {
        square[c] = c < count ? load(rows + c * stride + j, lanes) - middle : Vec<T>{};
        squares[c] += square[c] * square[c];
      }
      transpose_square<T>(square);
      LOWSHOT_UNROLL
      for (int d = 0; d < kWidth<T>; ++d)
        if (d < lanes) store(panel + (j + d) * kPanel<T>, square[d]);
    });
    for (int c = 0; c < count; ++c) lengths[c] = lane_sum<T>(squares[c]);
  }

  // The coordinate-wise median of three medians of three prototypes: a few outliers cannot move it.
  void find_centre(const T* prototypes) const {
    auto median = [](Vec<T> a, Vec<T> b, Vec<T> c) {
      const Vec<T> low = a < b ? a : b, high = a < b ? b : a, capped = high < c ? high : c;
      return low < capped ? capped : low;
    };
    for_vectors<T>(dimensions, [&](Index j, int count) {
      auto sample = [&](Index i) { return load(prototypes + (2 * i + 1) * classes / 18 * dimensions + j, count); };
      auto of_three = [&](Index i) { return median(sample(i), sample(i + 3), sample(i + 6)); };
      const Vec<T> middle = median(of_three(0), of_three(1), of_three(2));
      store(centre + j, middle - middle == 0 ? middle : Vec<T>{}, count);
    });
  }
};

}  // namespace lowshot::LOWSHOT_ISA
