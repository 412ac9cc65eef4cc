"""Runs the prototype kernels on a GPU: by plain differences, or for large problems by products of split operands.

Either way it works on a chunk of queries at a time, so that memory does not grow with queries x classes.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowshot_ext import _sizing
from lowshot_ext._native import C, dense
from lowshot_ext._precision import product_of_halves
from lowshot_ext._torch_compat import stream_of
from lowshot_ext._validation import ceil_div, round_up
from lowshot_ext.ops.prototypes.problem import LOGITS, TOPK, Means, Problem, Shape

# A cell is a pair, or a value of an operand, and takes up to 12 bytes. So a chunk uses under 4% of the card's memory.
_MEMORY_PER_CELL = 320
_LONGEST_SUM = 1024  # Tensor cores truncate as they add, so longer sums would drift.
_MOST_SELECTED = 32  # Beyond this, a pass for each neighbour loses to torch.topk.
_MOST_SCANNED_ROWS = 512
_OPERANDS, _HEAD, _QUERY_GRADIENT, _PROTOTYPE_GRADIENT = range(4)

Chunk = tuple[int, int, int, int]  # the first episode and their count, then the first query and their count


class _Plan(NamedTuple):
    by_products: bool
    chunks: list[Chunk]
    workspace_size: int  # in values of the problem's type, since allocating another type takes longer


def _products_pay(shape: Shape) -> bool:
    """Products cost more launches, and passes over both operands. The constants are an H100's, in differences."""
    episodes, queries, classes, dimensions = shape
    differences = episodes * queries * classes * max(dimensions, 64)  # Fewer dimensions leave lanes idle.
    launches, passes = 3e8, episodes * (queries * (35 * dimensions + 8000) + classes * 55 * dimensions)
    return dimensions >= 16 and differences > max(launches, passes)


