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

  void prepare(const T* prototypes, int threads) const {
    find_centre(prototypes);
    parallel_for(ceil_div(classes, kPanel<T>), threads_for(16.0 * classes * dimensions, threads), [&](Index panel, int) {
      const Index first = panel * kPanel<T>, count = lesser<Index>(kPanel<T>, classes - first);
      T* transposed = by_class_panel + first * dimensions;
      transpose(count, dimensions, prototypes + first * dimensions, dimensions, transposed, kPanel<T>);
      for (Index j = 0; j < dimensions; ++j)
        for_vectors<T>(count, [&](Index c, int lanes) { store(transposed + j * kPanel<T> + c, load(transposed + j * kPanel<T> + c, lanes) - centre[j]); });
      for (Index c = first; c < first + count; ++c) {
        norms[c] = subtract_centre(prototypes + c * dimensions, [&](Index j, Vec<T> moved) {
          if (by_dimension_panel) store(by_dimension_panel + (j / kPanel<T> * classes + c) * kPanel<T> + j % kPanel<T>, moved);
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
