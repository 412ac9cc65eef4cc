"""The penalty's Triton kernels that work on whole layers: their scales before the products, and their values after."""

import triton.language as tl

from lowshot_ext._triton import entry
from lowshot_ext.ops.orthogonality.triton_backend.layout import (
    ALONG,
    LAYER_FIELDS,
    OUTER,
    ROWS,
    SCALE_FIELDS,
    STORED_UNIT,
    SUM_COUNT,
    SUMS_AT,
    TAPS,
    TO_STORED,
    WEIGHT_AT,
    WEIGHT_SIZE,
    field,
    scale_for,
)

# A layer is measured in parts, and each part has a row of two numbers.
PART_FIELDS = tl.constexpr(2)
_LARGEST = tl.constexpr(0)
_SQUARES = tl.constexpr(1)


@entry
def measure(weights: tl.tensor, parts: tl.tensor, layers: tl.tensor, part_count: tl.int32, RUN: tl.constexpr) -> None:
    """The largest magnitude and the sum of squares of one of a layer's parts."""
    program = tl.program_id(0)
    layer = layers + program // part_count * LAYER_FIELDS
    weights += tl.load(layer + WEIGHT_AT)
    size = field(layer, WEIGHT_SIZE)
    largest = tl.zeros((RUN,), weights.dtype.element_ty)
    squares = tl.zeros((RUN,), tl.float64)
    for first in range(program % part_count * RUN, size, part_count * RUN):
        i = first + tl.arange(0, RUN)
        values = tl.load(weights + i, i < size, 0)
        largest = tl.maximum(largest, tl.abs(values))
        squares += values.to(tl.float64) * values.to(tl.float64)
    tl.store(parts + PART_FIELDS * program + _LARGEST, tl.max(largest).to(tl.float64))
    tl.store(parts + PART_FIELDS * program + _SQUARES, tl.sum(squares))


@entry
def choose_scales(
    parts: tl.tensor,
    scales: tl.tensor,
    layers: tl.tensor,
    part_count: tl.int32,
    scale_free: tl.int32,
    MAX_PARTS: tl.constexpr,
) -> None:
    """Writes each layer's scales. The scale-free form first brings the mean squared singular value to 1."""
    number = tl.program_id(0)
    layer = layers + number * LAYER_FIELDS
    part = tl.arange(0, MAX_PARTS)
    own_parts = parts + PART_FIELDS * (number * part_count + part)
    exists = part < part_count
    largest = tl.max(tl.load(own_parts + _LARGEST, exists, 0))
    squares = tl.sum(tl.load(own_parts + _SQUARES, exists, 0))
    # No plane's entry can exceed the sum of its taps' magnitudes.
    to_stored = scale_for((largest * field(layer, TAPS)).to(scales.dtype.element_ty))
    normaliser = tl.where(squares == 0, 0, tl.sqrt(field(layer, ROWS) / tl.where(squares == 0, 1, squares)))
    normaliser = tl.where(scale_free != 0, normaliser, 1)
    scales += number * SCALE_FIELDS
    tl.store(scales + TO_STORED, to_stored)
    tl.store(scales + STORED_UNIT, normaliser / to_stored)


@entry
def add_up(
    sums: tl.tensor, values: tl.tensor, scales: tl.tensor, layers: tl.tensor, scale_free: tl.int32, RUN: tl.constexpr
) -> None:
    """A layer's value from its tiles' sums, and the factors of its gradient."""
    number = tl.program_id(0)
    layer = layers + number * LAYER_FIELDS
    scales = scales + number * SCALE_FIELDS
    sums += tl.load(layer + SUMS_AT)
    count = field(layer, SUM_COUNT)
    partial = tl.zeros((RUN,), tl.float64)
    for first in range(0, count, RUN):
        i = first + tl.arange(0, RUN)
        partial += tl.load(sums + i, i < count, 0)
    total = tl.sum(partial)
    singular_values = field(layer, ROWS)

    normaliser = tl.load(scales + STORED_UNIT).to(tl.float64) * tl.load(scales + TO_STORED)
    variance = tl.where(normaliser == 0, 0, total / singular_values)
    is_free = scale_free != 0
    tl.store(values + number, tl.where(is_free, variance / (1 + variance), total))
    tl.store(scales + OUTER, tl.where(is_free, normaliser / (singular_values * (1 + variance) * (1 + variance)), 1))
    # Normalising removes the gradient's part along the weight, which is 4 * variance times the normalised weight.
    tl.store(scales + ALONG, tl.where(is_free, 4 * variance * normaliser, 0))
