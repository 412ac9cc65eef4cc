"""The penalty's Triton kernels that multiply planes on tensor cores.

At each frequency a convolution is a complex matrix V, and the penalty is the mean of |V V* - I|^2.
Operands were split beforehand, so each loop only loads and multiplies, and can be pipelined.
"""

from typing import Any

import triton
import triton.language as tl

from lowshot_ext._triton import entry
from lowshot_ext.ops.orthogonality.triton_backend.layout import (
    LAYER_FIELDS,
    PLANE_COUNT,
    SCALE_FIELDS,
    SIDE,
    STORED_UNIT,
    TILE_COUNT,
    TILES_AT,
    field,
    plane_layout,
    position,
    row_size,
    scale_for,
    store_split,
    stored_block,
)
from lowshot_ext.ops.orthogonality.triton_backend.task_plan import GradientTask, ResidualTask

# Both kinds of task start with the same four fields and have the same size.
_TASK_FIELDS = row_size(ResidualTask)
_LAYER = position(ResidualTask, "layer")
_PLANE = position(ResidualTask, "plane")
_DOWN = position(ResidualTask, "down")
_ACROSS = position(ResidualTask, "across")
_TILE = position(ResidualTask, "tile")
_MIRROR = position(ResidualTask, "mirror")
_SUM_AT = position(ResidualTask, "sum_at")
_BAND_START = position(GradientTask, "band_start")
_BAND_SIZE = position(GradientTask, "band_size")
_FIRST_TILE = position(GradientTask, "first_tile")


@triton.jit
def _frequency(plane: tl.tensor) -> Any:
    """The real plane of this plane's frequency, 1 if this is the imaginary one, and how many planes it has."""
    imaginary = tl.where(plane == 0, 0, (plane + 1) % 2)
    return plane - imaginary, imaginary, tl.where(plane == 0, 1, 2)


@triton.jit
def _product(left: tl.tuple, right: tl.tuple, TRANSPOSE_RIGHT: tl.constexpr) -> tl.tensor:
    """One step's product. Each operand is its pointers, the distance to its low halves, and its mask.

    Tensor cores truncate as they add, and near orthogonality that drift would swamp the residual.
    So each step starts from zero with its small terms, and the caller adds the steps up.
    """
    a_at, a_size, in_a = left
    b_at, b_size, in_b = right
    a = tl.load(a_at, in_a, 0)
    b = tl.load(b_at, in_b, 0)
    if a.dtype == tl.float64:
        return tl.dot(a, tl.trans(b) if TRANSPOSE_RIGHT else b, input_precision="ieee", out_dtype=tl.float64)
    else:
        a_low = tl.load(a_at + a_size, in_a, 0)
        b_low = tl.load(b_at + b_size, in_b, 0)
        if TRANSPOSE_RIGHT:
            b = tl.trans(b)
            b_low = tl.trans(b_low)
        return tl.dot(a, b, tl.dot(a, b_low, tl.dot(a_low, b)))


