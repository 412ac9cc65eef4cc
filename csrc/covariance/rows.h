// A masked set of rows, read centred and in float64.
#pragma once

#include "common/base.h"

namespace lowshot::covariance {

template <class T>
struct RowSet {
  const T* data;
  const bool* mask;
  int rows, dimensions;
  double* mean;
  double scale = 0;  // 1 / sqrt(valid rows), so that the covariance is a plain product

  LOWSHOT_KERNEL bool valid(int row) const { return !mask || mask[row]; }

  template <class Block>
  LOWSHOT_KERNEL void find_mean(Block& block) {
    double* total = mean;
    int count = 0;
    block.each_unsynced(0, dimensions, [&](int j) { total[j] = 0; });
    for (int i = 0; i < rows; ++i) {
      if (!valid(i)) continue;
      const T* row = data + Index(i) * dimensions;
      block.each_unsynced(0, dimensions, [&](int j) { total[j] += row[j]; });
      ++count;
    }
    const double divisor = greater(count, 1);
    block.each(0, dimensions, [&](int j) { total[j] /= divisor; });
    scale = 1 / sqrt(divisor);
  }

  // Masked rows become zero, whatever they hold.
  template <class Block, class Out>
  LOWSHOT_KERNEL void write_centred(Block& block, int first, int count, Out* out, Index stride) const {
    const double *centre = mean, factor = scale;
    for (int i = 0; i < count; ++i, out += stride) {
      const T* row = data + Index(first + i) * dimensions;
      if (valid(first + i))
        block.each_unsynced(0, dimensions, [&](int j) { out[j] = Out((row[j] - centre[j]) * factor); });
      else
        block.each_unsynced(0, dimensions, [&](int j) { out[j] = 0; });
    }
    block.sync();
  }
};

}  // namespace lowshot::covariance