def _most_cells(device: int) -> int:
    """Large chunks beat those that fit the L2 cache, because launches cost more than the traffic."""
    return min(1 << 28, torch.cuda.get_device_properties(device).total_memory // _MEMORY_PER_CELL)


def _chunks(shape: Shape, operand_width: int, device: int) -> list[Chunk]:
    """`operand_width` is how many values each query and prototype needs beside its pairs."""
    episodes, queries, classes, _ = shape
    per_query, most = classes + operand_width, _most_cells(device)
    together = most // (queries * per_query + 2 * classes * operand_width)
    if together:
        return [(first, min(together, episodes - first), 0, queries) for first in range(0, episodes, together)]
    size = ceil_div(queries, ceil_div(queries * per_query, most))
    firsts = range(0, queries, size)
    return [(episode, 1, first, min(size, queries - first)) for episode in range(episodes) for first in firsts]


@functools.lru_cache(256)
def _plan(shape: Shape, is_double: bool, device: int, gradients: bool, as_if_large: bool, deterministic: bool) -> _Plan:
    # The products' close pairs add to the gradients atomically.
    by_products = (as_if_large or _products_pay(shape)) and not (deterministic and gradients)
    chunks = _chunks(shape, shape[3] if by_products else 0, device)
    measure = C.gpu_split_workspace if by_products else C.gpu_direct_workspace
    size = max(measure(is_double, shape, chunk, gradients) for chunk in (chunks[0], chunks[-1]))
    return _Plan(by_products, chunks, size // (8 if is_double else 4))


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b) if a.dtype is torch.float64 else product_of_halves(a, b)


def _multiply_in_pieces(a: Tensor, b: Tensor, longest: int) -> Tensor:
    """For split operands, whose first two thirds are the small terms. Only the last third can drift."""
    depth = a.shape[2]
    first_end = depth // 3 * 2 + longest
    if first_end >= depth or a.dtype is torch.float64:
        return _multiply(a, b)
    total = _multiply(a[:, :, :first_end], b[:, :first_end])
    for start in range(first_end, depth, longest):
        total += _multiply(a[:, :, start : start + longest], b[:, start : start + longest])
    return total


class _SplitArrays(NamedTuple):
    """The arrays that a step reads or writes. csrc/prototypes/gpu/split_operands.h describes them."""

    queries: Tensor | None = None
    prototypes: Tensor | None = None
    products: Tensor | None = None
    weights: Tensor | None = None
    stacked_prototypes: Tensor | None = None
    query_pulls: Tensor | None = None
    weighted_queries: Tensor | None = None
    class_pulls: Tensor | None = None


def _by_products(problem: Problem, chunks: Sequence[Chunk], workspace: Tensor) -> None:
    """Each array is dropped as soon as it has been used, so that the next one can take its memory."""
    _, _, classes, dimensions = problem.shape
    is_double, stream = problem.queries.dtype is torch.float64, stream_of(workspace)
    planes, stored = (1, torch.float64) if is_double else (3, torch.float16)
    padded = [round_up(size, C.gpu_split_alignment) for size in (dimensions, classes, dimensions + 1)]
    width, padded_classes, weighted_width = padded
    backward = problem.gradients is not None
    has_distances = backward and problem.distances is not None

    def new(wanted: bool, *shape: int) -> Any:
        return workspace.new_empty(shape, dtype=stored) if wanted else None

    def step(number: int, **arrays: Tensor | None) -> None:
        fields = (*_SplitArrays(**arrays), *padded, pieces, piece_rows)
        C.gpu_split(is_double, stream, number, problem, chunk, fields, workspace)

    for chunk in chunks:
        _, episodes, first_query, rows = chunk
        pieces = ceil_div(rows, _LONGEST_SUM)
        piece_rows = ceil_div(rows, pieces)
        if first_query == 0:
            prototypes = new(not has_distances, episodes, padded_classes, planes * width)
            stacked = new(backward, episodes, planes * padded_classes, width)
        queries = new(not has_distances, episodes, rows, planes * width)
        step(_OPERANDS, queries=queries, prototypes=prototypes, stacked_prototypes=stacked)
        products = None if has_distances else _multiply_in_pieces(queries, prototypes.mT, _LONGEST_SUM)
        del queries
        weights = new(backward, episodes, pieces * piece_rows, planes * padded_classes)
        step(_HEAD, products=products, weights=weights)
        del products
        if not backward:
            continue
        # No cancellation follows this product, so it can bear more drift than the distances.
        pulls = _multiply_in_pieces(weights, stacked, 2 * _LONGEST_SUM)
        weighted = new(True, episodes * pieces, piece_rows * planes, weighted_width)
        step(_QUERY_GRADIENT, query_pulls=pulls, weighted_queries=weighted)
        del pulls
        by_piece = weights.view(episodes * pieces, -1, padded_classes)
        step(_PROTOTYPE_GRADIENT, class_pulls=_multiply(by_piece.mT, weighted))
        del weights, by_piece, weighted


def _many_neighbours(problem: Problem) -> None:
    episodes, queries, classes, dimensions = problem.shape
    assert problem.out is not None
    assert problem.nearest is not None
    by_query = [array.view(episodes, queries, -1) for array in (problem.queries, problem.out, problem.nearest)]
    all_prototypes = problem.prototypes.view(episodes, classes, dimensions)
    for first_episode, count, first, rows in _chunks(problem.shape, 0, problem.queries.get_device()):
        chosen = slice(first_episode, first_episode + count)
        part, out, nearest = (array[chosen, first : first + rows] for array in by_query)
        distances = part.new_empty(count, rows, classes)
        run(
            Problem(LOGITS, (count, rows, classes, dimensions), part, all_prototypes[chosen], None, -1.0, out=distances)
        )
        torch.topk(distances, problem.k, largest=False, out=(out, nearest))


def run(problem: Problem) -> None:
    queries, backward = problem.queries, problem.gradients is not None
    is_double, stream = queries.dtype is torch.float64, stream_of(queries)
    if problem.head == TOPK and backward:
        C.gpu_topk_gradients(is_double, stream, problem, torch.empty_like(problem.prototypes, dtype=torch.float64))
    elif problem.k > _MOST_SELECTED:
        _many_neighbours(problem)
    else:
        switches = (_sizing.override.as_if_large, torch.are_deterministic_algorithms_enabled())
        by_products, chunks, size = _plan(problem.shape, is_double, stream[0], backward, *switches)
        workspace = queries.new_empty(size)
        if by_products:
            _by_products(problem, chunks, workspace)
        else:
            for chunk in chunks:
                C.gpu_direct(is_double, stream, problem, chunk, workspace)


def scale_in_place(gradients: Sequence[Tensor], upstream: Tensor) -> None:
    """For contiguous gradients."""
    sizes = gradients[0].numel(), gradients[1].numel()
    C.gpu_scale_gradients(upstream.dtype is torch.float64, stream_of(upstream), dense(upstream), gradients, *sizes)


def means(problem: Means) -> list[Tensor]:
    """Returns one over each class's count, for backward."""
    _, _, _, episodes, rows, classes, dimensions, out = problem
    shares, scratch, copies = out.new_empty(episodes, classes), None, 0
    is_large = rows > _MOST_SCANNED_ROWS or _sizing.override.as_if_large
    if is_large and episodes and not torch.are_deterministic_algorithms_enabled():
        size = episodes * (classes + 1) * (dimensions + 1)
        # More copies shorten the queues of atomic adds, but must all be cleared and read.
        copies = max(1, min(rows // (1024 * classes), (1 << 20) // size, 16))
        scratch = out.new_empty(copies * size, dtype=torch.float64)
    C.gpu_means(out.dtype is torch.float64, stream_of(out), problem, shares, scratch, copies)
    return [shares]


def means_backward(problem: Means, kept: Sequence[Tensor]) -> None:
    (shares,) = kept
    C.gpu_means_backward(shares.dtype is torch.float64, stream_of(shares), problem, dense(shares))
