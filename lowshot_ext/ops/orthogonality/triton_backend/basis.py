"""The penalty's Triton kernels that change basis: from weights to planes, and from the planes' gradient back.

They use plain multiply-adds, since tensor cores only slow such short sums down.
"""

from typing import Any

import triton
import triton.language as tl

from lowshot_ext._triton import entry
from lowshot_ext.ops.orthogonality.triton_backend import task_plan
from lowshot_ext.ops.orthogonality.triton_backend.layout import (
    ALONG,
    BY_FILTER,
    CHANNEL_STRIDE,
    FILTER_STRIDE,
    LAYER_FIELDS,
    LENGTH,
    OFFSETS_AT,
    OUTER,
    PHASES,
    PLANE_COUNT,
    SCALE_FIELDS,
    SIDE,
    TAPS,
    TO_STORED,
    TRANSFORM_AT,
    WEIGHT_AT,
    field,
    plane_layout,
    position,
    row_size,
    store_split,
    stored_block,
)

_PATCH_FIELDS = row_size(task_plan.Patch)
_LAYER = position(task_plan.Patch, "layer")
_FIRST_ROW = position(task_plan.Patch, "first_row")
_FIRST_COLUMN = position(task_plan.Patch, "first_column")

_PATCH_ROWS = tl.constexpr(task_plan.PATCH_ROWS)
_PATCH_COLUMNS = tl.constexpr(task_plan.PATCH_COLUMNS)
_CELLS = tl.constexpr(task_plan.PATCH_ROWS * task_plan.PATCH_COLUMNS)
_PLAIN_PATCH = tl.constexpr(task_plan.PLAIN_PATCH)
# Triton can loop over a tuple of tensors only by a literal tuple, so those below spell out this range.
_BUNDLE = tl.constexpr(task_plan.BUNDLE)


@triton.jit
def _patch(patches: tl.tensor) -> Any:
    """This program's layer number, first row and first column."""
    patch = patches + _PATCH_FIELDS * tl.program_id(0)
    first_row = tl.multiple_of(tl.load(patch + _FIRST_ROW), _PATCH_ROWS)
    return tl.load(patch + _LAYER), first_row, tl.multiple_of(tl.load(patch + _FIRST_COLUMN), _PATCH_COLUMNS)


