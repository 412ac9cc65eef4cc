"""How the penalty's Triton kernels read their tables, and how they store float32 for tensor cores.

A value is scaled by a power of two into float16's range, and kept as two halves, high and low.
Float64 is stored as it is.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lowshot_ext.ops.orthogonality.triton_backend.task_plan import ALIGNMENT, Layer


def position(table: Any, field: str) -> Any:
    """Where a field is in a row of one of the plan's tables, as a constant for a kernel."""
    return tl.constexpr(table._fields.index(field))


def row_size(table: Any) -> Any:
    return tl.constexpr(len(table._fields))


class Scales(NamedTuple):
    """What a call finds out about each layer. The gradient is outer * (what the planes give - along * weight)."""

    to_stored: float  # takes a weight into float16's range
    stored_unit: float  # what a stored 1 stands for
    outer: float
    along: float


LAYER_FIELDS = row_size(Layer)
PLANES_AT = position(Layer, "planes_at")
PLANE_SIZE = position(Layer, "plane_size")
PLANE_COUNT = position(Layer, "plane_count")
ROWS = position(Layer, "rows")
SIDE = position(Layer, "side")
LENGTH = position(Layer, "length")
DEPTH = position(Layer, "depth")
BY_FILTER = position(Layer, "by_filter")
TILES_AT = position(Layer, "tiles_at")
TILE_COUNT = position(Layer, "tile_count")
SUMS_AT = position(Layer, "sums_at")
SUM_COUNT = position(Layer, "sum_count")
WEIGHT_AT = position(Layer, "weight_at")
WEIGHT_SIZE = position(Layer, "weight_size")
FILTER_STRIDE = position(Layer, "filter_stride")
CHANNEL_STRIDE = position(Layer, "channel_stride")
PHASES = position(Layer, "phases")
TAPS = position(Layer, "taps")
OFFSETS_AT = position(Layer, "offsets_at")
TRANSFORM_AT = position(Layer, "transform_at")

SCALE_FIELDS = row_size(Scales)
TO_STORED = position(Scales, "to_stored")
STORED_UNIT = position(Scales, "stored_unit")
OUTER = position(Scales, "outer")
ALONG = position(Scales, "along")

_ALIGNMENT = tl.constexpr(ALIGNMENT)

# float32's exponent field.
_MANTISSA_BITS = tl.constexpr(23)
_EXPONENT_MASK = tl.constexpr(255)
_EXPONENT_BIAS = tl.constexpr(127)
_MIN_BIASED_EXPONENT = tl.constexpr(16)  # The scale for a smaller value would overflow.
_STORED_EXPONENT = tl.constexpr(14)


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
    """Stores the high halves at `to`, and the low ones a block later."""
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
        exponent_field = (largest.to(tl.int32, bitcast=True) >> _MANTISSA_BITS) & _EXPONENT_MASK
        exponent = tl.maximum(exponent_field, _MIN_BIASED_EXPONENT) - _EXPONENT_BIAS
        scale_exponent = -exponent + _STORED_EXPONENT
        return ((scale_exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).to(tl.float32, bitcast=True)
