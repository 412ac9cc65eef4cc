"""The masked, centred covariance in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import dense, dense_or_none
from lowshot_ext._triton import dot, entry, launch, load_tile, store_tile, tile_count, tile_of

_TILE, _STEP = 64, 32


@triton.jit
def _valid(mask: tl.tensor, first: tl.tensor, i: tl.tensor, rows: tl.tensor) -> tl.tensor:
    valid = i < rows
    if mask is not None:
        valid = tl.load(mask + first + i, valid, 0) != 0
    return valid


@entry
def _centre(
    x: tl.tensor, mask: tl.tensor, out: tl.tensor, rows: tl.int32, dimensions: tl.int32, TILE: tl.constexpr
) -> None:
    """A program owns some columns of one set."""
    which, _, j = tile_of(1, dimensions, 1, TILE // 2)
    first = which * rows
    sums, counts = tl.zeros((TILE, TILE // 2), tl.float64), tl.zeros((TILE,), tl.int32)
    for start in range(0, rows, TILE):
        i = start + tl.arange(0, TILE)
        valid = _valid(mask, first, i, rows)
        sums += tl.where(valid[:, None], load_tile(x + first * dimensions, i, j, rows, dimensions), 0).to(tl.float64)
        counts += valid.to(tl.int32)
    count = tl.maximum(tl.sum(counts), 1).to(tl.float64)
    mean, scale = tl.sum(sums, 0) / count, 1 / tl.sqrt(count)
    for start in range(0, rows, TILE):
        i = start + tl.arange(0, TILE)
        centred = (load_tile(x + first * dimensions, i, j, rows, dimensions).to(tl.float64) - mean[None, :]) * scale
        centred = tl.where(_valid(mask, first, i, rows)[:, None], centred, 0)
        store_tile(out + first * dimensions, i, j, rows, dimensions, centred)


@entry
def _gram(
    z: tl.tensor, out: tl.tensor, rows: tl.int32, dimensions: tl.int32, TILE: tl.constexpr, STEP: tl.constexpr
) -> None:
    which, i, j = tile_of(dimensions, dimensions, TILE, TILE)
    z += which * rows * dimensions
    out += which * dimensions * dimensions
    lead = tl.min(j) - tl.min(i)
    if lead >= 0:
        total = tl.zeros((TILE, TILE), z.dtype.element_ty)
        for start in range(0, rows, STEP):
            k = start + tl.arange(0, STEP)
            total = dot(tl.trans(load_tile(z, k, i, rows, dimensions)), load_tile(z, k, j, rows, dimensions), total)
        if lead > 0:
            store_tile(out, j, i, dimensions, dimensions, tl.trans(total))
        else:
            total = (total + tl.trans(total)) / 2
        store_tile(out, i, j, dimensions, dimensions, total)


@entry
def _multiply(
    z: tl.tensor,
    square: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    dimensions: tl.int32,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    which, i, j = tile_of(rows, dimensions, TILE, TILE)
    z += which * rows * dimensions
    square += which * dimensions * dimensions
    total = tl.zeros((TILE, TILE), z.dtype.element_ty)
    for start in range(0, dimensions, STEP):
        k = start + tl.arange(0, STEP)
        total = dot(load_tile(z, i, k, rows, dimensions), load_tile(square, k, j, dimensions, dimensions), total)
    store_tile(out + which * rows * dimensions, i, j, rows, dimensions, total)


def _like_rows(rows: Tensor, _other: object) -> Tensor:
    return rows.new_empty(rows.shape)


def _squares(centred: Tensor) -> Tensor:
    return centred.new_empty(*centred.shape[:-2], centred.shape[-1], centred.shape[-1])


@kernel(_like_rows)
def centre_rows(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Rows z with z' z as their covariance, centred in float64. Masked rows are zero."""
    out, (sets, count, dimensions) = _like_rows(rows, mask), rows.shape
    programs = tile_count(sets, 1, dimensions, 1, _TILE // 2)
    launch(_centre, programs, dense(rows), dense_or_none(mask), out, count, dimensions, _TILE)
    return out


@kernel(_squares)
def gram(centred: Tensor) -> Tensor:
    out, (*batch, count, dimensions) = _squares(centred), centred.shape
    programs = tile_count(centred.shape[: len(batch)].numel(), dimensions, dimensions, _TILE, _TILE)
    launch(_gram, programs, dense(centred), out, count, dimensions, _TILE, _STEP)
    return out


@kernel(_like_rows)
def multiply(centred: Tensor, square: Tensor) -> Tensor:
    out = _like_rows(centred, square)
    programs = tile_count(*centred.shape, _TILE, _TILE)  # type: ignore[call-arg]
    launch(_multiply, programs, dense(centred), dense(square), out, *centred.shape[1:], _TILE, _STEP)
    return out


def matrix_forward(rows: Tensor, mask: Tensor | None, batch: list[int]) -> tuple[Tensor, Tensor]:
    centred = centre_rows(rows, mask).view(*batch, *rows.shape[1:])
    return gram(centred), centred


def matrix_backward(centred: Tensor, mask: Tensor | None, upstream: Tensor) -> Tensor:
    *_, rows, dimensions = centred.shape
    both = (upstream + upstream.mT).reshape(-1, dimensions, dimensions)
    gradient = multiply(centred.view(-1, rows, dimensions), both)
    scale = rows**-0.5 if mask is None else mask.sum(-1).clamp(min=1).to(gradient.dtype).rsqrt()[:, None, None]
    return gradient.mul_(scale).view(centred.shape)
