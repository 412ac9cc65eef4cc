"""The penalty and its gradient in Triton, for all of a network's layers at once.

At each frequency a convolution is a complex matrix V, and the penalty is the mean of |V V* - I|^2.
triton_plan.py describes the tables that the kernels read.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._triton import dot, entry, launch, load_tile, store_tile
from lowshot_ext.orthogonality.geometry import layer_shape
from lowshot_ext.orthogonality.triton_plan import ALIGNMENT, TILE, Layer, plan_for

_TILE, _STEP, _ALIGNMENT = tl.constexpr(TILE), tl.constexpr(32), tl.constexpr(ALIGNMENT)
_FIELDS = tl.constexpr(len(Layer._fields))


@triton.jit
def _plane_layout(layer: tl.tensor) -> Any:
    """Where a layer's planes start, their size and number, their rows, the rows of a group, and their depth."""
    at, size = tl.multiple_of(tl.load(layer), _ALIGNMENT), tl.multiple_of(tl.load(layer + 1), _ALIGNMENT)
    depth = tl.multiple_of(tl.load(layer + 5), _ALIGNMENT)
    return at, size, tl.load(layer + 2), tl.load(layer + 3), tl.load(layer + 4), depth


@triton.jit
def _places(layer: tl.tensor, cell: tl.tensor, output: tl.tensor) -> tl.tensor:
    """Where each (plane, phase) output of each (group, filter, channel) cell lies among the planes."""
    at, size, _count, _rows, side, depth = _plane_layout(layer)
    phases, filters, channels = tl.load(layer + 12), tl.load(layer + 13), tl.load(layer + 14)
    # The smaller of filters and columns becomes the rows.
    by_filter, by_column = tl.where(side == filters, depth, 1), tl.where(side == filters, 1, depth)
    row = cell // channels
    of_cell = row // filters * side * depth + row % filters * by_filter + cell % channels * by_column
    return at + of_cell[:, None] + (output // phases * size + output % phases * channels * by_column)[None, :]


@entry
def _change_basis(
    weights: tl.tensor,
    planes: tl.tensor,
    layers: tl.tensor,
    transforms: tl.tensor,
    tasks: tl.tensor,
    BACK: tl.constexpr,
) -> None:
    """From weights to planes, or by the transposed map from the planes' gradient to the weights'."""
    task = tasks + 2 * tl.program_id(0)
    layer, cell = layers + tl.load(task) * _FIELDS, tl.load(task + 1) + tl.arange(0, _TILE)
    weights += tl.load(layer + 8)
    transforms += tl.load(layer + 9)
    cells, entries = tl.load(layer + 10), tl.load(layer + 11).to(tl.int32)
    outputs = (tl.load(layer + 2) * tl.load(layer + 12)).to(tl.int32)
    if BACK:
        for first_entry in range(0, entries, 16):
            k, total = first_entry + tl.arange(0, 16), tl.zeros((_TILE, 16), planes.dtype.element_ty)
            for first_output in range(0, outputs, _STEP):
                q = first_output + tl.arange(0, _STEP)
                given = tl.load(planes + _places(layer, cell, q), (cell[:, None] < cells) & (q[None, :] < outputs), 0)
                total = dot(given, tl.trans(load_tile(transforms, k, q, entries, outputs)), total)
            store_tile(weights, cell, k, cells, entries, total)
    else:
        for first_output in range(0, outputs, _STEP):
            q, total = first_output + tl.arange(0, _STEP), tl.zeros((_TILE, _STEP), planes.dtype.element_ty)
            for first_entry in range(0, entries, 16):
                k = first_entry + tl.arange(0, 16)
                given = load_tile(weights, cell, k, cells, entries)
                total = dot(given, load_tile(transforms, k, q, entries, outputs), total)
            tl.store(planes + _places(layer, cell, q), total, (cell[:, None] < cells) & (q[None, :] < outputs))


@triton.jit
def _frequency(plane: tl.tensor) -> Any:
    """The real plane of this plane's frequency, 1 if this is the imaginary one, and how many planes it has."""
    imaginary = tl.where(plane == 0, 0, (plane + 1) % 2)
    return plane - imaginary, imaginary, tl.where(plane == 0, 1, 2)


@entry
def _residuals(
    planes: tl.tensor, residuals: tl.tensor, sums: tl.tensor, layers: tl.tensor, tasks: tl.tensor, slots: tl.int32
) -> None:
    """With V = A + iB, one tile of A A' + B B' - I or of B A' - A B', its mirror image, and its squares."""
    task = tasks + 7 * tl.program_id(0)
    number, plane, down, across = tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)
    layer = layers + number * _FIELDS
    at, size, count, rows, side, depth = _plane_layout(layer)
    real, imaginary, parts = _frequency(plane)
    i, j = down * _TILE + tl.arange(0, _TILE), across * _TILE + tl.arange(0, _TILE)

    total = tl.zeros((_TILE, _TILE), planes.dtype.element_ty)
    for done in range(0, parts):
        part = parts - 1 - done
        total = tl.where(imaginary == 1, -total, total)
        left, right = planes + at + (real + (part ^ imaginary)) * size, planes + at + (real + part) * size
        for start in range(0, depth.to(tl.int32), _STEP):
            k = start + tl.arange(0, _STEP)
            total = dot(load_tile(left, i, k, rows, depth), tl.trans(load_tile(right, j, k, rows, depth)), total)
    total -= ((i[:, None] == j[None, :]) & (imaginary == 0)).to(total.dtype)
    total = tl.where(((i // side)[:, None] == (j // side)[None, :]) & (i[:, None] < rows), total, 0)

    share = tl.where(down == across, parts, 2 * parts).to(tl.float64) / count.to(tl.float64)
    tl.store(sums + number * slots + tl.load(task + 6), share * tl.sum(total * total).to(tl.float64))
    if residuals is not None:
        residuals += (tl.load(layer + 6) + plane * tl.load(layer + 7)) * (_TILE * _TILE)
        cells = tl.arange(0, _TILE)[:, None] * _TILE + tl.arange(0, _TILE)[None, :]
        tl.store(residuals + tl.load(task + 4).to(tl.int64) * (_TILE * _TILE) + cells, total)
        if down != across:
            mirror = tl.trans(tl.where(imaginary == 1, -total, total))
            tl.store(residuals + tl.load(task + 5).to(tl.int64) * (_TILE * _TILE) + cells, mirror)


@entry
def _gradients(planes: tl.tensor, residuals: tl.tensor, out: tl.tensor, layers: tl.tensor, tasks: tl.tensor) -> None:
    """With the residual R + iS, one tile of R A - S B or of R B + S A."""
    task = tasks + 7 * tl.program_id(0)
    layer, plane = layers + tl.load(task) * _FIELDS, tl.load(task + 1)
    at, size, count, rows, _side, depth = _plane_layout(layer)
    real, imaginary, parts = _frequency(plane)
    i, k = tl.load(task + 2) * _TILE + tl.arange(0, _TILE), tl.load(task + 3) * _TILE + tl.arange(0, _TILE)
    first_row, band = tl.load(task + 4) * _TILE, tl.load(task + 5) * _TILE
    cells = tl.arange(0, _TILE)[:, None] * _TILE + tl.arange(0, _STEP)[None, :]

    total = tl.zeros((_TILE, _TILE), planes.dtype.element_ty)
    for done in range(0, parts):
        part = parts - 1 - done
        total = tl.where(imaginary == 0, -total, total)
        left = residuals + (tl.load(layer + 6) + (real + part) * tl.load(layer + 7) + tl.load(task + 6)) * (
            _TILE * _TILE
        )
        right = planes + at + (real + (part ^ imaginary)) * size
        for start in range(0, band, _STEP):
            residual = tl.load(left + start // _TILE * (_TILE * _TILE - _TILE) + start + cells)
            total = dot(residual, load_tile(right, first_row + start + tl.arange(0, _STEP), k, rows, depth), total)
    share = (4 * parts).to(tl.float64) / count.to(tl.float64)
    store_tile(out + at + plane * size, i, k, rows, depth, total * share.to(total.dtype))


def _outputs(flat: Tensor, shapes: list[int], with_gradient: bool) -> tuple[Tensor, Tensor]:
    return flat.new_empty(len(shapes) // 9), flat.new_empty(flat.shape if with_gradient else 0)


@kernel(_outputs)
def flat_penalties(flat: Tensor, shapes: list[int], with_gradient: bool) -> tuple[Tensor, Tensor]:
    """For weights laid end to end, with nine numbers of `layer_shape` for each."""
    numbers = [shapes[i : i + 9] for i in range(0, len(shapes), 9)]
    plan = plan_for(tuple((*n[:3], tuple(n[3:6]), tuple(n[6:])) for n in numbers), flat.dtype, flat.device)
    planes, sums = flat.new_zeros(plan.plane_values), flat.new_zeros(len(numbers), plan.slots)
    residuals = flat.new_empty(plan.residual_values) if with_gradient else None
    gradient, basis = _outputs(flat, shapes, with_gradient)[1], (plan.layers, plan.transforms, plan.cell_tasks)
    launch(_change_basis, len(plan.cell_tasks), flat, planes, *basis, False)
    launch(_residuals, len(plan.residual_tasks), planes, residuals, sums, plan.layers, plan.residual_tasks, plan.slots)
    if with_gradient:
        by_plane = torch.empty_like(planes)
        launch(_gradients, len(plan.gradient_tasks), planes, residuals, by_plane, plan.layers, plan.gradient_tasks)
        launch(_change_basis, len(plan.cell_tasks), gradient, by_plane, *basis, True)
    return sums.sum(1), gradient


def penalties(weights: list[Tensor], layouts: list[int], with_gradients: bool) -> list[Tensor]:
    """The squared penalties [L], then each one's gradient. `layouts` is the geometries, end to end."""
    shapes = []
    for i, weight in enumerate(weights):
        groups, filters, channels, size, phases = layer_shape(weight, layouts[4 * i : 4 * i + 4])
        shapes += [groups, filters, channels, *size, *phases]
    values, gradient = flat_penalties(torch.cat([weight.reshape(-1) for weight in weights]), shapes, with_gradients)
    if not with_gradients:
        return [values]
    parts = gradient.split([weight.numel() for weight in weights])
    return [values, *(part.view(weight.shape) for part, weight in zip(parts, weights, strict=True))]