@entry
def residuals(
    planes: tl.tensor,
    tiles: tl.tensor,
    tile_units: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    layers: tl.tensor,
    tasks: tl.tensor,
    keep_tiles: tl.int32,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """With V = A + iB, one tile of A A' + B B' - I or of B A' - A B', its mirror image, and its squares."""
    task = tasks + _TASK_FIELDS * tl.program_id(0)
    number = field(task, _LAYER)
    plane = field(task, _PLANE)
    down = field(task, _DOWN)
    across = field(task, _ACROSS)
    layer = layers + number * LAYER_FIELDS
    at, size, rows, depth = plane_layout(layer)
    real, imaginary, parts = _frequency(plane)
    line = tl.arange(0, TILE)
    i = down * TILE + line[:, None]
    j = across * TILE + line[:, None]

    total = tl.zeros((TILE, TILE), scales.dtype.element_ty)
    steps = tl.cdiv(depth, STEP)
    for step in range(0, parts * steps):
        part = (step >= steps).to(tl.int32)
        k = (step - part * steps) * STEP + tl.arange(0, STEP)[None, :]
        left = stored_block(planes, at + (real + (part ^ imaginary)) * size) + (i * depth + k)
        right = stored_block(planes, at + (real + part) * size) + (j * depth + k)
        sign = (1 - 2 * (part & imaginary)).to(total.dtype)
        total += sign * _product((left, size, (i < rows) & (k < depth)), (right, size, (j < rows) & (k < depth)), True)

    unit = tl.load(scales + number * SCALE_FIELDS + STORED_UNIT)
    side = field(layer, SIDE)
    column = across * TILE + line[None, :]
    total = total * unit * unit - ((i == column) & (imaginary == 0)).to(total.dtype)
    total = tl.where((i // side == column // side) & (i < rows), total, 0)
    # The mean is over planes. A tile counts for the opposite frequency too, and for its mirror image.
    tile_weight = tl.where(down == across, parts, 2 * parts).to(tl.float64) / field(layer, PLANE_COUNT)
    tl.store(sums + field(task, _SUM_AT), tile_weight * tl.sum(tl.sum(total * total, 1), 0).to(tl.float64))
    if keep_tiles != 0:
        # Residuals can be of any size beside the weights, so each tile has a scale of its own.
        scale = scale_for(tl.max(tl.max(tl.abs(total), 1), 0))
        first = tl.load(layer + TILES_AT) + plane * tl.load(layer + TILE_COUNT)
        own = first + field(task, _TILE)
        mirror = first + field(task, _MIRROR)
        tl.store(tile_units + own, 1 / scale)
        to = stored_block(tiles, own * (TILE * TILE)) + (line[:, None] * TILE + line[None, :])
        store_split(to, TILE * TILE, total * scale, None)
        if down != across:
            tl.store(tile_units + mirror, (1 - 2 * imaginary) / scale)
            to = stored_block(tiles, mirror * (TILE * TILE)) + (line[:, None] + line[None, :] * TILE)
            store_split(to, TILE * TILE, total * scale, None)


@entry
def gradients(
    planes: tl.tensor,
    tiles: tl.tensor,
    tile_units: tl.tensor,
    plane_gradient: tl.tensor,
    scales: tl.tensor,
    layers: tl.tensor,
    tasks: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """With the residual R + iS, one tile of R A - S B or of R B + S A."""
    task = tasks + _TASK_FIELDS * tl.program_id(0)
    number = field(task, _LAYER)
    plane = field(task, _PLANE)
    layer = layers + number * LAYER_FIELDS
    at, size, rows, depth = plane_layout(layer)
    real, imaginary, parts = _frequency(plane)
    line = tl.arange(0, TILE)
    i = field(task, _DOWN) * TILE + line[:, None]
    k = field(task, _ACROSS) * TILE + line[None, :]
    first_row = field(task, _BAND_START) * TILE
    tile_count = tl.load(layer + TILE_COUNT)
    first_tile = tl.load(layer + TILES_AT) + real * tile_count + field(task, _FIRST_TILE)

    total = tl.zeros((TILE, TILE), scales.dtype.element_ty)
    steps = tl.cdiv(tl.minimum(field(task, _BAND_SIZE) * TILE, rows - first_row), STEP)
    for step in range(0, parts * steps):
        part = (step >= steps).to(tl.int32)
        within = step - part * steps
        tile = first_tile + part * tile_count + within // (TILE // STEP)
        in_tile = within % (TILE // STEP) * STEP + tl.arange(0, STEP)[None, :]
        j = first_row + within * STEP + tl.arange(0, STEP)[:, None]
        left = stored_block(tiles, tile * (TILE * TILE)) + (line[:, None] * TILE + in_tile)
        right = stored_block(planes, at + (real + (part ^ imaginary)) * size) + (j * depth + k)
        factor = tl.load(tile_units + tile) * (1 - 2 * (part & (1 - imaginary)))
        total += factor * _product((left, TILE * TILE, i < rows), (right, size, (j < rows) & (k < depth)), False)

    unit = tl.load(scales + number * SCALE_FIELDS + STORED_UNIT)
    # The gradient of |V V* - I|^2 is 4 (V V* - I) V, and the mean counts opposite frequencies too.
    plane_weight = (4 * parts).to(total.dtype) / field(layer, PLANE_COUNT)
    tl.store(
        plane_gradient + at + plane * size + (i * depth + k), total * (unit * plane_weight), (i < rows) & (k < depth)
    )