@triton.jit
def _plain_places(layer: tl.tensor, first_row: tl.tensor, first_column: tl.tensor, IS_BY_FILTER: tl.constexpr) -> Any:
    """For a layer of one tap: each cell's place in the plane and in the weight, and whether each place exists."""
    _at, _size, rows, depth = plane_layout(layer)
    i = first_row + tl.arange(0, _PLAIN_PATCH)[:, None]
    k = first_column + tl.arange(0, _PLAIN_PATCH)[None, :]
    side = field(layer, SIDE)
    length = field(layer, LENGTH)
    source = i * length + k if IS_BY_FILTER else i + (i // side * (length - 1) + k) * side
    return i * depth + k, source, (i < rows) & (k < depth), (i < rows) & (k < length)


@triton.jit
def _places(layer: tl.tensor, offsets: tl.tensor, first_row: tl.tensor, first_column: tl.tensor) -> Any:
    """As `_plain_places`, for a layer of several taps. It also gives the row of offsets for each cell's phase."""
    _at, _size, rows, depth = plane_layout(layer)
    cell = tl.arange(0, _CELLS)
    i = first_row + cell // _PATCH_COLUMNS
    k = first_column + cell % _PATCH_COLUMNS
    side = field(layer, SIDE)
    length = field(layer, LENGTH)
    phases = field(layer, PHASES)
    by_filter = field(layer, BY_FILTER) != 0
    filter_number = tl.where(by_filter, i, i // side * length + k)
    column = tl.where(by_filter, k, i % side)
    source = filter_number * field(layer, FILTER_STRIDE) + column // phases * field(layer, CHANNEL_STRIDE)
    offsets += tl.load(layer + OFFSETS_AT) + column % phases * (tl.cdiv(field(layer, TAPS), _BUNDLE) * _BUNDLE)
    return i * depth + k, source, (i < rows) & (k < depth), (i < rows) & (k < length), offsets


@triton.jit
def _load_tap(weights: tl.tensor, offset_at: tl.tensor, in_weight: tl.tensor) -> tl.tensor:
    offset = tl.load(offset_at)
    return tl.load(weights + offset, in_weight & (offset >= 0), 0)


@triton.jit
def _copy_to_plane(weights: tl.tensor, plane: tl.tensor, size: tl.tensor, scale: tl.tensor, places: tl.tuple) -> None:
    place, source, in_plane, in_weight = places
    store_split(plane + place, size, tl.load(weights + source, in_weight, 0) * scale, in_plane)


@entry
def to_planes(
    weights: tl.tensor,
    planes: tl.tensor,
    scales: tl.tensor,
    layers: tl.tensor,
    transforms: tl.tensor,
    offsets: tl.tensor,
    patches: tl.tensor,
) -> None:
    """Writes a patch of all a layer's planes, with zeros in the columns that only align them."""
    number, first_row, first_column = _patch(patches)
    layer = layers + number * LAYER_FIELDS
    scale = tl.load(scales + number * SCALE_FIELDS + TO_STORED)
    at, size, _rows, _depth = plane_layout(layer)
    weights += tl.load(layer + WEIGHT_AT)
    taps = field(layer, TAPS)
    plane_count = field(layer, PLANE_COUNT)
    if taps == 1:
        plain = stored_block(planes, at)
        if field(layer, BY_FILTER) != 0:
            _copy_to_plane(weights, plain, size, scale, _plain_places(layer, first_row, first_column, True))
        else:
            _copy_to_plane(weights, plain, size, scale, _plain_places(layer, first_row, first_column, False))
    else:
        place, source, in_plane, in_weight, own_offsets = _places(layer, offsets, first_row, first_column)
        transform = transforms + tl.load(layer + TRANSFORM_AT)
        stride = tl.cdiv(plane_count, _BUNDLE) * _BUNDLE
        if taps <= _BUNDLE:  # Nearly all weights are in such layers. Each is read once.
            terms = [
                _load_tap(weights + source, own_offsets + t, in_weight) * scale for t in (0, 1, 2, 3, 4, 5, 6, 7, 8)
            ]
            for plane in tl.range(0, plane_count, loop_unroll_factor=5):
                total = tl.zeros((_CELLS,), scale.dtype)
                for t in tl.static_range(_BUNDLE):
                    total += terms[t] * tl.load(transform + t * stride + plane)
                store_split(stored_block(planes, at + plane * size) + place, size, total, in_plane)
        else:
            for first in range(0, plane_count, _BUNDLE):
                sums = [tl.zeros((_CELLS,), scale.dtype) for _ in (0, 1, 2, 3, 4, 5, 6, 7, 8)]
                for tap in tl.range(0, taps, loop_unroll_factor=4):
                    value = _load_tap(weights + source, own_offsets + tap, in_weight)
                    row = transform + tap * stride
                    sums = [sums[p] + value * tl.load(row + first + p) for p in (0, 1, 2, 3, 4, 5, 6, 7, 8)]
                for p in tl.static_range(_BUNDLE):
                    to = stored_block(planes, at + (first + p) * size) + place
                    store_split(to, size, sums[p] * scale, in_plane & (first + p < plane_count))


@triton.jit
def _weight_gradient(weights: tl.tensor, inside: tl.tensor, values: tl.tensor, factors: tl.tuple) -> tl.tensor:
    """The weights' gradient, outer * (values - along * weights), where `values` come from the planes' gradient."""
    outer, along = factors
    # Only the scale-free form needs the weight, so the usual one does not read it.
    return (values - along * tl.load(weights, tl.where(inside, along, 0) != 0, 0)) * outer


@triton.jit
def _copy_from_plane(
    gradient: tl.tensor, weights: tl.tensor, plane: tl.tensor, factors: tl.tuple, places: tl.tuple
) -> None:
    place, source, in_plane, in_weight = places
    values = _weight_gradient(weights + source, in_weight, tl.load(plane + place, in_plane), factors)
    tl.store(gradient + source, values, in_weight)


@entry
def from_planes(
    weights: tl.tensor,
    upstream: tl.tensor,
    upstream_stride: tl.int32,
    plane_gradient: tl.tensor,
    gradient: tl.tensor,
    scales: tl.tensor,
    layers: tl.tensor,
    transforms: tl.tensor,
    offsets: tl.tensor,
    patches: tl.tensor,
) -> None:
    """The transposed map, from a patch of the planes' gradient to the weights', times the layer's upstream gradient."""
    number, first_row, first_column = _patch(patches)
    layer = layers + number * LAYER_FIELDS
    scales = scales + number * SCALE_FIELDS
    factors = (tl.load(scales + OUTER) * tl.load(upstream + number * upstream_stride), tl.load(scales + ALONG))
    at, size, _rows, _depth = plane_layout(layer)
    plane_gradient += at
    weights += tl.load(layer + WEIGHT_AT)
    gradient += tl.load(layer + WEIGHT_AT)
    taps = field(layer, TAPS)
    plane_count = field(layer, PLANE_COUNT)
    if taps == 1:
        if field(layer, BY_FILTER) != 0:
            _copy_from_plane(
                gradient, weights, plane_gradient, factors, _plain_places(layer, first_row, first_column, True)
            )
        else:
            _copy_from_plane(
                gradient, weights, plane_gradient, factors, _plain_places(layer, first_row, first_column, False)
            )
    else:
        place, source, in_plane, in_weight, own_offsets = _places(layer, offsets, first_row, first_column)
        transform = transforms + tl.load(layer + TRANSFORM_AT)
        stride = tl.cdiv(plane_count, _BUNDLE) * _BUNDLE
        for first in range(0, taps, _BUNDLE):
            sums = [tl.zeros((_CELLS,), gradient.dtype.element_ty) for _ in (0, 1, 2, 3, 4, 5, 6, 7, 8)]
            for plane in range(0, plane_count, _BUNDLE):
                terms = [
                    tl.load(plane_gradient + (plane + p) * size + place, in_plane & (plane + p < plane_count), 0)
                    for p in (0, 1, 2, 3, 4, 5, 6, 7, 8)
                ]
                for p in tl.static_range(_BUNDLE):
                    column = transform + first * stride + plane + p
                    sums = [sums[t] + terms[p] * tl.load(column + t * stride) for t in (0, 1, 2, 3, 4, 5, 6, 7, 8)]
            # All loads come before the first store, since the compiler will not move them past one.
            tap_offsets = [tl.load(own_offsets + first + t) for t in (0, 1, 2, 3, 4, 5, 6, 7, 8)]
            sums = [
                _weight_gradient(weights + source + tap_offsets[t], in_weight & (tap_offsets[t] >= 0), sums[t], factors)
                for t in (0, 1, 2, 3, 4, 5, 6, 7, 8)
            ]
            for t in tl.static_range(_BUNDLE):
                tl.store(gradient + source + tap_offsets[t], sums[t], in_weight & (tap_offsets[t] >= 0))
