"""The covariance ops' autograd Functions."""

from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import kernels_for, require_kernel
from lowshot_ext._derivatives import differentiable_gradients, needs_reference, refuse_second_derivative, shaped_like
from lowshot_ext._torch_compat import is_batched_gradient
from lowshot_ext.ops.covariance import arguments, native_backend, torch_backend
from lowshot_ext.ops.covariance.arguments import Pairs


class CovarianceFunction(torch.autograd.Function):
    """`covariance` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None = None, backend: str = "native") -> Tensor:
        """The covariance of each set of rows, divided by their count.

        Args:
            ctx: autograd's context, which `apply` supplies.
            x: [..., n, D].
            mask: bool [..., n], True for the rows that count.
            backend: "native" on the CPU, or "triton" on a GPU.

        Returns:
            [..., D, D]
        """
        rows = arguments.for_covariance(x, mask)
        ctx.kernels = kernels_for("covariance", backend, x)
        out, centred = ctx.kernels.matrix_forward(rows.data, rows.mask, list(rows.batch))
        ctx.save_for_backward(x, mask, rows.mask, centred)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        """Called by autograd. Under `create_graph=True` it differentiates the torch backend.

        Args:
            ctx: the context that `forward` filled.
            upstream: the gradient of the result, [..., D, D].

        Returns:
            The gradient of `x`, and None for the other arguments.
        """
        x, mask, flat_mask, centred = ctx.saved_tensors
        if needs_reference(upstream[0]):

            def reference(x: Tensor) -> Tensor:
                return torch_backend.covariance(arguments.for_covariance(x, mask))

            (gradient,) = differentiable_gradients(reference, upstream[0], x)
        else:
            gradient = shaped_like(ctx.kernels.matrix_backward(centred, flat_mask, upstream[0]), x)
        return gradient, None, None


def _distance_forward(ctx: Any, op: str, backend: str, pairs: Pairs, *inputs: Tensor) -> Tensor:
    """Runs the kernel, and saves what backward needs. `inputs` are the one or two sides as the user gave them."""
    require_kernel(op, backend, inputs[0])
    left, right = pairs.left, pairs.right
    values, factors = native_backend.distance_forward(
        left.data,
        left.mask,
        left.chosen,
        right.data,
        right.mask,
        right.chosen,
        pairs.rank,
        pairs.left_is_matrix,
        pairs.matrix_noise,
    )
    ctx.save_for_backward(factors, left.chosen, right.chosen, *inputs)
    ctx.batches = (left.batch, right.batch)
    ctx.sets = (left.data.shape[0], right.data.shape[0])
    ctx.rows = (left.data.shape[1], right.data.shape[1])
    # A view made in here could not be changed in place by the caller.
    return values if len(pairs.batch) == 1 else values.view(pairs.batch).clone()


class _DistanceFunction(torch.autograd.Function):
    """The backward pass that the norm and both distances share."""

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        """Called by autograd. It multiplies the m saved eigenvectors, and never differentiates them.

        Args:
            ctx: the context that `forward` filled.
            upstream: the gradient of the result, [...].

        Returns:
            The gradient of each real-valued input that needs one, and None for the other arguments.
            Differentiating those gradients raises.
        """
        factors, left_chosen, right_chosen, *inputs = ctx.saved_tensors
        left_rows, right_rows = ctx.rows
        weights = upstream[0].detach() if upstream[0].requires_grad else upstream[0]
        if weights.dim() != 1:
            weights = weights.reshape(-1)
        is_batched = is_batched_gradient(upstream[0])
        run = native_backend.distance_backward_in_torch if is_batched else native_backend.distance_backward
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for side, source in enumerate(inputs):
            if not ctx.needs_input_grad[side]:
                continue
            for_left = side == 0
            chosen = left_chosen if for_left else right_chosen
            gradient = run(factors, weights, chosen, ctx.sets[side], left_rows, right_rows, for_left)
            if len(ctx.batches[side]) != 1:
                gradient = gradient.view(*ctx.batches[side], *source.shape[-2:])
            gradients[side] = refuse_second_derivative(shaped_like(gradient, source), upstream[0], *inputs)
        return tuple(gradients)


class KyFanNormFunction(_DistanceFunction):
    """`ky_fan_norm` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, m: int = 10, backend: str = "native") -> Tensor:
        """The sum of the m largest absolute eigenvalues of each symmetric matrix.

        Args:
            ctx: autograd's context, which `apply` supplies.
            a: [..., D, D]. Its symmetric part is used.
            m: how many eigenvalues to sum; more than D means all.
            backend: "native", which is this op's only kernel.

        Returns:
            [...]
        """
        return _distance_forward(ctx, "ky_fan_norm", backend, arguments.for_norm(a, m), a)


class CovarianceDistanceFunction(_DistanceFunction):
    """`covariance_distance` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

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
        """The Ky Fan m-norm of the difference of two sets' covariances.

        Args:
            ctx: autograd's context, which `apply` supplies.
            x: [..., n, D].
            y: [..., k, D].
            m: how many eigenvalues to sum; more than D means all.
            x_mask: bool [..., n], True for the rows that count.
            y_mask: bool [..., k], likewise.
            backend: "native", which is this op's only kernel.

        Returns:
            [...]
        """
        checked = arguments.for_distance(x, y, m, x_mask, y_mask)
        return _distance_forward(ctx, "covariance_distance", backend, checked, x, y)


class CovarianceDistanceToFunction(_DistanceFunction):
    """`covariance_distance_to` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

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
        """The Ky Fan m-norm of a stored covariance less a set's.

        Args:
            ctx: autograd's context, which `apply` supplies.
            cov: [..., D, D], or [A, D, D] with `pairs`.
            y: [..., k, D], or [B, k, D] with `pairs`.
            m: how many eigenvalues to sum; more than D means all.
            pairs: integers [P, 2]. Row (i, j) compares cov[i] with y[j].
            y_mask: bool [..., k], True for the rows that count.
            backend: "native", which is this op's only kernel.

        Returns:
            [...], or [P] with `pairs`.
        """
        checked = arguments.for_distance_to(cov, y, m, pairs, y_mask)
        return _distance_forward(ctx, "covariance_distance_to", backend, checked, cov, y)
