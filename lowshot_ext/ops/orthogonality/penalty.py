"""The penalty of one convolution, or of several in one kernel call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import Backend, choose_backend, require_kernel
from lowshot_ext._derivatives import differentiable_gradients, needs_reference
from lowshot_ext.ops.orthogonality import native, torch_backend
from lowshot_ext.ops.orthogonality.geometry import PerAxis, Settings, describe, layer_shapes


def _in_torch(weights: Sequence[Tensor], shapes: list[int], scale_free: bool) -> Tensor:
    layers = zip(weights, layer_shapes(shapes), strict=True)
    return torch.stack([torch_backend.penalty(weight, shape, scale_free) for weight, shape in layers])


def _kernels(backend: str) -> Any:
    if backend == "native":
        return native
    from lowshot_ext.ops.orthogonality import triton_backend

    return triton_backend


def _forward(ctx: Any, settings: Any, backend: str, will_backward: bool, weights: Any, scale_free: bool) -> Tensor:
    is_alone = isinstance(settings, tuple) and not isinstance(settings[-1], tuple)
    ctx.shapes = describe(weights, [settings] if is_alone else settings)
    require_kernel("orthogonality_penalty", backend, weights[0])
    ctx.backend, ctx.scale_free, ctx.count = backend, scale_free, len(weights)
    with_gradients = will_backward and any(ctx.needs_input_grad)
    values, *kept = _kernels(backend).forward(weights, ctx.shapes, scale_free, with_gradients, is_alone)
    ctx.save_for_backward(*weights, *kept)
    return values


class _PenaltyFunction(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        saved = ctx.saved_tensors
        weights, kept = saved[: ctx.count], saved[ctx.count :]
        if not needs_reference(upstream[0]):
            return None, None, None, *_kernels(ctx.backend).backward(weights, ctx.shapes, kept, upstream[0])

        def reference(*weights: Tensor) -> Tensor:
            return _in_torch(weights, ctx.shapes, ctx.scale_free)

        return None, None, None, *differentiable_gradients(reference, upstream[0].reshape(-1), *weights)


class OrthogonalityPenaltyFunction(_PenaltyFunction):
    """Squared penalties [L] on a kernel: `apply([(stride, dilation, groups), ...], backend, will_backward, *weights)`.

    For one weight, the settings may be given without a list, and the result is then a scalar.
    If `will_backward`, forward forms the gradients too, from products that would be large to keep.
    """

    @staticmethod
    def forward(ctx: Any, settings: Any, backend: str, will_backward: bool, *weights: Tensor) -> Tensor:
        return _forward(ctx, settings, backend, will_backward, weights, scale_free=False)


class ScaleFreePenaltyFunction(_PenaltyFunction):
    """The scale-free penalties on a kernel. It takes the arguments of `OrthogonalityPenaltyFunction`."""

    @staticmethod
    def forward(ctx: Any, settings: Any, backend: str, will_backward: bool, *weights: Tensor) -> Tensor:
        return _forward(ctx, settings, backend, will_backward, weights, scale_free=True)


def _root(squares: Tensor, weights: Sequence[Tensor], scale_free: bool) -> Tensor:
    """The square root, with value and gradient 0 where only rounding is left: its direction means nothing."""
    noise = (8 * torch.finfo(squares.dtype).eps) ** 2
    if scale_free:
        zero = squares <= noise
    else:
        zero = squares <= torch.stack([squares.new_full((), weight.shape[0] * noise) for weight in weights])
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def _on_kernel(settings: Any, backend: str, weights: Sequence[Tensor], scale_free: bool) -> Tensor:
    function = ScaleFreePenaltyFunction if scale_free else OrthogonalityPenaltyFunction
    return function.apply(settings, backend, torch.is_grad_enabled(), *weights)


def penalties(
    weights: Sequence[Tensor], settings: Sequence[Settings], squared: bool, scale_free: bool, backend: Backend
) -> Tensor:
    """[L] penalties, for weights on one device."""
    chosen = choose_backend("orthogonality_penalty", backend, *weights)
    if chosen == "torch":
        squares = _in_torch(weights, describe(weights, settings), scale_free)
    else:
        squares = _on_kernel(settings, chosen, weights, scale_free)
    return squares if squared else _root(squares, weights, scale_free)


def orthogonality_penalty(
    weight: Tensor,
    stride: PerAxis = 1,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
    squared: bool = True,
    scale_free: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """How far a convolution is from orthogonal: 0 exactly when all its singular values are 1.

    With A the convolution's matrix under circular padding, this is |A A' - I|_F^2 per output
    position, less the least value that a layer of this shape can reach.

    Args:
        weight: [N, C / groups, *kernel] with 1 to 3 kernel axes. Pass a transposed convolution's as it is.
        stride: one integer, or one per axis.
        dilation: likewise.
        groups: as in the convolution.
        squared: False gives the square root, whose gradient at 0 is 0.
        scale_free: True gives 1 - mean(s^2)^2 / mean(s^4) of the singular values s. That lies in [0, 1) at any
            width, ignores the weight's scale, and is 0 exactly when all singular values are equal.
        backend: "auto", "native" on the CPU, "triton" on a GPU, or "torch".

    Returns:
        A scalar.
    """
    if squared and (chosen := choose_backend("orthogonality_penalty", backend, weight)) != "torch":
        return _on_kernel((stride, dilation, groups), chosen, (weight,), scale_free)
    return penalties((weight,), ((stride, dilation, groups),), squared, scale_free, backend).sum()
