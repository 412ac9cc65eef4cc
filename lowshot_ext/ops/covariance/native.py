"""Calls the compiled covariance kernels. csrc/covariance/problem.h describes the arrays."""

import math
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import C, dense, dense_or_none, large, run_beside, workspace
from lowshot_ext._precision import product


def _forward_outputs(
    left: Tensor, _mask: Any, chosen: Tensor | None, right: Tensor, _right_mask: Any, _chosen: Any, rank: int, *_: Any
) -> tuple[Tensor, Tensor]:
    sets, rows, dimensions = left.shape
    pairs = sets if chosen is None else chosen.shape[0]
    return left.new_empty(pairs), left.new_empty(pairs, rank, dimensions + rows + right.shape[1])


@kernel(_forward_outputs)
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
    """Each pair's distance, and the factors of its gradient."""
    values, factors = _forward_outputs(left, None, left_chosen, right, None, None, rank)
    pairs = values.shape[0]
    shape = (left.shape[1], right.shape[1], left.shape[2], rank, left_is_matrix)
    sides = [
        (dense(data), dense_or_none(mask), dense_or_none(chosen), data.shape[0])
        for data, mask, chosen in ((left, left_mask, left_chosen), (right, right_mask, right_chosen))
    ]
    scratch = workspace(run_beside(left, C.covariance_workspace, shape, pairs), left)
    is_double = left.dtype == torch.float64
    run_beside(left, C.covariance_forward, is_double, shape, *sides, pairs, matrix_noise, values, factors, scratch)
    return values, factors


def _backward_outputs(
    factors: Tensor, _upstream: Any, _chosen: Any, sets: int, left_rows: int, right_rows: int, for_left: bool
) -> Tensor:
    return factors.new_empty(sets, left_rows if for_left else right_rows, factors.shape[2] - left_rows - right_rows)


@kernel(_backward_outputs)
def distance_backward(
    factors: Tensor, upstream: Tensor, chosen: Tensor | None, sets: int, left_rows: int, right_rows: int, for_left: bool
) -> Tensor:
    """The gradient of one side, summed over the pairs that share a set."""
    gradient = large(_backward_outputs(factors, None, None, sets, left_rows, right_rows, for_left))
    pairs, rank, _ = factors.shape
    shape = (left_rows, right_rows, gradient.shape[2], rank, False)
    by_set = (None, None) if chosen is None else dense(chosen).sort(stable=True)
    arrays = (dense(factors), dense(upstream), *by_set)
    is_double = factors.dtype == torch.float64
    run_beside(factors, C.covariance_backward, is_double, shape, for_left, *arrays, pairs, sets, gradient)
    return gradient


def distance_backward_in_torch(
    factors: Tensor, upstream: Tensor, chosen: Tensor | None, sets: int, left_rows: int, right_rows: int, for_left: bool
) -> Tensor:
    """`distance_backward` for a batch of upstream gradients, which a kernel cannot read."""
    axes, *weights = factors.split([factors.shape[2] - left_rows - right_rows, left_rows, right_rows], 2)
    by_pair = product(weights[0 if for_left else 1].mT, axes) * upstream[:, None, None]
    if chosen is None:
        return by_pair
    return factors.new_zeros(sets, *by_pair.shape[1:]).index_add(0, chosen.clamp(0, sets - 1), by_pair)


def matrix_outputs(rows: Tensor, _mask: Any, batch: list[int]) -> tuple[Tensor, Tensor]:
    return rows.new_empty(*batch, rows.shape[2], rows.shape[2]), rows.new_empty(*batch, *rows.shape[1:])


@kernel(matrix_outputs)
def matrix_forward(rows: Tensor, mask: Tensor | None, batch: list[int]) -> tuple[Tensor, Tensor]:
    """Each set's covariance, and rows z with z' z as that covariance. Masked rows of z are zero."""
    out, centred = matrix_outputs(rows, None, batch)
    is_double, sets = rows.dtype == torch.float64, (*rows.shape, torch.get_num_threads())
    scratch = workspace(C.matrix_workspace(is_double, sets, False), rows)
    C.matrix_forward(is_double, sets, dense(rows), dense_or_none(mask), large(centred), large(out), scratch)
    return out, centred


@kernel(lambda centred, *_: centred.new_empty(centred.shape))
def matrix_backward(centred: Tensor, mask: Tensor | None, upstream: Tensor) -> Tensor:
    gradient = large(centred.new_empty(centred.shape))
    *batch, rows, dimensions = centred.shape
    is_double, sets = centred.dtype == torch.float64, (math.prod(batch), rows, dimensions, torch.get_num_threads())
    scratch = workspace(C.matrix_workspace(is_double, sets, True), centred)
    C.matrix_backward(is_double, sets, dense(centred), dense_or_none(mask), dense(upstream), gradient, scratch)
    return gradient
