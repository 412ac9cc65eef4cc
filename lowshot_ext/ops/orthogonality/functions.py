"""The penalty's autograd Functions. One call covers any number of layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import kernels_for
from lowshot_ext._derivatives import differentiable_gradients, needs_reference
from lowshot_ext.ops.orthogonality import arguments, torch_backend


def _forward(
    ctx: Any, settings: Any, backend: str, will_backward: bool, weights: Sequence[Tensor], scale_free: bool
) -> Tensor:
    is_one_layer = len(weights) == 1 and len(settings) != 1  # Its settings were given bare, and not in a list.
    ctx.shapes = arguments.describe(weights, [settings] if is_one_layer else settings)
    ctx.kernels = kernels_for("orthogonality_penalty", backend, weights[0])
    ctx.scale_free = scale_free
    ctx.layer_count = len(weights)
    with_gradients = will_backward and any(ctx.needs_input_grad)
    values, *for_backward = ctx.kernels.forward(weights, ctx.shapes, scale_free, with_gradients, is_one_layer)
    ctx.save_for_backward(*weights, *for_backward)
    return values


class _PenaltyFunction(torch.autograd.Function):
    """The backward pass that both forms share."""

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        """Called by autograd. Under `create_graph=True` it differentiates the torch backend.

        Args:
            ctx: the context that `forward` filled.
            upstream: the gradient of the result, [L] or a scalar.

        Returns:
            None for the first three arguments, and then each weight's gradient.
        """
        saved = ctx.saved_tensors
        weights = saved[: ctx.layer_count]
        if needs_reference(upstream[0]):

            def reference(*weights: Tensor) -> Tensor:
                return torch_backend.penalties(weights, ctx.shapes, ctx.scale_free)

            gradients = differentiable_gradients(reference, upstream[0].reshape(-1), *weights)
        else:
            gradients = ctx.kernels.backward(weights, ctx.shapes, saved[ctx.layer_count :], upstream[0])
        return None, None, None, *gradients


class OrthogonalityPenaltyFunction(_PenaltyFunction):
    """`orthogonality_penalty` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

    @staticmethod
    def forward(ctx: Any, settings: Any, backend: str, will_backward: bool, *weights: Tensor) -> Tensor:
        """The squared penalty of each of L convolutions.

        Args:
            ctx: autograd's context, which `apply` supplies.
            settings: a list with a tuple (stride, dilation, groups) for each weight, or one weight's tuple alone.
            backend: "native" on the CPU, or "triton" on a GPU.
            will_backward: pass `torch.is_grad_enabled()`, which a Function cannot see. If True, the gradients are
                formed now, from products that would be large to keep.
            weights: each [N, C / groups, *kernel], all on one device.

        Returns:
            [L], or a scalar if `settings` is one tuple.
        """
        return _forward(ctx, settings, backend, will_backward, weights, scale_free=False)


class ScaleFreePenaltyFunction(_PenaltyFunction):
    """The scale-free penalty on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

    @staticmethod
    def forward(ctx: Any, settings: Any, backend: str, will_backward: bool, *weights: Tensor) -> Tensor:
        """1 - mean(s^2)^2 / mean(s^4) over the singular values s of each of L convolutions.

        Args:
            ctx: autograd's context, which `apply` supplies.
            settings: a list with a tuple (stride, dilation, groups) for each weight, or one weight's tuple alone.
            backend: "native" on the CPU, or "triton" on a GPU.
            will_backward: as for `OrthogonalityPenaltyFunction`.
            weights: each [N, C / groups, *kernel], all on one device.

        Returns:
            [L], or a scalar if `settings` is one tuple.
        """
        return _forward(ctx, settings, backend, will_backward, weights, scale_free=True)
