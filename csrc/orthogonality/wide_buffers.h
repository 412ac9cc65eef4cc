// How a wide 3 x 3 layer's matrices are stored.
#pragma once

#include "common/parallel.h"
#include "orthogonality/problem.h"
#include "orthogonality/strip_product.h"

namespace lowshot::LOWSHOT_ISA {

constexpr int kGridTaps = 3 * 3;
constexpr int kAxisPoints = 5, kGridPoints = kAxisPoints * kAxisPoints, kCentrePoint = kGridPoints / 2;

// Point p's partner is the p-th from the end, so the centre point is its own.
inline Index partner_of(Index point) { return kGridPoints - 1 - point; }

// Each point has a matrix of values [depth, side], cut into slabs of rows and strips of columns, and a
// product [side, side], cut into squares. Square (i, j) is strip i of the point's values, transposed,
// times strip j of its partner's. Only i <= j is stored, as a product is its partner's transpose.
template <class T>
class WideBuffers {
 public:
  static constexpr Index kStrip = kStripWidth<T>, kSquareSize = kStrip * kStrip,
                         kSquareStride = padded_stride<T>(kSquareSize);

  const Index side, strips;
  const Runs slabs;
  const Index strip_stride, point_stride;

  WideBuffers(Arena& arena, const orthogonality::Layer& layer, int threads)
      : side(layer.side()),
        strips(ceil_div(side, kStrip)),
        slabs(layer.depth(), round_up(ceil_div(layer.depth(), kMaxSlabRows), threads)),
        strip_stride(padded_stride<T>(slabs.length * kStrip)),
        point_stride(padded_stride<T>(strips * strip_stride)),
        slab_data(arena.take<T>(slabs.count * kSlots * point_stride)),
        square_data(arena.take<T>(strips * (strips + 1) / 2 * kGridPoints * kSquareStride)) {}

  Index columns_in(Index strip) const { return lesser(kStrip, side - strip * kStrip); }

  // The last strip is padded with zeros up to a whole vector.
  Index lanes_in(Index strip) const { return round_up(columns_in(strip), kWidth<T>); }

  T* values(Index slab, Index point, Index strip) const { return slot(slab, point + 1) + strip * strip_stride; }

  // A point's gradient replaces the previous point's values, which are spent and still in the cache.
  T* gradients(Index slab, Index point, Index strip) const { return slot(slab, point) + strip * strip_stride; }

  // All the points of a square lie together, since they are transformed together.
  T* square(Index point, Index i, Index j) const {
    const Index place_in_triangle = j * (j + 1) / 2 + i;
    return square_data + (place_in_triangle * kGridPoints + point) * kSquareStride;
  }

 private:
  static constexpr Index kMaxSlabRows = 224;  // two strips of a slab fit in L1
  static constexpr Index kSlots = kGridPoints + 1;
  T *const slab_data, *const square_data;

  // A slab is one run of memory. If two threads' rows were interleaved, each core's hardware
  // prefetcher would keep taking lines that the other is writing.
  T* slot(Index slab, Index number) const { return slab_data + (slab * kSlots + number) * point_stride; }
};

}  // namespace lowshot::LOWSHOT_ISA
