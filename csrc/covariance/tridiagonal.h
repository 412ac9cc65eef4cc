// The eigenpairs of largest magnitude of a symmetric tridiagonal matrix whose entries are of order 1:
// multisection on Sturm counts for the values, then inverse iteration for the vectors.
#pragma once

#include "common/base.h"

namespace lowshot::covariance {

struct Tridiagonal {
  const double* diagonal;
  const double* off;  // off[i] couples rows i - 1 and i; off[0] is 0 and off[size] is readable
  int size;
};

// Unit vectors as rows, zero-padded to whole tiles, by falling magnitude of their values.
struct Eigenpairs {
  double* values;
  double* vectors;
  int stride;
};

struct TridiagonalScratch {
  static constexpr int kMaxProbes = 512, kLanePadding = 48;
  double *low, *probes, *counts, *factors;

  LOWSHOT_ANYWHERE TridiagonalScratch(Arena& arena, int size, int wanted, int solve_lanes) {
    const int probe_count = greater(2 * wanted, +kMaxProbes) + kLanePadding;
    low = arena.take<double>(2 * wanted);
    probes = arena.take<double>(probe_count);
    counts = arena.take<double>(probe_count);
    factors = arena.take<double>(Index(6) * size * round_up(wanted, solve_lanes));
  }
};

// counts[l] = eigenvalues below probes[l], with `last_shift` added to the last diagonal entry.
// A zero pivot needs no branch: it makes the next one infinite and the one after that finite again.
template <int Lanes>
LOWSHOT_KERNEL void count_below(Tridiagonal t, const double* probes, double* counts, double last_shift = 0) {
  double pivot[Lanes], signs[Lanes];
  for (int l = 0; l < Lanes; ++l) pivot[l] = 1, signs[l] = 0;
  for (int i = 0; i < t.size; ++i) {
    const double entry = t.diagonal[i] + (i + 1 == t.size ? last_shift : 0), coupling = t.off[i] * t.off[i] + 1e-200;
    LOWSHOT_LANES
    for (int l = 0; l < Lanes; ++l) {
      pivot[l] = (entry - probes[l]) - coupling / pivot[l];
      signs[l] += copysign(0.5, pivot[l]);
    }
  }
  for (int l = 0; l < Lanes; ++l) counts[l] = 0.5 * t.size - signs[l];
}

// Eigenvalues beyond +-bound when the last diagonal entry is pushed outward by `push` on each side.
LOWSHOT_KERNEL int count_beyond(Tridiagonal t, double bound, double push = 0) {
  const double negative = -bound;
  double below_top, below_bottom;
  count_below<1>(t, &bound, &below_top, push);
  count_below<1>(t, &negative, &below_bottom, -push);
  return t.size - int(below_top) + int(below_bottom);
}

// Brackets the `wanted` lowest and highest eigenvalues, then keeps those of largest magnitude.
// Each is left just outside its bracket: a shift that sits inside a cluster amplifies its members unevenly.
template <class Block>
LOWSHOT_KERNEL void find_shifts(Block& block, Tridiagonal t, double bound, int wanted, TridiagonalScratch scratch,
                                double* shifts) {
  constexpr int kLanes = Block::kSturmLanes;
  const int targets = lesser(2 * wanted, t.size);
  const int cuts = greater(1, lesser(block.size() * kLanes, +TridiagonalScratch::kMaxProbes) / targets);
  const int groups = ceil_div(targets * cuts, kLanes);
  double *low = scratch.low, *probes = scratch.probes, *counts = scratch.counts;

  block.each(0, targets, [&](int target) { low[target] = -bound; });
  block.each(0, groups * kLanes, [&](int probe) { probes[probe] = 0; });
  double width = 2 * bound;
  while (width > 2e-13 * bound) {
    width /= cuts + 1;
    block.each_cell(cuts, targets,
                    [&](int cut, int target) { probes[cut * targets + target] = low[target] + (cut + 1) * width; });
    block.tasks(groups, [&](int group) { count_below<kLanes>(t, probes + group * kLanes, counts + group * kLanes); });
    for (int cut = 0; cut < cuts; ++cut) {
      block.each_unsynced(0, targets, [&](int target) {
        const int rank = target < wanted ? target : t.size - targets + target;
        const double probe = probes[cut * targets + target], before = low[target];
        low[target] = counts[cut * targets + target] <= rank ? probe : before;
      });
    }
    block.sync();
  }
  block.once([&] {
    for (int kept = 0, bottom = 0, top = targets - 1; kept < wanted; ++kept) {
      const bool negative = -low[bottom] > low[top] + width;
      shifts[kept] = negative ? low[bottom++] - 1e-14 * bound : low[top--] + width + 1e-14 * bound;
    }
  });
}

// LU factors with row swaps of t - shift, for Lanes shifts side by side. Entry (i, lane) of each
// array is at i * stride + lane.
template <int Lanes>
struct ShiftedSolver {
  double *inverse_pivot, *first_upper, *second_upper, *multiplier, *swapped, *x;
  int size, stride;

  LOWSHOT_KERNEL ShiftedSolver(double* storage, int rows, int lanes_in_all) : size(rows), stride(lanes_in_all) {
    const Index each = Index(size) * stride;
    x = storage, inverse_pivot = x + each, first_upper = x + 2 * each;
    second_upper = x + 3 * each, multiplier = x + 4 * each, swapped = x + 5 * each;
  }

