"""Runs the prototype ops' Triton kernels over blocks of queries, so that no queries x classes array need exist."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import dense
from lowshot_ext._triton import launch, tile_count
from lowshot_ext._validation import check_range
from lowshot_ext.prototypes import outputs, triton_kernels

_BLOCK_CELLS = 1 << 22  # distances and weights of this size stay in an A100's or H100's L2 cache
_TILE = 64
_BUSY_PROGRAMS = 256
_MOST_SELECTED = 16  # beyond this, a pass for each neighbour loses to torch.topk
Gradients = tuple[Tensor, Tensor, Tensor]


def _class_means(by_row: Tensor, by_class: Tensor, labels: Tensor, backward: bool) -> None:
    episodes, rows, (classes, dimensions) = math.prod(labels.shape[:-1]), labels.shape[-1], by_class.shape[-2:]
    ordered, order = dense(labels).sort(stable=True)
    edges = torch.arange(classes + 1, device=labels.device).expand(*labels.shape[:-1], -1).contiguous()
    bounds = torch.searchsorted(ordered, edges, out_int32=True)
    together, run = (16, 4) if rows <= 64 * classes else (1, 64)
    programs = tile_count(episodes, classes, dimensions, together, _TILE)
    sizes = (rows, classes, dimensions, backward, together, run, _TILE)
    launch(triton_kernels.class_means, programs, by_row, by_class, order, bounds, *sizes, num_warps=8)


@kernel(outputs.means)
def means(x: Tensor, labels: Tensor, classes: int) -> Tensor:
    check_range("labels", labels, classes)
    out = outputs.means(x, labels, classes)
    _class_means(dense(x), out, labels, backward=False)
    return out


@kernel(outputs.means_backward)
def means_backward(upstream: Tensor, labels: Tensor) -> Tensor:
    out = outputs.means_backward(upstream, labels)
    _class_means(out, dense(upstream), labels, backward=True)
    return out


class _Block:
    """Whole episodes, or some queries of one. Its part of any array with an entry per query is contiguous."""

    def __init__(
        self, queries: Tensor, prototypes: Tensor, episodes: slice, first: int, count: int, total: int
    ) -> None:
        self.episodes, self.total, self.starts_episode = episodes, total, first == 0
        self.queries, self.prototypes = queries[episodes, first : first + count], prototypes[episodes]
        self.shape = (*self.queries.shape[:2], prototypes.shape[1])
        self.first = episodes.start * queries.shape[1] + first
        self.rows, self.classes = self.shape[0] * self.shape[1], self.shape[2]

    def part(self, array: Tensor | None) -> Any:
        if array is None or self.rows == self.total:
            return array
        return array.view(self.total, -1)[self.first : self.first + self.rows]

    def new(self) -> Tensor:
        return self.queries.new_empty(self.shape)

    def distances(self, out: Tensor | None = None) -> Tensor:
        out, tile = self.new() if out is None else out, (_TILE, 16 if self.classes <= 16 else _TILE)
        sizes = (*self.shape[1:], self.queries.shape[2], *tile)
        programs = tile_count(self.shape[0], self.shape[1], self.classes, *tile)
        launch(triton_kernels.distances, programs, self.queries, self.prototypes, out, *sizes)
        return out

    def by_rows(self, function: Any, *arguments: Any, after: tuple[Any, ...]) -> None:
        tile = (64, 16) if self.classes <= 16 else (16, 128)
        launch(function, math.ceil(self.rows / tile[0]), *arguments, self.rows, self.classes, *after, *tile)

    def head(
        self, marked: Tensor, scale: Tensor | None, number: float, normalise: bool, factor: float = 1.0, **arrays: Any
    ) -> Tensor | None:
        """`arrays` are whole, and named as in the kernel. Returns the weights if `by_scale` is among them."""
        weights = self.new() if "by_scale" in arrays else None
        labels, given, factors, scores, losses, by_scale = (
            self.part(arrays.get(name)) for name in ("labels", "given", "factors", "scores", "losses", "by_scale")
        )
        inputs, results = (marked, scale, number, labels, given, factors, factor), (scores, losses, weights, by_scale)
        self.by_rows(triton_kernels.head, *inputs, *results, after=(normalise,))
        return weights

    def add_gradients(self, marked: Tensor, weights: Tensor | None, gradients: Gradients) -> None:
        (episodes, rows, classes), dimensions = self.shape, self.queries.shape[2]
        given, sizes = (self.queries, self.prototypes, marked, weights), (episodes, rows, classes, dimensions)
        programs = tile_count(episodes, rows, dimensions, _TILE, _TILE)
        launch(triton_kernels.gradient, programs, *given, self.part(gradients[0]), *sizes, classes, False, _TILE, _TILE)

        # Few prototypes give too few programs, so their queries are shared out and the parts added in order.
        own = 16 if classes <= 16 else _TILE
        programs = tile_count(episodes, classes, dimensions, own, _TILE)
        span = 256 * math.ceil(rows / 256 / math.ceil(_BUSY_PROGRAMS / programs))
        parts, total = math.ceil(rows / span), gradients[1].view(-1, classes, dimensions)[self.episodes]
        out = total if parts == 1 and self.starts_episode else total.new_empty(parts, *total.shape)
        launch(triton_kernels.gradient, parts * programs, *given, out, *sizes, span, True, own, _TILE)
        if not self.starts_episode:
            total += out.sum(0)
        elif parts > 1:
            torch.sum(out, 0, out=total)


def _blocks(queries: Tensor, prototypes: Tensor) -> Iterator[_Block]:
    if queries.numel() == 0:
        return
    prototypes = dense(prototypes).view(-1, *prototypes.shape[-2:])
    (episodes, classes, dimensions), total = prototypes.shape, queries.numel() // prototypes.shape[2]
    queries, most = dense(queries).view(episodes, -1, dimensions), max(_TILE, _BLOCK_CELLS // classes // _TILE * _TILE)
    together = max(1, most // queries.shape[1])
    for episode in range(0, episodes, together):
        for first in range(0, queries.shape[1], most):
            yield _Block(queries, prototypes, slice(episode, episode + together), first, most, total)


def _backward(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, weigh: Callable[..., Any], saved: Tensor | None = None
) -> Gradients:
    """`weigh(block, marked, by_scale)` returns a block's weights."""
    gradients = outputs.gradients(queries, prototypes, scale)
    if queries.numel() == 0:
        gradients[1].zero_()
    for block in _blocks(queries, prototypes):
        marked = block.distances() if saved is None else block.part(saved)
        block.add_gradients(marked, weigh(block, marked, None if scale is None else gradients[2]), gradients)
    return gradients


