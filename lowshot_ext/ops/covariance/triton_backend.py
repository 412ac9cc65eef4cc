"""The masked, centred covariance in Triton."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import dense, dense_or_none
from lowshot_ext._triton import RepeatedLaunch, aligned, dot, entry, load_tile, store_tile, tile_count, tile_of
from lowshot_ext.ops.covariance.native_backend import matrix_gradient, matrix_outputs

_TILE = 64  # the side of the block of a product that one program computes
_STEP = 32  # how many terms of its sums it adds at a time


@triton.jit
def _valid(mask: tl.tensor, first: tl.tensor, i: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether rows i exist and count, in the set whose mask starts at `first`."""
    valid = i < rows
    if mask is not None:
        valid = tl.load(mask + first + i, valid, 0) != 0
    return valid


@entry
def _centre(
    x: tl.tensor, mask: tl.tensor, out: tl.tensor, rows: tl.int32, dimensions: tl.int32, TILE: tl.constexpr
) -> None:
    """Writes z = (x - mean) / sqrt(count), with zeros for masked rows. A program takes some columns of one set."""
    set_index, _, j = tile_of(1, dimensions, 1, TILE // 2)
    first = set_index * rows
    sums = tl.zeros((TILE, TILE // 2), tl.float64)
    counts = tl.zeros((TILE,), tl.int32)
    for start in range(0, rows, TILE):
        i = start + tl.arange(0, TILE)
        valid = _valid(mask, first, i, rows)
        sums += tl.where(valid[:, None], load_tile(x + first * dimensions, i, j, rows, dimensions), 0).to(tl.float64)
        counts += valid.to(tl.int32)
    count = tl.maximum(tl.sum(counts), 1).to(tl.float64)
    mean = tl.sum(sums, 0) / count
    scale = 1 / tl.sqrt(count)
    for start in range(0, rows, TILE):
        i = start + tl.arange(0, TILE)
        centred = (load_tile(x + first * dimensions, i, j, rows, dimensions).to(tl.float64) - mean[None, :]) * scale
        centred = tl.where(_valid(mask, first, i, rows)[:, None], centred, 0)
        store_tile(out + first * dimensions, i, j, rows, dimensions, centred)


@entry
def _gram(
    z: tl.tensor, out: tl.tensor, rows: tl.int32, dimensions: tl.int32, TILE: tl.constexpr, STEP: tl.constexpr
) -> None:
    """Writes z' z. A program above the diagonal also writes its tile's mirror image, and one below does nothing."""
    set_index, i, j = tile_of(dimensions, dimensions, TILE, TILE)
    z += set_index * rows * dimensions
    out += set_index * dimensions * dimensions
    past_diagonal = tl.min(j) - tl.min(i)
    if past_diagonal >= 0:
        total = tl.zeros((TILE, TILE), z.dtype.element_ty)
        for start in range(0, rows, STEP):
            k = start + tl.arange(0, STEP)
            total = dot(tl.trans(load_tile(z, k, i, rows, dimensions)), load_tile(z, k, j, rows, dimensions), total)
        if past_diagonal > 0:
            store_tile(out, j, i, dimensions, dimensions, tl.trans(total))
        else:
            total = (total + tl.trans(total)) / 2
        store_tile(out, i, j, dimensions, dimensions, total)


@entry
def _multiply(
    z: tl.tensor,
    mask: tl.tensor,
    square: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    dimensions: tl.int32,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes z @ square / sqrt(count), where count is the number of rows that are not masked."""
    set_index, i, j = tile_of(rows, dimensions, TILE, TILE)
    z += set_index * rows * dimensions
    square += set_index * dimensions * dimensions
    total = tl.zeros((TILE, TILE), z.dtype.element_ty)
    for start in range(0, dimensions, STEP):
        k = start + tl.arange(0, STEP)
        total = dot(load_tile(z, i, k, rows, dimensions), load_tile(square, k, j, dimensions, dimensions), total)
    count = rows + tl.zeros((), tl.int32)
    if mask is not None:
        counts = tl.zeros((16 * TILE,), tl.int32)
        for start in range(0, rows, 16 * TILE):
            counts += _valid(mask, set_index * rows, start + tl.arange(0, 16 * TILE), rows).to(tl.int32)
        count = tl.maximum(tl.sum(counts), 1)
    scale = (1 / tl.sqrt(count.to(tl.float64))).to(total.dtype)
    store_tile(out + set_index * rows * dimensions, i, j, rows, dimensions, total * scale)


@functools.lru_cache(256)
def _launches(
    sets: int, rows: int, dimensions: int, dtype: torch.dtype, *_variant: object
) -> tuple[RepeatedLaunch, ...]:
    """The launches of `_centre`, `_gram` and `_multiply`. `_variant` keeps each device and kind of mask apart."""
    warps = 8 if dtype == torch.float64 else 4  # With fewer, float64's tiles would spill.
    return (
        RepeatedLaunch(_centre, tile_count(sets, 1, dimensions, 1, _TILE // 2), warps, stages=2),
        RepeatedLaunch(_gram, tile_count(sets, dimensions, dimensions, _TILE, _TILE), warps, stages=2),
        RepeatedLaunch(_multiply, tile_count(sets, rows, dimensions, _TILE, _TILE), warps, stages=2),
    )


@kernel(matrix_outputs)
def matrix_forward(rows: Tensor, mask: Tensor | None, batch: list[int]) -> tuple[Tensor, Tensor]:
    """Each set's covariance, and rows z with z' z as that covariance, centred in float64. Masked rows of z are zero."""
    out, centred = matrix_outputs(rows, mask, batch)
    sets, count, dimensions = rows.shape
    centre, gram, _ = _launches(sets, count, dimensions, rows.dtype, rows.device, mask is None)
    if sets:
        with torch.cuda.device_of(rows):
            centre(dense(rows), dense_or_none(mask), centred, count, dimensions, _TILE)
            gram(centred, out, count, dimensions, _TILE, _STEP)
    return out, centred


@kernel(matrix_gradient)
def matrix_backward(centred: Tensor, mask: Tensor | None, upstream: Tensor) -> Tensor:
    """The rows' gradient, z (G + G') / sqrt(count), for the upstream gradient G."""
    *batch, count, dimensions = centred.shape
    sets = math.prod(batch)
    gradient = matrix_gradient(centred)
    *_, multiply = _launches(sets, count, dimensions, centred.dtype, centred.device, mask is None)
    symmetrised = torch.add(upstream, upstream.mT, out=upstream.new_empty(upstream.shape))
    if sets:
        with torch.cuda.device_of(centred):
            multiply(aligned(centred), dense_or_none(mask), symmetrised, gradient, count, dimensions, _TILE, _STEP)
    return gradient
