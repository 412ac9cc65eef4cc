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
from lowshot_ext.ops.prototypes.native_backend.problem import LOGITS, TOPK, Means, Problem, Shape

# A cell is a pair, or a value of an operand, and takes up to 12 bytes. So a chunk uses under 4% of the GPU's memory.
_MEMORY_PER_CELL = 320
_MAX_CELLS = 1 << 28
_MAX_SUM_LENGTH = 1024  # Tensor cores truncate as they add, so longer sums would drift.
_SPLIT_PLANES = 3  # A float32 product is three products of float16 halves, laid end to end.
_MAX_K = 32  # Beyond this, a pass for each neighbour loses to torch.topk.

# What the products cost on an H100, counted in the differences that could be taken in the same time.
_COST_OF_LAUNCHES = 3e8
_COST_PER_QUERY = 8000
_COST_PER_QUERY_VALUE = 35
_COST_PER_PROTOTYPE_VALUE = 55
_MIN_BUSY_DIMENSIONS = 64  # With fewer, the differences leave lanes idle and take no less time.
_MIN_PRODUCT_DIMENSIONS = 16

# Class means of many rows are added atomically. More copies of the sums shorten the queues, but must all be read.
_MAX_SCANNED_ROWS = 512
_MIN_CLASS_ROWS_PER_COPY = 1024
_MAX_COPIED_VALUES = 1 << 20
_MAX_COPIES = 16

# `SplitStep` in csrc/prototypes/gpu/launchers.h.
_OPERANDS, _HEAD, _QUERY_GRADIENT, _PROTOTYPE_GRADIENT = range(4)


class Chunk(NamedTuple):
    """Whole episodes, or some queries of one."""

    first_episode: int
    episodes: int
    first_query: int
    queries: int


class _Plan(NamedTuple):
    by_products: bool
    chunks: list[Chunk]
    workspace_size: int  # in values of the problem's type, since allocating another type takes longer


def _are_products_quicker(shape: Shape) -> bool:
    """Whether matrix products beat plain differences, despite more launches and a pass over both operands."""
    episodes, queries, classes, dimensions = shape
    differences = episodes * queries * classes * max(dimensions, _MIN_BUSY_DIMENSIONS)
    query_cost = _COST_PER_QUERY_VALUE * dimensions + _COST_PER_QUERY
    prototype_cost = _COST_PER_PROTOTYPE_VALUE * dimensions
    cost_of_passes = episodes * (queries * query_cost + classes * prototype_cost)
    return dimensions >= _MIN_PRODUCT_DIMENSIONS and differences > max(_COST_OF_LAUNCHES, cost_of_passes)


