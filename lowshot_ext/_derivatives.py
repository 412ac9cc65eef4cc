"""Helps the ops' backward passes. A higher derivative is right or raises, and is never silently zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._torch_compat import func_derivative_order, graph_is_kept, in_forward_mode, is_batched_gradient
from lowshot_ext._validation import as_dtype

_NO_SECOND_DERIVATIVE = "lowshot's covariance distances and ky_fan_norm have no second derivative"


class _RaiseIfDifferentiated(torch.autograd.Function):
    """Passes a gradient through, tied to what it depends on, and raises if it is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        raise RuntimeError(_NO_SECOND_DERIVATIVE)


def is_differentiated(first: Tensor, second: Tensor) -> bool:
    """Whether autograd, in either mode, must see an op on these."""
    tracked = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
    return tracked or in_forward_mode()


def refuse_second_derivative(gradient: Tensor, *sources: Tensor) -> Tensor:
    """Returns `gradient`, which raises if it is differentiated. Call it in a backward pass."""
    # There, grad mode is on only under `create_graph=True`.
    return _RaiseIfDifferentiated.apply(gradient, *sources) if torch.is_grad_enabled() else gradient


class _FirstOrderOnly(torch.autograd.Function):
    """The Function behind `first_order_only`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, partner: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return refuse_second_derivative(upstream[0], *ctx.saved_tensors), None


def _backward_can_raise() -> bool:
    """False in a traced or compiled graph, which cannot hold a Function that raises."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def first_order_only(tensor: Tensor, partner: Tensor) -> Tensor:
    """The identity, except that its gradient cannot be differentiated by `tensor` or `partner`."""
    if torch.compiler.is_compiling() and func_derivative_order() > 1:
        raise RuntimeError(_NO_SECOND_DERIVATIVE)
    return _FirstOrderOnly.apply(tensor, partner) if _backward_can_raise() else tensor


def first_order_result(value: Tensor) -> Tensor:
    """The identity, except that its second derivative is NaN in graphs where `first_order_only` could not raise."""
    if _backward_can_raise():
        return value
    # At zero, |z|^1.5 has value 0 and slope 0, but no curvature.
    return value + (value - value.detach()).abs().pow(1.5)


def needs_reference(upstream: Tensor) -> bool:
    """Whether a backward pass must be made of torch's own ops: it is being differentiated, or vectorised."""
    return torch.is_grad_enabled() or is_batched_gradient(upstream)


def differentiable_gradients(reference: Callable[..., Tensor], upstream: Tensor, *inputs: Any) -> tuple[Any, ...]:
    """A backward pass through `reference(*inputs)`, with a graph of its own under `create_graph=True`.

    Returns a gradient for each input, which is None unless that is a tensor that requires one.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views make these partial derivatives even when one input was computed from another.
        wanted = {i: x.view_as(x) for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
        result = reference(*(wanted.get(i, x) for i, x in enumerate(inputs)))
    gradients = torch.autograd.grad(result, list(wanted.values()), upstream, create_graph=create_graph)
    by_position = dict(zip(wanted, gradients, strict=True))
    return tuple(by_position.get(i) for i in range(len(inputs)))


def may_overwrite_saved() -> bool:
    """Whether nothing will read a Function's saved tensors after this backward pass."""
    return not (torch.compiler.is_compiling() or graph_is_kept())


def shaped_like(gradient: Tensor, source: Tensor) -> Tensor:
    """Returns `gradient` in the shape and type of `source`, by summing over the axes that were broadcast."""
    if gradient.shape != source.shape:
        gradient = gradient.sum_to_size(source.shape)
    return as_dtype(gradient, source.dtype)
