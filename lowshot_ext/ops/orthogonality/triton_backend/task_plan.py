"""Lays out the Triton penalty for a list of layers, so that a few launches serve a whole network.

A layer becomes real planes [groups * side, depth]: one for frequency zero, then a real and an imaginary
one for each pair of opposite frequencies. Groups are stacked, so that many small ones share a tile.
The tables depend on shapes alone, so they are made and sent to the device once.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from lowshot_ext._validation import ceil_div, round_up
from lowshot_ext.ops.orthogonality.arguments import LayerShape

ALIGNMENT = 16  # of a plane's rows, in values, which lets loads be wide and asynchronous
BUNDLE = 9  # The change of basis keeps this many taps or planes in registers.
PATCH_ROWS = 8  # in one task of the change of basis
PATCH_COLUMNS = 32
PLAIN_PATCH = 32  # the side of such a task for a layer of one tap, which is only copied
_MAX_CELLS = 2**30


class Layer(NamedTuple):
    """A row of the table that the kernels read. A field that ends in `_at` is where the layer starts in an array."""

    planes_at: int
    plane_size: int
    plane_count: int
    rows: int  # groups * side
    side: int  # the smaller of a group's filters and its columns
    length: int  # the larger of those
    depth: int  # that length, aligned
    by_filter: int  # 1 if a plane's rows are filters, and 0 if they are columns
    tiles_at: int  # among the residuals' tiles
    tile_count: int  # in each plane
    sums_at: int
    sum_count: int
    weight_at: int
    weight_size: int
    filter_stride: int
    channel_stride: int
    phases: int
    taps: int
    offsets_at: int
    transform_at: int


class Patch(NamedTuple):
    """A task of the change of basis: the same block of each of a layer's planes."""

    layer: int
    first_row: int
    first_column: int


class ResidualTask(NamedTuple):
    """One tile of one plane's residual, on or above the diagonal."""

    layer: int
    plane: int
    down: int  # the tile's row and column
    across: int
    tile: int  # its number in the plane
    mirror: int  # the number of its mirror image
    sum_at: int


class GradientTask(NamedTuple):
    """One tile of one plane's gradient."""

    layer: int
    plane: int
    down: int
    across: int  # along the depth
    band_start: int  # the first column of residual tiles that meets this row of tiles
    band_size: int
    first_tile: int


class Plan(NamedTuple):
    """The tables, on the device, and the sizes of the buffers that a call needs."""

    layers: Tensor  # rows of Layer
    transforms: Tensor  # for each layer [taps, planes], both padded to whole bundles
    offsets: Tensor  # for each layer [phases, padded taps]: where a tap is in a filter's channel, or -1
    patches: Tensor  # rows of Patch
    residual_tasks: Tensor  # rows of ResidualTask
    gradient_tasks: Tensor  # rows of GradientTask
    plane_values: int
    tile_count: int
    largest_weight: int


def _taps_as_channels(shape: LayerShape) -> LayerShape:
    """The shape of a 1 x 1 convolution with the same penalty, if each phase has one tap; or else `shape` itself."""
    if math.prod(shape.taps) > 1:
        return shape
    return LayerShape(shape.groups, shape.filters, shape.columns, (1, 1, 1), (1, 1, 1))


def _grid(sizes: Sequence[int]) -> Tensor:
    """[points, axes]: every index of an array of these sizes."""
    return torch.tensor(list(product(*map(range, sizes))))


