"""Lays out the Triton penalty for a list of layers, so that four launches serve a whole network.

A layer becomes real planes [groups * side, depth]: one for frequency zero, then a real and an imaginary
one for each pair of opposite frequencies. Groups are stacked, so that many small ones share a tile.
The plan depends on shapes alone, and is made and sent to the device once.
"""

import functools
import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 64
ALIGNMENT = 4  # of a plane's rows, in values
Shape = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]  # groups, filters, channels, kernel, phases


class Layer(NamedTuple):
    """A row of the table that the kernels read by position."""

    planes_at: int
    plane_size: int
    plane_count: int
    rows: int
    side: int
    depth: int
    residuals_at: int  # in tiles
    tile_count: int  # per plane
    weight_at: int
    transform_at: int
    cells: int  # groups * filters * channels
    entries: int  # of the kernel
    phases: int
    filters: int
    channels: int


class Plan(NamedTuple):
    layers: Tensor
    transforms: Tensor
    cell_tasks: Tensor  # layer, first cell
    residual_tasks: Tensor  # layer, plane, tile row, tile column, the tile's number, its mirror's, a slot for its sum
    gradient_tasks: Tensor  # layer, plane, tile row, depth tile, first tile column, tile count, first tile's number
    plane_values: int
    residual_values: int
    slots: int  # per layer


def _transform(kernel: tuple[int, ...], phases: tuple[int, ...]) -> Tensor:
    """[kernel entries, planes, phases]: splits a filter into its phases and takes each one's real DFT."""
    entries, period = torch.tensor(list(product(*map(range, kernel)))), torch.tensor(phases)
    taps = entries // period
    lags = 2 * taps[-1] + 1
    frequencies = torch.tensor(list(product(*map(range, lags)))) - taps[-1]
    angles = (taps - taps[-1] // 2).double() / lags @ frequencies[len(frequencies) // 2 :].double().T * (2 * math.pi)
    waves = torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    waves = torch.cat([waves[:, :1], waves[:, 2:]], 1)
    belongs = (entries[:, None] % period == torch.tensor(list(product(*map(range, phases))))).all(-1)
    return waves[:, :, None] * belongs[:, None]


def _bands(rows: int, side: int) -> list[range]:
    """For each row of tiles, the columns of tiles that meet its groups."""
    spans = [
        (first // side * side, (min(first + TILE, rows) - 1) // side * side + side) for first in range(0, rows, TILE)
    ]
    return [range(begin // TILE, math.ceil(end / TILE)) for begin, end in spans]


@functools.cache
def plan_for(shapes: tuple[Shape, ...], dtype: torch.dtype, device: torch.device) -> Plan:
    layers, transforms = [], []
    cell_tasks: list[tuple[int, ...]] = []
    residual_tasks: list[tuple[int, ...]] = []
    gradient_tasks: list[tuple[int, ...]] = []
    planes_at = residuals_at = weight_at = transform_at = slots = 0
    for number, (groups, filters, channels, kernel, phases) in enumerate(shapes):
        transform = _transform(kernel, phases)
        entries, planes, phase_count = transform.shape
        side, depth = sorted((filters, channels * phase_count))
        rows, depth, cells = groups * side, math.ceil(depth / ALIGNMENT) * ALIGNMENT, groups * filters * channels
        bands = _bands(rows, side)
        tiles = {place: n for n, place in enumerate((i, j) for i, band in enumerate(bands) for j in band)}
        upper = [(i, j, tiles[i, j], tiles[j, i]) for i, j in tiles if i <= j]

        where = (planes_at, rows * depth, planes, rows, side, depth, residuals_at, len(tiles), weight_at, transform_at)
        layers.append(Layer(*where, cells, entries, phase_count, filters, channels))
        transforms.append(transform.flatten())
        cell_tasks += [(number, first) for first in range(0, cells, TILE)]
        residual_tasks += [(number, p, *tile, slot) for slot, (p, tile) in enumerate(product(range(planes), upper))]
        gradient_tasks += [
            (number, p, i, k, band.start, len(band), tiles[i, band.start])
            for p, (i, band), k in product(range(planes), enumerate(bands), range(math.ceil(depth / TILE)))
        ]
        planes_at, residuals_at = planes_at + planes * rows * depth, residuals_at + planes * len(tiles)
        weight_at, transform_at = weight_at + cells * entries, transform_at + transform.numel()
        slots = max(slots, planes * len(upper))

    tasks = [
        torch.tensor(rows, dtype=torch.int32, device=device) for rows in (cell_tasks, residual_tasks, gradient_tasks)
    ]
    table, matrices = torch.tensor(layers, device=device), torch.cat(transforms).to(device, dtype)
    return Plan(table, matrices, tasks[0], tasks[1], tasks[2], planes_at, residuals_at * TILE**2, slots)