@kernel(outputs.scores)
def scores(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, normalise: bool, keep: bool
) -> tuple[Tensor, Tensor]:
    out, kept = outputs.scores(queries, prototypes, scale, number, normalise, keep)
    for block in _blocks(queries, prototypes):
        block.head(block.distances(block.part(kept) if keep else None), scale, number, normalise, scores=out)
    return out, kept


@kernel(outputs.gradients)
def scores_backward(
    queries: Tensor,
    prototypes: Tensor,
    scale: Tensor | None,
    number: float,
    normalise: bool,
    distances: Tensor,
    upstream: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    upstream = dense(upstream)

    def weigh(block: _Block, marked: Tensor, by_scale: Tensor | None) -> Tensor | None:
        return block.head(marked, scale, number, normalise, given=upstream, by_scale=by_scale)

    return _backward(queries, prototypes, scale, weigh, dense(distances))


def _target(target: Tensor, prototypes: Tensor) -> dict[str, Any]:
    if target.is_floating_point():
        return {"given": dense(target)}
    check_range("target", target, prototypes.shape[-2])
    return {"labels": dense(target)}


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


def _loss_gradients(
    queries: Tensor,
    prototypes: Tensor,
    scale: Tensor | None,
    number: float,
    target: Tensor,
    weight: float,
    **arrays: Any,
) -> Gradients:
    arrays |= _target(target, prototypes)

    def weigh(block: _Block, marked: Tensor, by_scale: Tensor | None) -> Tensor | None:
        return block.head(marked, scale, number, True, -weight, by_scale=by_scale, **arrays)

    return _backward(queries, prototypes, scale, weigh)


@kernel(outputs.loss)
def loss(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, target: Tensor, reduction: str
) -> Tensor:
    losses, arrays = queries.new_empty(queries.shape[:-1]), _target(target, prototypes)
    for block in _blocks(queries, prototypes):
        block.head(block.distances(), scale, number, True, losses=losses, **arrays)
    return _reduced(losses, reduction)


@kernel(outputs.loss_and_gradients)
def loss_and_gradients(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, target: Tensor, reduction: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    losses, weight = queries.new_empty(queries.shape[:-1]), outputs.loss_weight(queries, reduction)
    gradients = _loss_gradients(queries, prototypes, scale, number, target, weight, losses=losses)
    return _reduced(losses, reduction), *gradients


@kernel(outputs.gradients)
def loss_backward(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, target: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _loss_gradients(queries, prototypes, scale, number, target, 1.0, factors=dense(upstream))


@kernel(outputs.topk)
def topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    out, nearest = outputs.topk(queries, prototypes, k)
    for block in _blocks(queries, prototypes):
        marked, results = block.distances(), (block.part(out).view(-1, k), block.part(nearest).view(-1, k))
        if k <= _MOST_SELECTED:
            block.by_rows(triton_kernels.nearest, marked, *results, after=(k,))
        else:
            torch.topk(marked.abs_().flatten(0, 1), k, largest=False, out=results)
    return out, nearest


@kernel(outputs.topk_gradients)
def topk_backward(
    queries: Tensor, prototypes: Tensor, nearest: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    chosen, doubled = dense(nearest), dense(2 * upstream)

    def weigh(block: _Block, _marked: Tensor, _by_scale: None) -> Tensor:
        indices, values = (block.part(array).view(*block.shape[:2], -1) for array in (chosen, doubled))
        return block.new().zero_().scatter_(2, indices, values)

    return _backward(queries, prototypes, None, weigh)