def _transform(taps: tuple[int, ...]) -> Tensor:
    """[taps, planes]: the real DFT over enough points to hold every lag."""
    last = torch.tensor(taps) - 1
    lags = 2 * last + 1
    frequencies = _grid(lags.tolist()) - last
    frequencies = frequencies[len(frequencies) // 2 :]  # zero, and one of each opposite pair
    positions = _grid(taps) - last // 2
    angles = positions.double() / lags @ frequencies.double().T * (2 * math.pi)
    waves = torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    # Column 1 is the sine at frequency zero, which is all zeros.
    return torch.cat([waves[:, :1], waves[:, 2:]], 1)


def _offsets(shape: LayerShape, entry_stride: int) -> Tensor:
    """[phases, taps]: where each tap is in a filter's channel, or -1 if it lies past the kernel's edge."""
    kernel = torch.tensor(shape.kernel)
    entries = _grid(shape.taps) * torch.tensor(shape.phases) + _grid(shape.phases)[:, None]
    flat = (entries[..., 0] * kernel[1] + entries[..., 1]) * kernel[2] + entries[..., 2]
    return (flat * entry_stride).where((entries < kernel).all(-1), -1)


def _bands(rows: int, side: int, tile: int) -> list[range]:
    """For each row of tiles, the columns of tiles that meet its groups."""
    bands = []
    for first in range(0, rows, tile):
        begin = first // side * side
        end = round_up(min(first + tile, rows), side)
        bands.append(range(begin // tile, ceil_div(end, tile)))
    return bands


def padded_work(shapes: Sequence[LayerShape], tile: int) -> int:
    """The multiply-adds of the gradient's products when they are cut into tiles of this side."""
    total = 0
    for shape in shapes:
        side, length = sorted((shape.filters, shape.columns))
        tiles = sum(map(len, _bands(shape.groups * side, side, tile)))
        products = 2 * shape.lags - 1
        total += products * tiles * tile * tile * round_up(length, tile)
    return total


def _padded(matrix: Tensor, rows: int, columns: int, filler: int) -> Tensor:
    padding = (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])
    return torch.nn.functional.pad(matrix, padding, value=filler).flatten()


def make_plan(
    shapes: Sequence[LayerShape], channels_last: Sequence[bool], tile: int, dtype: torch.dtype, device: torch.device
) -> Plan:
    """Builds the tables on `device`. `channels_last` says of each weight whether its channels lie side by side."""
    layers = []
    transforms = []
    offsets = []
    patches = []
    residual_tasks: list[ResidualTask] = []
    gradient_tasks: list[GradientTask] = []
    planes_at = tiles_at = weight_at = transform_at = offsets_at = 0
    for number, (shape, is_channels_last) in enumerate(zip(map(_taps_as_channels, shapes), channels_last, strict=True)):
        entries = math.prod(shape.kernel)
        phases = math.prod(shape.phases)
        transform = _transform(shape.taps)
        taps, planes = transform.shape
        side, length = sorted((shape.filters, shape.columns))
        rows = shape.groups * side
        depth = round_up(length, ALIGNMENT)
        if rows * depth * taps > _MAX_CELLS:
            raise ValueError(f"the Triton penalty takes layers of up to {_MAX_CELLS} weights; use backend='torch'")
        bands = _bands(rows, side, tile)
        places = [(i, j) for i, band in enumerate(bands) for j in band]
        tiles = {place: tile_number for tile_number, place in enumerate(places)}
        upper = [(i, j, tiles[i, j], tiles[j, i]) for i, j in tiles if i <= j]
        layer = Layer(
            planes_at=planes_at,
            plane_size=rows * depth,
            plane_count=planes,
            rows=rows,
            side=side,
            length=length,
            depth=depth,
            by_filter=int(side == shape.filters),
            tiles_at=tiles_at,
            tile_count=len(tiles),
            sums_at=len(residual_tasks),
            sum_count=planes * len(upper),
            weight_at=weight_at,
            weight_size=shape.groups * shape.filters * shape.channels * entries,
            filter_stride=shape.channels * entries,
            channel_stride=1 if is_channels_last else entries,
            phases=phases,
            taps=taps,
            offsets_at=offsets_at,
            transform_at=transform_at,
        )
        layers.append(layer)
        transforms.append(_padded(transform, round_up(taps, BUNDLE), round_up(planes, BUNDLE), 0))
        entry_stride = shape.channels if is_channels_last else 1
        offsets.append(_padded(_offsets(shape, entry_stride), phases, round_up(taps, BUNDLE), -1))
        height, width = (PLAIN_PATCH, PLAIN_PATCH) if taps == 1 else (PATCH_ROWS, PATCH_COLUMNS)
        corners = (torch.tensor([number]), torch.arange(0, rows, height), torch.arange(0, depth, width))
        patches.append(torch.cartesian_prod(*corners))
        for plane, place in product(range(planes), upper):
            residual_tasks.append(ResidualTask(number, plane, *place, len(residual_tasks)))
        for plane, (i, band), k in product(range(planes), enumerate(bands), range(ceil_div(depth, tile))):
            gradient_tasks.append(GradientTask(number, plane, i, k, band.start, len(band), tiles[i, band.start]))
        planes_at += planes * layer.plane_size
        tiles_at += planes * len(tiles)
        weight_at += layer.weight_size
        transform_at += len(transforms[-1])
        offsets_at += len(offsets[-1])

    # Long tasks go first, so that short ones fill the gaps at the end. Frequency zero has half the products.
    residual_tasks.sort(key=lambda task: -layers[task.layer].depth * min(2, task.plane + 1))
    gradient_tasks.sort(key=lambda task: -task.band_size * min(2, task.plane + 1))
    by_taps = sorted(range(len(layers)), key=lambda number: -layers[number].taps)
    return Plan(
        layers=torch.tensor(layers, device=device),
        transforms=torch.cat(transforms).to(device, dtype),
        offsets=torch.cat(offsets).to(device, torch.int32),
        patches=torch.cat([patches[number] for number in by_taps]).to(device, torch.int32),
        residual_tasks=torch.tensor(residual_tasks, dtype=torch.int32, device=device),
        gradient_tasks=torch.tensor(gradient_tasks, dtype=torch.int32, device=device),
        plane_values=planes_at,
        tile_count=tiles_at,
        largest_weight=max(layer.weight_size for layer in layers),
    )
