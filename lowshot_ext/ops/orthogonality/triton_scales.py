"""The penalty's Triton kernels that work on whole layers: their scales before the products, and their values after."""

import triton.language as tl

from lowshot_ext._triton import entry
from lowshot_ext.ops.orthogonality.triton_tables import (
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


@entry
def measure(weights: tl.tensor, parts: tl.tensor, layers: tl.tensor, part_count: tl.int32, RUN: tl.constexpr) -> None:
    """The largest size and the sum of squares of one of a layer's parts."""
    program = tl.program_id(0)
    layer = layers + program // part_count * LAYER_FIELDS
    weights += tl.load(layer + WEIGHT_AT)
    size = field(layer, WEIGHT_SIZE)
    largest, squares = tl.zeros((RUN,), weights.dtype.element_ty), tl.zeros((RUN,), tl.float64)
    for first in range(program % part_count * RUN, size, part_count * RUN):
        i = first + tl.arange(0, RUN)
        values = tl.load(weights + i, i < size, 0)
        largest = tl.maximum(largest, tl.abs(values))
        squares += values.to(tl.float64) * values.to(tl.float64)
    tl.store(parts + 2 * program, tl.max(largest).to(tl.float64))
    tl.store(parts + 2 * program + 1, tl.sum(squares))


@entry
def choose_scales(
    parts: tl.tensor,
    scales: tl.tensor,
    layers: tl.tensor,
    part_count: tl.int32,
    scale_free: tl.int32,
    MOST: tl.constexpr,
) -> None:
    """The scale-free form is the usual one of the weight times `normaliser`, whose mean squared singular value is 1."""
    number = tl.program_id(0)
    layer, part = layers + number * LAYER_FIELDS, tl.arange(0, MOST)
    own_parts, exists = parts + 2 * (number * part_count + part), part < part_count
    largest, squares = tl.max(tl.load(own_parts, exists, 0)), tl.sum(tl.load(own_parts + 1, exists, 0))
    # No plane's entry can exceed the sum of its taps' sizes.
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
    layer, scales = layers + number * LAYER_FIELDS, scales + number * SCALE_FIELDS
    sums += tl.load(layer + SUMS_AT)
    count, partial = field(layer, SUM_COUNT), tl.zeros((RUN,), tl.float64)
    for first in range(0, count, RUN):
        i = first + tl.arange(0, RUN)
        partial += tl.load(sums + i, i < count, 0)
    total, singular_values = tl.sum(partial), field(layer, ROWS)

    normaliser = tl.load(scales + STORED_UNIT).to(tl.float64) * tl.load(scales + TO_STORED)
    variance = tl.where(normaliser == 0, 0, total / singular_values)
    is_free = scale_free != 0
    tl.store(values + number, tl.where(is_free, variance / (1 + variance), total))
    tl.store(scales + OUTER, tl.where(is_free, normaliser / (singular_values * (1 + variance) * (1 + variance)), 1))
    # Normalising removes the gradient's part along the weight, which is 4 * variance times the normalised weight.
    tl.store(scales + ALONG, tl.where(is_free, 4 * variance * normaliser, 0))
