"""A short way to the kernels for inputs that need no preparing.

For an episode, Python costs more than the arithmetic, and each call on the way counts. A training loop
passes the same kinds of tensors at every step, so the checks are made once for each kind and remembered.
Anything unusual, in forward or in backward, goes to the public Functions.
"""

from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch.compiler import is_compiling

from lowshot_ext._backends import choose_backend, is_settled, require_kernel
from lowshot_ext._native import dense
from lowshot_ext._torch_compat import (
    dispatch_mode_count,
    graph_is_kept,
    in_func_transform,
    is_jit_tracing,
    is_legacy_batched,
    unchecked_apply,
)
from lowshot_ext.ops.prototypes import arguments, functions
from lowshot_ext.ops.prototypes.native import RUNNERS
from lowshot_ext.ops.prototypes.problem import CROSS_ENTROPY, LOG_SOFTMAX, LOGITS, Problem, Shape, operands

_MOST_REMEMBERED = 1024
# Larger inputs gain nothing, and their gradients should be open to checkpointing and offloading.
_MOST_VALUES = 1 << 23
_shapes: dict[tuple[Any, ...], Shape | None] = {}


def _checked_shape(op: str, backend: Any, queries: Tensor, prototypes: Tensor, scale: Any, target: Any) -> Shape | None:
    if choose_backend(op, backend, queries, prototypes) != "native":
        return None
    require_kernel(op, "native", queries)
    given = (queries, prototypes) if target is None else (queries, prototypes, target)
    checked = arguments.episodes(*given) if target is None else arguments.episodes_and_target(*given)
    if any(ours is not theirs or dense(ours) is not ours for ours, theirs in zip(checked, given, strict=True)):
        return None
    if type(scale) is not float and (scale.dim() or scale.to(queries) is not scale or scale.is_neg()):
        return None
    is_small = queries.numel() > 0 and queries.numel() + prototypes.numel() <= _MOST_VALUES
    return operands(queries, prototypes)[0] if is_small else None


def ready_shape(op: str, backend: str, queries: Any, prototypes: Any, scale: Any, target: Any = None) -> Shape | None:
    """The problem's shape, if a kernel can take these as they are."""
    if is_compiling() or in_func_transform() or is_jit_tracing() or dispatch_mode_count():
        return None
    try:
        # One flat expression is much quicker than a helper for each tensor.
        kind = (
            op, backend, type(scale) is float or (scale.shape, scale.dtype, scale.device, scale.is_neg()),
            type(queries), queries.shape, queries.dtype, queries.device, queries.is_contiguous(), queries.is_neg(),
            type(prototypes), prototypes.shape, prototypes.dtype, prototypes.device, prototypes.is_contiguous(),
            prototypes.is_neg(),
            target is None or (target.shape, target.dtype, target.device, target.is_contiguous(), target.is_neg()),
        )  # fmt: skip
        return _shapes[kind]
    except KeyError:
        pass
    except (AttributeError, RuntimeError, TypeError):  # The full checks will name what is wrong.
        return None
    shape = _checked_shape(op, backend, queries, prototypes, scale, target)
    if backend != "auto" or is_settled(op, queries):
        if len(_shapes) >= _MOST_REMEMBERED:
            _shapes.clear()
        _shapes[kind] = shape
    return shape


class _Loss(torch.autograd.Function):
    """A reduced loss. It saves what `PrototypeCrossEntropyFunction` does, but holds its gradients itself."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, prototypes: Tensor, target: Tensor, scale: Any, shape: Shape, options: Any
    ) -> Tensor:
        ignored, smoothing, reduction = ctx.options = options
        number, scale = (scale, None) if type(scale) is float else (1.0, scale)
        ctx.scale = number
        ctx.save_for_backward(queries, prototypes, scale, target, None, None)
        labels, soft = (target, None) if target.dtype is torch.int64 else (None, target)
        targets = (labels, soft, None, ignored, smoothing, reduction == "mean")
        gradients = ctx.gradients = (
            empty_like(queries),
            empty_like(prototypes),
            None if scale is None else empty_like(scale),
        )
        loss = queries.new_empty(())
        problem = Problem(
            CROSS_ENTROPY, shape, queries, prototypes, scale, number, targets, total=loss, gradients=gradients
        )
        RUNNERS[queries.is_cpu].run(problem)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        gradients = ctx.gradients
        # With the gradients gone, the public Function raises torch's usual error about a second backward.
        if is_grad_enabled() or gradients is None or ctx.needs_input_grad[2]:
            return functions.PrototypeCrossEntropyFunction.backward(ctx, upstream)
        if _is_watched(upstream) or graph_is_kept():
            gradients = [None if gradient is None else gradient * upstream for gradient in gradients]
        else:
            ctx.gradients = None
            RUNNERS[upstream.is_cpu].scale_in_place(gradients, upstream)
        return gradients[0], gradients[1], None, gradients[2], None, None


class _Scores(torch.autograd.Function):
    """Logits or their log-softmax. It saves what the public Functions for those do."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, prototypes: Tensor, scale: Any, shape: Shape, normalise: bool) -> Tensor:
        number, scale = (scale, None) if type(scale) is float else (1.0, scale)
        ctx.scale, ctx.normalise, ctx.were_aligned, ctx.shape = number, normalise, True, shape
        out = queries.new_empty((*queries.shape[:-1], shape[2]))
        distances = empty_like(out)
        ctx.save_for_backward(queries, prototypes, scale, distances)
        given = (LOG_SOFTMAX if normalise else LOGITS, shape, queries, prototypes, scale, number)
        RUNNERS[queries.is_cpu].run(Problem(*given, None, 0, out, distances))
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if is_grad_enabled() or _is_watched(upstream) or upstream.is_neg():
            return functions.PrototypeLogitsFunction.backward(ctx, upstream)
        queries, prototypes, scale, distances = ctx.saved_tensors
        # A saved-tensor hook may have given these back in another layout.
        queries, prototypes, distances = queries.contiguous(), prototypes.contiguous(), distances.contiguous()
        gradients = empty_like(queries), empty_like(prototypes), None if scale is None else empty_like(scale)
        given = (LOG_SOFTMAX if ctx.normalise else LOGITS, ctx.shape, queries, prototypes, scale, ctx.scale)
        RUNNERS[queries.is_cpu].run(
            Problem(*given, None, 0, None, distances, None, None, upstream.contiguous(), gradients)
        )
        return *gradients, None, None


def _is_watched(upstream: Tensor) -> bool:
    """Whether backward is being vectorised, compiled or recorded."""
    return is_compiling() or in_func_transform() or is_legacy_batched(upstream) or dispatch_mode_count() > 0


loss, scores = unchecked_apply(_Loss), unchecked_apply(_Scores)