  LOWSHOT_KERNEL void factor(Tridiagonal t, const double* shifts, double tiny) const {
    double pivot[Lanes], beside[Lanes];
    for (int l = 0; l < Lanes; ++l) pivot[l] = t.diagonal[0] - shifts[l], beside[l] = size > 1 ? t.off[1] : 0;
    for (int i = 0, at = 0; i < size; ++i, at += stride) {
      const bool last = i + 1 == size;
      const double below = last ? 0 : t.off[i + 1], next = last ? 0 : t.diagonal[i + 1];
      const double beyond = i + 2 < size ? t.off[i + 2] : 0;
      LOWSHOT_LANES
      for (int l = 0; l < Lanes; ++l) {
        const double mine = pivot[l], right = beside[l], shifted = next - shifts[l];
        const bool swap = fabs(below) > fabs(mine);
        const double lead = swap ? below : mine, first = swap ? shifted : right, second = swap ? beyond : 0;
        const double inverse = 1 / (fabs(lead) < tiny ? tiny : lead), ratio = (swap ? mine : below) * inverse;
        inverse_pivot[at + l] = inverse, first_upper[at + l] = first, second_upper[at + l] = second;
        multiplier[at + l] = ratio, swapped[at + l] = swap ? 1.0 : 0.0;
        pivot[l] = (swap ? right : shifted) - ratio * first;
        beside[l] = (swap ? 0 : beyond) - ratio * second;
      }
    }
  }

  LOWSHOT_KERNEL void solve_in_place() const {
    double carried[Lanes], second[Lanes];
    for (int l = 0; l < Lanes; ++l) carried[l] = x[l];
    int at = 0;
    for (int i = 1; i < size; ++i, at += stride) {
      LOWSHOT_LANES
      for (int l = 0; l < Lanes; ++l) {
        const double mine = carried[l], next = x[at + stride + l];
        const bool swap = swapped[at + l] != 0;
        const double kept = swap ? next : mine;
        x[at + l] = kept;
        carried[l] = (swap ? mine : next) - multiplier[at + l] * kept;
      }
    }
    for (int l = 0; l < Lanes; ++l) x[at + l] = carried[l], carried[l] = second[l] = 0;
    for (; at >= 0; at -= stride) {
      LOWSHOT_LANES
      for (int l = 0; l < Lanes; ++l) {
        const double value =
            (x[at + l] - second_upper[at + l] * second[l] - first_upper[at + l] * carried[l]) * inverse_pivot[at + l];
        second[l] = carried[l], carried[l] = value, x[at + l] = value;
      }
    }
  }
};

// A fixed stand-in for random numbers in [-1, 1], so that results repeat bit for bit.
LOWSHOT_KERNEL double scrambled(std::uint32_t key) {
  key = (key + 1) * 0x9E3779B1u;
  key = (key ^ key >> 15) * 0x85EBCA77u;
  key = (key ^ key >> 13) * 0xC2B2AE3Du;
  return std::int32_t(key) * 0x1p-31;
}

template <class Block>
LOWSHOT_KERNEL void normalise(Block& block, double* vector, int size) {
  const double squares = block.sum(0, size, [&](int i) { return vector[i] * vector[i]; });
  const double scale = squares > 0 ? 1 / sqrt(squares) : 0;
  block.each(0, size, [&](int i) { vector[i] *= scale; });
}

// Needs wanted <= t.size and a matrix that is not zero.
template <class Block>
LOWSHOT_KERNEL void tridiagonal_eigenpairs(Block& block, Tridiagonal t, int wanted, TridiagonalScratch scratch,
                                           Eigenpairs out) {
  constexpr int kLanes = Block::kSolveLanes;
  const int size = t.size, padded = round_up(size, kTile), lanes = round_up(wanted, kLanes);
  const double bound =
      1.001 * block.largest(0, size, [&](int i) { return fabs(t.diagonal[i]) + fabs(t.off[i]) + fabs(t.off[i + 1]); });
  find_shifts(block, t, bound, wanted, scratch, out.values);

  double *shifts = scratch.probes, *x = scratch.factors;
  auto solver = [&](int group) { return ShiftedSolver<kLanes>(x + group * kLanes, size, lanes); };
  block.each(0, lanes, [&](int l) { shifts[l] = out.values[lesser(l, wanted - 1)]; });
  block.tasks(lanes / kLanes, [&](int group) { solver(group).factor(t, shifts + group * kLanes, 2e-16 * bound); });
  block.each(0, size * lanes, [&](int i) { x[i] = scrambled(i); });
  block.each_cell(wanted, padded, [&](int v, int i) { out.vectors[Index(v) * out.stride + i] = 0; });

  for (int pass = 0; pass < 3; ++pass) {
    if (pass > 0)
      block.each_cell(wanted, size, [&](int v, int i) { x[i * lanes + v] = out.vectors[Index(v) * out.stride + i]; });
    block.tasks(lanes / kLanes, [&](int group) { solver(group).solve_in_place(); });
    block.each_cell(wanted, size, [&](int v, int i) { out.vectors[Index(v) * out.stride + i] = x[i * lanes + v]; });
    for (int v = 0; v < wanted; ++v) {
      double* vector = out.vectors + Index(v) * out.stride;
      normalise(block, vector, padded);
      block.subtract_projections(vector + out.stride, wanted - v - 1, out.stride, vector, 0, padded);
    }
  }
  // The Rayleigh quotient has twice the digits of the vector, so the brackets could stay wide.
  for (int v = 0; v < wanted; ++v) {
    const double* vector = out.vectors + Index(v) * out.stride;
    const double value = block.sum(
        1, size, [&](int i) { return vector[i] * (t.diagonal[i] * vector[i] + 2 * t.off[i] * vector[i - 1]); });
    block.once([&] { out.values[v] = value + t.diagonal[0] * vector[0] * vector[0]; });
  }
}

}  // namespace lowshot::covariance
