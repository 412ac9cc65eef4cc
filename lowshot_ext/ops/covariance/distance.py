"""The Ky Fan norm and the two covariance distances built on it."""

from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import Backend, choose_backend, require_kernel
from lowshot_ext._derivatives import refuse_second_derivative, shaped_like
from lowshot_ext._kernel import distinct
from lowshot_ext._torch_compat import is_batched_gradient
from lowshot_ext.ops.covariance import native, torch_backend
from lowshot_ext.ops.covariance.pairs import Pairs, lone_matrices, stored_and_rows, two_row_sets


def _forward(ctx: Any, op: str, backend: str, pairs: Pairs, *inputs: Tensor) -> Tensor:
    require_kernel(op, backend, inputs[0])
    left, right = pairs.left, pairs.right
    values, factors = native.distance_forward(
        *(left.data, left.mask, left.chosen, right.data, right.mask, right.chosen),
        *(pairs.rank, pairs.left_is_matrix, pairs.matrix_noise),
    )
    ctx.save_for_backward(factors, left.chosen, right.chosen, *inputs)
    ctx.batches, ctx.sets = (left.batch, right.batch), (left.data.shape[0], right.data.shape[0])
    ctx.rows = left.data.shape[1], right.data.shape[1]
    # A view made in here could not be changed in place by the caller.
    return values if len(pairs.batch) == 1 else values.view(pairs.batch).clone()


class _DistanceFunction(torch.autograd.Function):
    """The backward that all three share: thin products of the m saved axes, never of their derivatives."""

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        factors, left_chosen, right_chosen, *inputs = ctx.saved_tensors
        weights = upstream[0].detach() if upstream[0].requires_grad else upstream[0]
        weights, rows = weights if weights.dim() == 1 else weights.reshape(-1), ctx.rows
        run = native.distance_backward_in_torch if is_batched_gradient(upstream[0]) else native.distance_backward
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for side, (source, chosen) in enumerate(zip(inputs, (left_chosen, right_chosen), strict=False)):
            if ctx.needs_input_grad[side]:
                gradient = run(factors, weights, chosen, ctx.sets[side], rows[0], rows[1], side == 0)
                if len(ctx.batches[side]) != 1:
                    gradient = gradient.view(*ctx.batches[side], *source.shape[-2:])
                gradients[side] = refuse_second_derivative(shaped_like(gradient, source), upstream[0], *inputs)
        return tuple(gradients)


class KyFanNormFunction(_DistanceFunction):
    """`ky_fan_norm` on the native kernel: `apply(a, m)`."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, m: int = 10, backend: str = "native") -> Tensor:
        return _forward(ctx, "ky_fan_norm", backend, lone_matrices(a, m), a)


class CovarianceDistanceFunction(_DistanceFunction):
    """`covariance_distance` on the native kernel: `apply(x, y, m, x_mask, y_mask)`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor,
        m: int = 10,
        x_mask: Tensor | None = None,
        y_mask: Tensor | None = None,
        backend: str = "native",
    ) -> Tensor:
        return _forward(ctx, "covariance_distance", backend, two_row_sets(x, y, m, x_mask, y_mask), x, y)


class CovarianceDistanceToFunction(_DistanceFunction):
    """`covariance_distance_to` on the native kernel: `apply(cov, y, m, pairs, y_mask)`."""

    @staticmethod
    def forward(
        ctx: Any,
        cov: Tensor,
        y: Tensor,
        m: int = 10,
        pairs: Tensor | None = None,
        y_mask: Tensor | None = None,
        backend: str = "native",
    ) -> Tensor:
        return _forward(ctx, "covariance_distance_to", backend, stored_and_rows(cov, y, m, pairs, y_mask), cov, y)


def ky_fan_norm(a: Tensor, m: int = 10, *, backend: Backend = "auto") -> Tensor:
    """The sum of the m largest absolute eigenvalues of each symmetric matrix.

    Args:
        a: [..., D, D]. Its symmetric part is used.
        m: how many eigenvalues to sum; more than D means all.

    Returns:
        [...]
    """
    chosen = choose_backend("ky_fan_norm", backend, a)
    if chosen == "torch":
        return torch_backend.distances(lone_matrices(a, m))
    return KyFanNormFunction.apply(a, m, chosen)


def covariance_distance(
    x: Tensor,
    y: Tensor,
    m: int = 10,
    *,
    x_mask: Tensor | None = None,
    y_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`ky_fan_norm(covariance(x) - covariance(y), m)`, with no D x D matrix when n + k < D.

    Args:
        x: [..., n, D].
        y: [..., k, D]. Leading axes broadcast against those of x.
        m: how many eigenvalues to sum; more than D means all.
        x_mask: bool [..., n], True for the rows that count. Other rows may hold anything.
        y_mask: bool [..., k], likewise.

    Returns:
        [...], NaN for a pair with a non-finite value.
    """
    chosen = choose_backend("covariance_distance", backend, x, y)
    if chosen == "torch":
        return torch_backend.distances(two_row_sets(x, y, m, x_mask, y_mask))
    return CovarianceDistanceFunction.apply(x, distinct(y, x), m, x_mask, y_mask, chosen)


def covariance_distance_to(
    cov: Tensor,
    y: Tensor,
    m: int = 10,
    *,
    pairs: Tensor | None = None,
    y_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`ky_fan_norm(cov - covariance(y), m)` for covariances that were computed beforehand.

    Args:
        cov: [..., D, D], or [A, D, D] with `pairs`.
        y: [..., k, D], or [B, k, D] with `pairs`.
        m: how many eigenvalues to sum; more than D means all.
        pairs: integers [P, 2]. Row (i, j) compares cov[i] with y[j].
        y_mask: bool [..., k], True for the rows that count.

    Returns:
        [...] with leading axes broadcast, or [P] with `pairs`.
    """
    chosen = choose_backend("covariance_distance_to", backend, cov, y)
    if chosen == "torch":
        return torch_backend.distances(stored_and_rows(cov, y, m, pairs, y_mask))
    return CovarianceDistanceToFunction.apply(cov, y, m, pairs, y_mask, chosen)
