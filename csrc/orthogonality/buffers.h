// How the product method stores its matrices, and how it cuts them into tasks.
#pragma once

#include "common/parallel.h"
#include "orthogonality/transform.h"

namespace lowshot::LOWSHOT_ISA {

using orthogonality::Layer;
using orthogonality::volume;

// A matrix for each point, stored as strips of columns, which products read without packing.
template <class T>
struct Strips {
  Index width, strip_stride, point_stride;
  T* data;

  // A strip ends with room to read its last row as whole vectors.
  Strips(Arena& arena, Index points, Index strips, Index rows, Index strip_width)
      : width(strip_width),
        strip_stride(padded_stride<T>(rows * width + kWidth<T>)),
        point_stride(padded_stride<T>(strips * strip_stride)),
        data(arena.take<T>(points * point_stride)) {}

  T* at(Index point, Index strip, Index row) const {
    return data + point * point_stride + strip * strip_stride + row * width;
  }
  Cells<T> cells(Index strip, Index row) const { return {at(0, strip, row), point_stride}; }
  Span<T> span(Index point, Index strip, Range rows) const {
    return {at(point, strip, rows.first), rows.size() * width};
  }
};

template <class T>
class ProductBuffers {
 public:
  // What each thread keeps to itself.
  struct Scratch {
    Strips<T> tile;
    T *batch, *slab;
  };

  const Index points, side, depth, width, strips, batch_rows, slab_stride;
  const Runs blocks;          // of strips: two blocks make a tile of the products
  const Runs slabs;           // of the values' rows: one task of the backward products
  const Strips<T> values;     // [depth, side]
  const Strips<T> residuals;  // [side, side]: half the derivative by each product
  double* const square_totals;
  std::vector<Scratch> scratch;

  ProductBuffers(Arena& arena, const Layer& layer, int threads)
      : points(volume(points_for(layer.taps()))),
        side(layer.side()),
        depth(layer.depth()),
        width(strip_width()),
        strips(ceil_div(side, width)),
        batch_rows(points > 1 ? kBatchEntries / width : kPlainRows),
        slab_stride(padded_stride<T>(strips * width)),
        blocks(strips, block_count(threads)),
        slabs(depth, slab_count(threads)),
        values(arena, points, strips, depth, width),
        residuals(arena, points, strips, side, width),
        square_totals(arena.take<double>(strips * strips)) {
    for (int worker = 0; worker < threads; ++worker)
      scratch.push_back({{arena, points, blocks.length, blocks.length * width, width},
                         arena.take<T>(2 * points * batch_rows * width),
                         arena.take<T>(slabs.length * slab_stride)});
  }

  Index columns_in(Index strip) const { return lesser(width, side - strip * width); }

  // The last strip is padded with zeros, since whole vectors are faster to store.
  int lanes_in(Index strip) const { return int(lesser(width, round_up(columns_in(strip), kWidth<T>))); }

  Batch<T> batch_for(int worker, Index rows) const {
    const Index entries = rows * width;
    const Cells<T> first{scratch[worker].batch, entries}, second{first.at(points), entries};
    return {first, second, first, entries};
  }

 private:
  // Two batches of a 3 x 3 kernel's points fit in L1. With one point, nothing is transformed.
  static constexpr Index kBatchEntries = 16 * kWidth<T>, kPlainRows = 64;
  static constexpr Index kTileSide = 96, kSlabRows = 160, kFewestSlabRows = 24;

  // A whole register tile, unless the matrix would then have too few strips to share out.
  Index strip_width() const {
    constexpr Index kLine = kSymmetricTile<T>;
    Index most = kPanel<T>;
    while (most > kLine && side * kLine < most * most) most /= 2;
    return lesser(most, side);
  }

  // n blocks are as much work as n * n / 2 tiles off the diagonal, which should be many or go round evenly.
  Index block_count(int threads) const {
    Index count = ceil_div(side, kTileSide);
    while (threads > 1 && count * count < 8 * threads && count * count % (2 * threads)) ++count;
    return count;
  }

  // Where slabs stay tall enough, each thread gets its own: the rows that it evaluated.
  Index slab_count(int threads) const {
    const Index count = ceil_div(depth, kSlabRows), shared = round_up(count, threads);
    if (depth >= kFewestSlabRows * shared) return shared;
    return points >= threads ? count : ceil_div(depth, kFewestSlabRows);
  }
};

}  // namespace lowshot::LOWSHOT_ISA
