"""The penalty of one convolution, or of several in one kernel call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import Backend, choose_backend, require_kernel
from lowshot_ext._derivatives import differentiable_gradients, scaled
from lowshot_ext._validation import as_dtype, check_tensor, working_dtype
from lowshot_ext.orthogonality import native, torch_backend
from lowshot_ext.orthogonality.geometry import Geometry, PerAxis, geometry

# A convolution's stride, dilation and groups.
Settings = tuple[PerAxis, PerAxis, int]


def _geometries(weights: Sequence[Tensor], settings: Sequence[Settings]) -> list[Geometry]:
    for weight in weights[1:]:
        check_tensor("each weight", weight, weights[0])
    return [geometry(weight, *setting) for weight, setting in zip(weights, settings, strict=True)]


def _in_torch(weights: Sequence[Tensor], layouts: Sequence[Geometry]) -> Tensor:
    return torch.stack([torch_backend.penalty(*layer) for layer in zip(weights, layouts, strict=True)])


def _kernels(backend: str, weight: Tensor) -> Any:
    require_kernel("orthogonality_penalty", backend, weight)
    if backend == "native":
        return native
    from lowshot_ext.orthogonality import triton_backend

    return triton_backend


class OrthogonalityPenaltyFunction(torch.autograd.Function):
    """Squared penalties [L] on a kernel: `apply([(stride, dilation, groups), ...], backend, will_backward, *weights)`.

    For one weight, the settings may be given without a list, and the result is then a scalar.
    If `will_backward`, forward forms the gradients too, from products that would be large to keep.
    """

    @staticmethod
    def forward(ctx: Any, settings: Any, backend: str, will_backward: bool, *weights: Tensor) -> Tensor:
        is_alone = isinstance(settings, tuple) and not isinstance(settings[-1], tuple)
        settings = [settings] if is_alone else settings
        ctx.layouts = _geometries(weights, settings)
        run = _kernels(backend, weights[0]).penalties
        dtype = working_dtype(*weights)
        flat = [number for layout in ctx.layouts for number in layout]
        with_gradients = will_backward and any(ctx.needs_input_grad)
        values, *gradients = run([as_dtype(weight, dtype) for weight in weights], flat, with_gradients)
        ctx.save_for_backward(*weights, *gradients)
        return values.sum() if is_alone else values

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.layouts)
        weights, formed = saved[:count], saved[count:]
        if torch.is_grad_enabled():
            gradients = differentiable_gradients(
                lambda *ws: _in_torch(ws, ctx.layouts), upstream[0].reshape(-1), *weights
            )
        else:
            gradients = tuple(as_dtype(g, w.dtype) for g, w in zip(scaled(formed, upstream[0]), weights, strict=True))
        return None, None, None, *gradients


def _root(squares: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The square root, with value and gradient 0 where only rounding is left: its direction means nothing."""
    filters = torch.stack([squares.new_full((), weight.shape[0]) for weight in weights])
    zero = squares <= filters * (8 * torch.finfo(squares.dtype).eps) ** 2
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def penalties(weights: Sequence[Tensor], settings: Sequence[Settings], squared: bool, backend: Backend) -> Tensor:
    """[L] penalties, for weights on one device."""
    chosen = choose_backend("orthogonality_penalty", backend, *weights)
    if chosen == "torch":
        squares = _in_torch(weights, _geometries(weights, settings))
    else:
        squares = OrthogonalityPenaltyFunction.apply(settings, chosen, torch.is_grad_enabled(), *weights)
    return squares if squared else _root(squares, weights)


def orthogonality_penalty(
    weight: Tensor,
    stride: PerAxis = 1,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
    squared: bool = True,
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

    Returns:
        A scalar.
    """
    if squared and (chosen := choose_backend("orthogonality_penalty", backend, weight)) != "torch":
        return OrthogonalityPenaltyFunction.apply((stride, dilation, groups), chosen, torch.is_grad_enabled(), weight)
    return penalties((weight,), ((stride, dilation, groups),), squared, backend).sum()