def _max_cells(device: int) -> int:
    """The most cells in a chunk. Large chunks beat those that fit the L2 cache, as launches cost more than traffic."""
    return min(_MAX_CELLS, torch.cuda.get_device_properties(device).total_memory // _MEMORY_PER_CELL)


def _chunks(shape: Shape, operand_width: int, device: int) -> list[Chunk]:
    """Cuts a problem into chunks that fit in memory. Each query and prototype takes `operand_width` more values."""
    episodes, queries, classes, _ = shape
    max_cells = _max_cells(device)
    query_cells = queries * (classes + operand_width)
    episodes_per_chunk = max_cells // (query_cells + 2 * classes * operand_width)
    if episodes_per_chunk:
        firsts = range(0, episodes, episodes_per_chunk)
        return [Chunk(first, min(episodes_per_chunk, episodes - first), 0, queries) for first in firsts]
    queries_per_chunk = ceil_div(queries, ceil_div(query_cells, max_cells))
    return [
        Chunk(episode, 1, first, min(queries_per_chunk, queries - first))
        for episode in range(episodes)
        for first in range(0, queries, queries_per_chunk)
    ]


@functools.lru_cache(256)
def _plan(shape: Shape, is_double: bool, device: int, backward: bool, as_if_large: bool, deterministic: bool) -> _Plan:
    """Chooses differences or products for a problem, and finds its chunks and the size of their workspace."""
    _, _, _, dimensions = shape
    # The products' close pairs add to the gradients atomically.
    by_products = (as_if_large or _are_products_quicker(shape)) and not (deterministic and backward)
    chunks = _chunks(shape, dimensions if by_products else 0, device)
    measure = C.gpu_split_workspace if by_products else C.gpu_direct_workspace
    workspace_bytes = max(
        measure(is_double=is_double, shape=shape, chunk=chunk, with_gradients=backward)
        for chunk in (chunks[0], chunks[-1])
    )
    dtype = torch.float64 if is_double else torch.float32
    return _Plan(by_products, chunks, workspace_bytes // dtype.itemsize)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b) if a.dtype is torch.float64 else product_of_halves(a, b)


def _multiply_in_pieces(a: Tensor, b: Tensor, max_length: int) -> Tensor:
    """a @ b for split operands. Only the last third of each sum can drift, so that is added in short pieces."""
    depth = a.shape[2]
    small_terms = depth // _SPLIT_PLANES * (_SPLIT_PLANES - 1)
    first_end = small_terms + max_length
    if first_end >= depth or a.dtype is torch.float64:
        return _multiply(a, b)
    total = _multiply(a[:, :, :first_end], b[:, :first_end])
    for start in range(first_end, depth, max_length):
        total += _multiply(a[:, :, start : start + max_length], b[:, start : start + max_length])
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


def _run_by_products(problem: Problem, chunks: Sequence[Chunk], workspace: Tensor) -> None:
    """Fills the results by matrix products. Each array is freed once used, so that the next can take its memory."""
    _, _, classes, dimensions = problem.shape
    is_double = problem.queries.dtype is torch.float64
    stream = stream_of(workspace)
    planes = 1 if is_double else _SPLIT_PLANES
    stored_dtype = torch.float64 if is_double else torch.float16
    width = round_up(dimensions, C.gpu_split_alignment)
    padded_classes = round_up(classes, C.gpu_split_alignment)
    weighted_width = round_up(dimensions + 1, C.gpu_split_alignment)
    backward = problem.gradients is not None
    needs_distances = not (backward and problem.distances is not None)

    def new_if(wanted: bool, *shape: int) -> Any:
        return workspace.new_empty(shape, dtype=stored_dtype) if wanted else None

    def run_step(step: int, **arrays: Tensor | None) -> None:
        C.gpu_split(
            is_double=is_double,
            stream=stream,
            step=step,
            problem=problem,
            chunk=chunk,
            arrays=(*_SplitArrays(**arrays), width, padded_classes, weighted_width, pieces, piece_rows),
            workspace=workspace,
        )

    for chunk in chunks:
        episodes = chunk.episodes
        pieces = ceil_div(chunk.queries, _MAX_SUM_LENGTH)
        piece_rows = ceil_div(chunk.queries, pieces)
        if chunk.first_query == 0:
            prototypes = new_if(needs_distances, episodes, padded_classes, planes * width)
            stacked_prototypes = new_if(backward, episodes, planes * padded_classes, width)
        queries = new_if(needs_distances, episodes, chunk.queries, planes * width)
        run_step(_OPERANDS, queries=queries, prototypes=prototypes, stacked_prototypes=stacked_prototypes)
        products = _multiply_in_pieces(queries, prototypes.mT, _MAX_SUM_LENGTH) if needs_distances else None
        del queries
        weights = new_if(backward, episodes, pieces * piece_rows, planes * padded_classes)
        run_step(_HEAD, products=products, weights=weights)
        del products
        if not backward:
            continue
        # No cancellation follows this product, so it can bear more drift than the distances.
        query_pulls = _multiply_in_pieces(weights, stacked_prototypes, 2 * _MAX_SUM_LENGTH)
        weighted_queries = new_if(backward, episodes * pieces, piece_rows * planes, weighted_width)
        run_step(_QUERY_GRADIENT, query_pulls=query_pulls, weighted_queries=weighted_queries)
        del query_pulls
        weights = weights.view(episodes * pieces, -1, padded_classes)
        run_step(_PROTOTYPE_GRADIENT, class_pulls=_multiply(weights.mT, weighted_queries))
        del weights, weighted_queries


def _topk_by_torch(problem: Problem) -> None:
    """Finds each chunk's distances, and leaves the selection to torch."""
    episodes, queries, classes, dimensions = problem.shape
    assert problem.out is not None
    assert problem.nearest is not None
    all_queries = problem.queries.view(episodes, queries, dimensions)
    all_prototypes = problem.prototypes.view(episodes, classes, dimensions)
    out = problem.out.view(episodes, queries, problem.k)
    nearest = problem.nearest.view(episodes, queries, problem.k)
    for chunk in _chunks(problem.shape, 0, problem.queries.get_device()):
        in_episodes = slice(chunk.first_episode, chunk.first_episode + chunk.episodes)
        rows = (in_episodes, slice(chunk.first_query, chunk.first_query + chunk.queries))
        shape = (chunk.episodes, chunk.queries, classes, dimensions)
        distances = out.new_empty(chunk.episodes, chunk.queries, classes)
        run(Problem(LOGITS, shape, all_queries[rows], all_prototypes[in_episodes], scale_number=-1.0, out=distances))
        torch.topk(distances, problem.k, largest=False, out=(out[rows], nearest[rows]))


def run(problem: Problem) -> None:
    """Fills the problem's results."""
    queries = problem.queries
    backward = problem.gradients is not None
    is_double = queries.dtype is torch.float64
    stream = stream_of(queries)
    if problem.head == TOPK and backward:
        class_sums = torch.empty_like(problem.prototypes, dtype=torch.float64)
        C.gpu_topk_gradients(is_double=is_double, stream=stream, problem=problem, class_sums=class_sums)
        return
    if problem.k > _MAX_K:
        _topk_by_torch(problem)
        return
    device, _ = stream
    deterministic = torch.are_deterministic_algorithms_enabled()
    plan = _plan(problem.shape, is_double, device, backward, _sizing.override.as_if_large, deterministic)
    workspace = queries.new_empty(plan.workspace_size)
    if plan.by_products:
        _run_by_products(problem, plan.chunks, workspace)
    else:
        for chunk in plan.chunks:
            C.gpu_direct(is_double=is_double, stream=stream, problem=problem, chunk=chunk, workspace=workspace)


def scale_in_place(gradients: Sequence[Tensor], upstream: Tensor) -> None:
    """Multiplies a reduced loss's contiguous gradients by its upstream gradient, which is one number."""
    C.gpu_scale_gradients(
        is_double=upstream.dtype is torch.float64,
        stream=stream_of(upstream),
        factor=dense(upstream),
        gradients=gradients,
        query_values=gradients[0].numel(),
        prototype_values=gradients[1].numel(),
    )


def means(problem: Means) -> list[Tensor]:
    """Fills the class means, and returns 1 / count of each class, for backward."""
    out = problem.out
    inverse_counts = out.new_empty(problem.episodes, problem.classes)
    scratch = None
    copies = 0
    is_large = problem.rows > _MAX_SCANNED_ROWS or _sizing.override.as_if_large
    if is_large and problem.episodes and not torch.are_deterministic_algorithms_enabled():
        copy_size = problem.episodes * (problem.classes + 1) * (problem.dimensions + 1)
        useful_copies = problem.rows // (_MIN_CLASS_ROWS_PER_COPY * problem.classes)
        copies = max(1, min(useful_copies, _MAX_COPIED_VALUES // copy_size, _MAX_COPIES))
        scratch = out.new_empty(copies * copy_size, dtype=torch.float64)
    C.gpu_means(
        is_double=out.dtype is torch.float64,
        stream=stream_of(out),
        problem=problem,
        shares=inverse_counts,
        scratch=scratch,
        copies=copies,
    )
    return [inverse_counts]


def means_backward(problem: Means, from_forward: Sequence[Tensor]) -> None:
    (inverse_counts,) = from_forward
    is_double = inverse_counts.dtype is torch.float64
    C.gpu_means_backward(
        is_double=is_double, stream=stream_of(inverse_counts), problem=problem, shares=dense(inverse_counts)
    )
