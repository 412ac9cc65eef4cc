"""Checks the covariance ops' arguments and brings them to the one form that backends take."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowshot_ext import _validation as check

MAX_ROWS = 2**30
MAX_DIMENSIONS = 2**20
MAX_EIGENPROBLEM_SIZE = 16_384


class Side(NamedTuple):
    """Sets of rows, or square matrices, with their leading axes flattened into one."""

    data: Tensor  # [sets, rows, D]
    mask: Tensor | None  # [sets, rows]
    batch: tuple[int, ...]  # the leading shape that became `sets`
    chosen: Tensor | None = None  # the set of each pair; None when pair p uses set p


class Pairs(NamedTuple):
    """Pairs whose left side is a set of rows or a matrix, and whose right side is a set of rows."""

    left: Side
    right: Side
    rank: int  # m, but at most D
    left_is_matrix: bool
    matrix_noise: float  # eigenvalues below this fraction of a given matrix's size are its rounding
    batch: tuple[int, ...]  # the shape of the result


def _row_sets(name: str, rows: Tensor, mask_name: str, mask: Tensor | None, dtype: torch.dtype) -> Side:
    """Checks sets of rows [..., n, D] and their mask, and flattens their leading axes."""
    *leading, count, dimensions = rows.shape
    if not (0 < count <= MAX_ROWS and 0 < dimensions <= MAX_DIMENSIONS):
        raise ValueError(
            f"{name} must have 1 to {MAX_ROWS} rows of 1 to {MAX_DIMENSIONS} dimensions, got {count} x {dimensions}"
        )
    batch = tuple(leading)
    if mask is not None:
        check.check_tensor(mask_name, mask, rows)
        if mask.dtype != torch.bool:
            raise TypeError(f"{mask_name} must be a bool tensor, True for the rows that count, got {mask.dtype}")
        if mask.dim() == 0 or mask.shape[-1] != count:
            raise ValueError(f"{mask_name} must have shape [..., {count}] to match {name}, got {tuple(mask.shape)}")
        batch = check.broadcast(name, batch, mask_name, mask.shape[:-1])
        mask = check.as_batch(mask, batch, 1)
    return Side(check.as_batch(check.as_dtype(rows, dtype), batch, 2), mask, batch)


def _matrices(name: str, matrices: Tensor, dtype: torch.dtype) -> Side:
    if matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"{name} must be square, [..., D, D], got {tuple(matrices.shape)}")
    return _row_sets(name, matrices, "", None, dtype)


def _broadcast(side: Side, batch: tuple[int, ...]) -> Side:
    """The side with its sets repeated to the shape `batch`. They are repeated by index, so no data is copied."""
    if side.batch == batch:
        return side
    sets = torch.arange(side.data.shape[0], device=side.data.device).view(side.batch)
    return Side(side.data, side.mask, side.batch, check.as_batch(sets, batch, 0))


def _matrix_noise(dtype: torch.dtype) -> float:
    """The fraction of a given matrix's size below which an eigenvalue comes from the rounding of its entries."""
    # torch.compile(dynamic=True) makes a module's float constants symbolic, and then fails to pass one to two kernels.
    return 2.0**-46 if dtype == torch.float64 else 2.0**-21


def _checked_pairs(left: Side, right: Side, m: int, batch: tuple[int, ...], matrices: Tensor | None = None) -> Pairs:
    """Joins two sides, after checking the size of their eigenproblem. `matrices` is the left one, if it is not rows."""
    _, left_rows, dimensions = left.data.shape
    if dimensions > MAX_EIGENPROBLEM_SIZE and left_rows + right.data.shape[1] > MAX_EIGENPROBLEM_SIZE:
        raise ValueError(
            f"either the rows of a pair or their {dimensions} dimensions must be at most {MAX_EIGENPROBLEM_SIZE}"
        )
    rank = min(check.positive_int("m", m), dimensions)
    noise = 0.0 if matrices is None else _matrix_noise(matrices.dtype)
    return Pairs(left, right, rank, matrices is not None, noise, batch)


def _chosen_by_pairs(name: str, side: Side, pairs: Tensor, column: int) -> Side:
    """The side with each pair's set taken from a column of `pairs`."""
    if len(side.batch) != 1:
        raise ValueError(f"with pairs, {name} must have exactly one leading axis, got {side.batch}")
    check.check_range(f"pairs[:, {column}], which indexes {name},", pairs[:, column], side.batch[0])
    return Side(side.data, side.mask, side.batch, pairs[:, column].long())


def for_covariance(x: Tensor, mask: Tensor | None) -> Side:
    """The checked arguments of `covariance`."""
    check.check_real("x", x, "[..., n, D]", 2)
    return _row_sets("x", x, "mask", mask, check.working_dtype(x))


def for_norm(a: Tensor, m: int) -> Pairs:
    """The checked arguments of `ky_fan_norm`, as the distance from each matrix to a set of no rows."""
    check.check_real("a", a, "[..., D, D]", 2)
    left = _matrices("a", a, check.working_dtype(a))
    no_rows = left.data.new_empty(left.data.shape[0], 0, a.shape[-1])
    return _checked_pairs(left, Side(no_rows, None, left.batch), m, left.batch, a)


def for_distance(x: Tensor, y: Tensor, m: int, x_mask: Tensor | None, y_mask: Tensor | None) -> Pairs:
    """The checked arguments of `covariance_distance`."""
    check.check_real("x", x, "[..., n, D]", 2)
    check.check_real("y", y, "[..., k, D]", 2, x)
    check.check_same_width("x", x, "y", y)
    dtype = check.working_dtype(x, y)
    left = _row_sets("x", x, "x_mask", x_mask, dtype)
    right = _row_sets("y", y, "y_mask", y_mask, dtype)
    batch = check.broadcast("x", left.batch, "y", right.batch)
    return _checked_pairs(_broadcast(left, batch), _broadcast(right, batch), m, batch)


def for_distance_to(cov: Tensor, y: Tensor, m: int, pairs: Tensor | None, y_mask: Tensor | None) -> Pairs:
    """The checked arguments of `covariance_distance_to`."""
    check.check_real("cov", cov, "[..., D, D]", 2)
    check.check_real("y", y, "[..., k, D]", 2, cov)
    dtype = check.working_dtype(cov, y)
    left = _matrices("cov", cov, dtype)
    right = _row_sets("y", y, "y_mask", y_mask, dtype)
    check.check_same_width("cov", cov, "y", y)
    if pairs is None:
        batch = check.broadcast("cov", left.batch, "y", right.batch)
        return _checked_pairs(_broadcast(left, batch), _broadcast(right, batch), m, batch, cov)

    check.check_integers("pairs", pairs, cov)
    if pairs.dim() != 2 or pairs.shape[1] != 2:
        raise ValueError(f"pairs must have shape [P, 2], got {tuple(pairs.shape)}")
    return _checked_pairs(
        _chosen_by_pairs("cov", left, pairs, 0), _chosen_by_pairs("y", right, pairs, 1), m, (pairs.shape[0],), cov
    )
