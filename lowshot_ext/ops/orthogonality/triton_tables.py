"""How the penalty's Triton kernels read their tables, and how they store float32 for tensor cores.

A value is scaled by a power of two into float16's range, and kept as two halves, high and low.
Float64 is stored as it is.
"""

from typing import Any

import triton
import triton.language as tl

from lowshot_ext.ops.orthogonality import triton_plan


def positions(*fields: str, among: Any) -> list[Any]:
    """Where each field is in a row of a table, as constants for a kernel."""
    return [tl.constexpr(among._fields.index(field)) for field in fields]


def _of_layer(*fields: str) -> list[Any]:
    return positions(*fields, among=triton_plan.Layer)


LAYER_FIELDS = tl.constexpr(len(triton_plan.Layer._fields))
PLANES_AT, PLANE_SIZE, PLANE_COUNT = _of_layer("planes_at", "plane_size", "plane_count")
ROWS, SIDE, LENGTH, DEPTH, BY_FILTER = _of_layer("rows", "side", "length", "depth", "by_filter")
TILES_AT, TILE_COUNT, SUMS_AT, SUM_COUNT = _of_layer("tiles_at", "tile_count", "sums_at", "sum_count")
WEIGHT_AT, WEIGHT_SIZE = _of_layer("weight_at", "weight_size")
FILTER_STRIDE, CHANNEL_STRIDE, PHASES, TAPS = _of_layer("filter_stride", "channel_stride", "phases", "taps")
OFFSETS_AT, TRANSFORM_AT = _of_layer("offsets_at", "transform_at")
_ALIGNMENT = tl.constexpr(triton_plan.ALIGNMENT)

# What a call finds out about each layer. The gradient is OUTER * (what the planes give - ALONG * weight).
TO_STORED, STORED_UNIT, OUTER, ALONG = map(tl.constexpr, range(4))
SCALE_FIELDS = tl.constexpr(4)


@triton.jit
def field(row: tl.tensor, POSITION: tl.constexpr) -> tl.tensor:
    return tl.load(row + POSITION).to(tl.int32)


@triton.jit
def plane_layout(layer: tl.tensor) -> Any:
    """Where a layer's planes start, their size, their rows and their depth. The hints allow 16-byte loads."""
    at = tl.multiple_of(tl.load(layer + PLANES_AT), _ALIGNMENT)
    size = tl.multiple_of(tl.load(layer + PLANE_SIZE), _ALIGNMENT)
    depth = tl.multiple_of(tl.load(layer + DEPTH).to(tl.int32), _ALIGNMENT)
    return at, size, field(layer, ROWS), depth


@triton.jit
def stored_block(array: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Where a plane or tile starts. Each one's low halves follow its high ones."""
    if array.dtype.element_ty == tl.float16:
        return array + 2 * at
    else:
        return array + at


@triton.jit
def store_split(to: tl.tensor, block_size: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    high = values.to(to.dtype.element_ty)
    tl.store(to, high, inside)
    if high.dtype == tl.float16:
        tl.store(to + block_size, (values - high.to(tl.float32)).to(tl.float16), inside)


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The power of two that brings `largest` to between 2^14 and 2^15, which leaves the low halves most digits."""
    if largest.dtype == tl.float64:
        return tl.full((), 1, tl.float64)
    else:
        biased_exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) & 255, 16)
        return ((127 + 14 + 127 - biased_exponent) << 23).to(tl.float32, bitcast=True)
