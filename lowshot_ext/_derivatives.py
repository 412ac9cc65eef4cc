"""Keeps higher derivatives honest: they are right or they raise, and are never silently zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._validation import as_dtype


class _Refuse(torch.autograd.Function):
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
        raise RuntimeError("lowshot's covariance distances and ky_fan_norm have no second derivative")


def is_differentiated(first: Tensor, second: Tensor) -> bool:
    """Whether autograd, in either mode, must see an op on these."""
    tracked = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
    return tracked or torch.autograd.forward_ad._current_level >= 0


def refuse_second_derivative(gradient: Tensor, *sources: Tensor) -> Tensor:
    """For use in a backward pass, where grad mode is on only under `create_graph=True`."""
    return _Refuse.apply(gradient, *sources) if torch.is_grad_enabled() else gradient


class _FirstOrderOnly(torch.autograd.Function):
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


def first_order_only(tensor: Tensor, partner: Tensor) -> Tensor:
    """The identity, except that its gradient cannot be differentiated by `tensor` or `partner`."""
    # Compiled graphs refuse a second backward by themselves, unless torch.func inlines it.
    if torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
        return tensor
    return _FirstOrderOnly.apply(tensor, partner)


def differentiable_gradients(reference: Callable[..., Tensor], upstream: Tensor, *inputs: Any) -> tuple[Any, ...]:
    """A backward pass through `reference(*inputs)`, with a graph of its own under `create_graph=True`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views make these partial derivatives even when one input was computed from another.
        wanted = {i: x.view_as(x) for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
        result = reference(*(wanted.get(i, x) for i, x in enumerate(inputs)))
    found = torch.autograd.grad(result, list(wanted.values()), upstream, create_graph=create_graph)
    by_position = dict(zip(wanted, found, strict=True))
    return tuple(by_position.get(i) for i in range(len(inputs)))


def scaled(saved: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor]:
    """Gradients that forward formed, times the upstream gradient: one number for all, or one each.

    Unless the graph is retained, nothing will read them again, so they are handed over and not copied.
    """
    shared = upstream.dim() == 0
    if torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph():
        return [gradient * (upstream if shared else upstream[i]) for i, gradient in enumerate(saved)]
    if not (upstream.is_cpu and upstream.tolist() in (1, [1] * len(saved))):
        torch._foreach_mul_(list(saved), upstream if shared else upstream.unbind())
    return saved


def shaped_like(gradient: Tensor, source: Tensor) -> Tensor:
    """Undo broadcasting and promotion for a gradient."""
    if gradient.shape != source.shape:
        gradient = gradient.sum_to_size(source.shape)
    return as_dtype(gradient, source.dtype)
