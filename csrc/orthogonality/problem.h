// What the penalty kernel is given, and the stride-1 autocorrelation that every convolution becomes.
#pragma once

#include <array>
#include <vector>

#include "common/base.h"
#include "common/isa.h"

namespace lowshot::orthogonality {

constexpr int kAxes = 3;
using Sizes = std::array<Index, kAxes>;

inline Index volume(const Sizes& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

// A weight [groups, filters, channels, kernel...]. Tap t of an axis belongs to phase t % phases, and
// each phase acts as a channel of its own with a shorter kernel, zero-padded to `taps`.
struct Layer {
  Index groups, filters, channels;
  Sizes kernel, phases;

  Sizes taps() const {
    return {ceil_div(kernel[0], phases[0]), ceil_div(kernel[1], phases[1]), ceil_div(kernel[2], phases[2])};
  }
  Index columns() const { return channels * volume(phases); }
  Index group_size() const { return filters * channels * volume(kernel); }

  // Rows and columns give the same penalty once the floor is taken off, so use the smaller side.
  bool by_columns() const { return columns() <= filters; }
  Index side() const { return lesser(filters, columns()); }
  Index depth() const { return greater(filters, columns()); }

  struct Place {
    Index phase, tap;
  };
  // Where each entry of one filter channel goes.
  std::vector<Place> places() const {
    std::vector<Place> all(volume(kernel));
    const Sizes short_kernel = taps();
    for (Index entry = 0; entry < volume(kernel); ++entry) {
      const Sizes at{entry / kernel[2] / kernel[1], entry / kernel[2] % kernel[1], entry % kernel[2]};
      for (int axis = 0; axis < kAxes; ++axis) {
        all[entry].phase = all[entry].phase * phases[axis] + at[axis] % phases[axis];
        all[entry].tap = all[entry].tap * short_kernel[axis] + at[axis] / phases[axis];
      }
    }
    return all;
  }
};

}  // namespace lowshot::orthogonality

namespace lowshot {
LOWSHOT_DECLARE_PER_ISA(template <class T> Index penalty_workspace(const orthogonality::Layer& layer, int threads);
                        // Returns the squared penalty. `gradient` may be null.
                        template <class T> double penalty(const orthogonality::Layer& layer, const T* weight,
                                                          T* gradient, char* workspace, int threads))
}  // namespace lowshot
