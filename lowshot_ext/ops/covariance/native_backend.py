"""Calls the compiled covariance kernels. csrc/covariance/problem.h describes the arrays."""

import math
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import C, dense, dense_or_none, new_workspace, prefer_huge_pages, where_to_run
from lowshot_ext._precision import product


def _distance_outputs(
    left: Tensor, _mask: Any, chosen: Tensor | None, right: Tensor, _right_mask: Any, _chosen: Any, rank: int, *_: Any
) -> tuple[Tensor, Tensor]:
    sets, left_rows, dimensions = left.shape
    pairs = sets if chosen is None else chosen.shape[0]
    return left.new_empty(pairs), left.new_empty(pairs, rank, dimensions + left_rows + right.shape[1])


def _side(data: Tensor, mask: Tensor | None, chosen: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None, int]:
    return dense(data), dense_or_none(mask), dense_or_none(chosen), data.shape[0]


@kernel(_distance_outputs)
def distance_forward(
    left: Tensor,
    left_mask: Tensor | None,
    left_chosen: Tensor | None,
    right: Tensor,
    right_mask: Tensor | None,
    right_chosen: Tensor | None,
    rank: int,
    left_is_matrix: bool,
    matrix_noise: float,
) -> tuple[Tensor, Tensor]:
    """Each pair's distance, and the factors of its gradient: for each axis, the axis and then each side's weights."""
    values, factors = _distance_outputs(left, left_mask, left_chosen, right, right_mask, right_chosen, rank)
    pairs = values.shape[0]
    _, left_rows, dimensions = left.shape
    shape = (left_rows, right.shape[1], dimensions, rank, left_is_matrix)
    where = where_to_run(left)
    workspace = new_workspace(C.covariance_workspace(shape=shape, pairs=pairs, where=where), left)
    C.covariance_forward(
        is_double=left.dtype is torch.float64,
        shape=shape,
        left=_side(left, left_mask, left_chosen),
        right=_side(right, right_mask, right_chosen),
        pairs=pairs,
        matrix_noise=matrix_noise,
        values=values,
        factors=factors,
        workspace=workspace,
        where=where,
    )
    return values, factors


def _distance_gradient(
    factors: Tensor, _upstream: Any, _chosen: Any, sets: int, left_rows: int, right_rows: int, for_left: bool
) -> Tensor:
    dimensions = factors.shape[2] - left_rows - right_rows
    return factors.new_empty(sets, left_rows if for_left else right_rows, dimensions)


@kernel(_distance_gradient)
def distance_backward(
    factors: Tensor, upstream: Tensor, chosen: Tensor | None, sets: int, left_rows: int, right_rows: int, for_left: bool
) -> Tensor:
    """The gradient of one side, summed over the pairs that share a set."""
    gradient = _distance_gradient(factors, upstream, chosen, sets, left_rows, right_rows, for_left)
    pairs, rank, _ = factors.shape
    left_is_matrix = False  # The factors have the same form either way.
    sorted_index, order = (None, None) if chosen is None else dense(chosen).sort(stable=True)
    C.covariance_backward(
        is_double=factors.dtype is torch.float64,
        shape=(left_rows, right_rows, gradient.shape[2], rank, left_is_matrix),
        for_left=for_left,
        factors=dense(factors),
        upstream=dense(upstream),
        sorted_index=sorted_index,
        order=order,
        pairs=pairs,
        sets=sets,
        gradient=prefer_huge_pages(gradient),
        where=where_to_run(factors),
    )
    return gradient


def distance_backward_in_torch(
    factors: Tensor, upstream: Tensor, chosen: Tensor | None, sets: int, left_rows: int, right_rows: int, for_left: bool
) -> Tensor:
    """`distance_backward` for a batch of upstream gradients, which a kernel cannot read."""
    dimensions = factors.shape[2] - left_rows - right_rows
    axes, left_weights, right_weights = factors.split([dimensions, left_rows, right_rows], 2)
    weights = left_weights if for_left else right_weights
    per_pair = product(weights.mT, axes) * upstream[:, None, None]
    if chosen is None:
        return per_pair
    return factors.new_zeros(sets, *per_pair.shape[1:]).index_add(0, chosen.clamp(0, sets - 1), per_pair)


def matrix_outputs(rows: Tensor, _mask: Any, batch: list[int]) -> tuple[Tensor, Tensor]:
    """Allocates what `matrix_forward` returns, here and in Triton."""
    _, count, dimensions = rows.shape
    return rows.new_empty(*batch, dimensions, dimensions), rows.new_empty(*batch, count, dimensions)


def matrix_gradient(centred: Tensor, *_: Any) -> Tensor:
    """Allocates what `matrix_backward` returns, here and in Triton."""
    return centred.new_empty(centred.shape)


@kernel(matrix_outputs)
def matrix_forward(rows: Tensor, mask: Tensor | None, batch: list[int]) -> tuple[Tensor, Tensor]:
    """Each set's covariance, and rows z with z' z as that covariance. Masked rows of z are zero."""
    out, centred = matrix_outputs(rows, mask, batch)
    is_double = rows.dtype is torch.float64
    sets = (*rows.shape, torch.get_num_threads())
    workspace = new_workspace(C.matrix_workspace(is_double=is_double, sets=sets, backward=False), rows)
    C.matrix_forward(
        is_double=is_double,
        sets=sets,
        data=dense(rows),
        mask=dense_or_none(mask),
        centred=prefer_huge_pages(centred),
        out=prefer_huge_pages(out),
        workspace=workspace,
    )
    return out, centred


@kernel(matrix_gradient)
def matrix_backward(centred: Tensor, mask: Tensor | None, upstream: Tensor) -> Tensor:
    """The rows' gradient, from the centred rows that `matrix_forward` returned."""
    gradient = matrix_gradient(centred)
    *batch, rows, dimensions = centred.shape
    is_double = centred.dtype is torch.float64
    sets = (math.prod(batch), rows, dimensions, torch.get_num_threads())
    workspace = new_workspace(C.matrix_workspace(is_double=is_double, sets=sets, backward=True), centred)
    C.matrix_backward(
        is_double=is_double,
        sets=sets,
        centred=dense(centred),
        mask=dense_or_none(mask),
        upstream=dense(upstream),
        out=prefer_huge_pages(gradient),
        workspace=workspace,
    )
    return gradient
