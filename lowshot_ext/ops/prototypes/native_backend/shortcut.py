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
from lowshot_ext.ops.prototypes.native_backend import RUNNERS
from lowshot_ext.ops.prototypes.native_backend.problem import (
    CROSS_ENTROPY,
    LOG_SOFTMAX,
    LOGITS,
    Problem,
    Shape,
    Targets,
    shape_of,
)

_MAX_REMEMBERED = 1024
# Larger inputs gain nothing, and their gradients should be open to checkpointing and offloading.
_MAX_VALUES = 1 << 23
_shapes: dict[tuple[Any, ...], Shape | None] = {}


def _checked_shape(op: str, backend: Any, queries: Tensor, prototypes: Tensor, scale: Any, target: Any) -> Shape | None:
    """What `ready_shape` returns, found by the full checks."""
    if choose_backend(op, backend, queries, prototypes) != "native":
        return None
    require_kernel(op, "native", queries)
    given = (queries, prototypes) if target is None else (queries, prototypes, target)
    prepared = arguments.for_scores(*given) if target is None else arguments.for_loss(*given)
    if any(dense(after) is not before for before, after in zip(given, prepared, strict=True)):
        return None
    if type(scale) is not float and (scale.dim() or scale.to(queries) is not scale or scale.is_neg()):
        return None
    is_small = queries.numel() > 0 and queries.numel() + prototypes.numel() <= _MAX_VALUES
    return shape_of(queries, prototypes) if is_small else None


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
        if len(_shapes) >= _MAX_REMEMBERED:
            _shapes.clear()
        _shapes[kind] = shape
    return shape


class _Loss(torch.autograd.Function):
    """A reduced loss. It saves what `PrototypeCrossEntropyFunction` does, but holds its gradients itself."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, prototypes: Tensor, target: Tensor, scale: Any, shape: Shape, options: Any
    ) -> Tensor:
        ignore_index, label_smoothing, reduction = options
        scale_tensor, scale_number = (None, scale) if type(scale) is float else (scale, 1.0)
        labels, probabilities = (target, None) if target.dtype is torch.int64 else (None, target)
        targets = Targets(labels, probabilities, None, ignore_index, label_smoothing, reduction == "mean")
        loss = queries.new_empty(())
        gradients = (empty_like(queries), empty_like(prototypes), None if scale_tensor is None else empty_like(scale))
        problem = Problem(
            CROSS_ENTROPY,
            shape,
            queries,
            prototypes,
            scale_tensor,
            scale_number,
            targets,
            total=loss,
            gradients=gradients,
        )
        RUNNERS[queries.is_cpu].run(problem)
        ctx.save_for_backward(queries, prototypes, scale_tensor, target, None, None)
        ctx.scale_number = scale_number
        ctx.options = options
        ctx.gradients = gradients
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        gradients = ctx.gradients
        is_target_learned = ctx.needs_input_grad[2]
        # With the gradients gone, the public Function raises torch's usual error about a second backward.
        if is_grad_enabled() or gradients is None or is_target_learned:
            return functions.PrototypeCrossEntropyFunction.backward(ctx, upstream)
        if _is_transformed(upstream) or graph_is_kept():
            gradients = [None if gradient is None else gradient * upstream for gradient in gradients]
        else:
            ctx.gradients = None
            RUNNERS[upstream.is_cpu].scale_in_place(gradients, upstream)
        query_gradient, prototype_gradient, scale_gradient = gradients
        return query_gradient, prototype_gradient, None, scale_gradient, None, None


class _Scores(torch.autograd.Function):
    """Logits or their log-softmax. It saves what the public Functions for those do."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, prototypes: Tensor, scale: Any, shape: Shape, normalise: bool) -> Tensor:
        scale_tensor, scale_number = (None, scale) if type(scale) is float else (scale, 1.0)
        _, _, classes, _ = shape
        out = queries.new_empty((*queries.shape[:-1], classes))
        distances = empty_like(out)
        head = LOG_SOFTMAX if normalise else LOGITS
        problem = Problem(head, shape, queries, prototypes, scale_tensor, scale_number, out=out, distances=distances)
        RUNNERS[queries.is_cpu].run(problem)
        ctx.save_for_backward(queries, prototypes, scale_tensor, distances)
        ctx.scale_number = scale_number
        ctx.normalise = normalise
        ctx.were_aligned = True
        ctx.shape = shape
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if is_grad_enabled() or _is_transformed(upstream) or upstream.is_neg():
            return functions.PrototypeLogitsFunction.backward(ctx, upstream)
        queries, prototypes, scale, distances = ctx.saved_tensors
        # A saved-tensor hook may have given these back in another layout.
        queries = queries.contiguous()
        prototypes = prototypes.contiguous()
        gradients = (empty_like(queries), empty_like(prototypes), None if scale is None else empty_like(scale))
        problem = Problem(
            LOG_SOFTMAX if ctx.normalise else LOGITS,
            ctx.shape,
            queries,
            prototypes,
            scale,
            ctx.scale_number,
            distances=distances.contiguous(),
            upstream=upstream.contiguous(),
            gradients=gradients,
        )
        RUNNERS[queries.is_cpu].run(problem)
        return *gradients, None, None


def _is_transformed(upstream: Tensor) -> bool:
    """Whether backward is being vectorised, compiled or recorded."""
    return is_compiling() or in_func_transform() or is_legacy_batched(upstream) or dispatch_mode_count() > 0


loss = unchecked_apply(_Loss)
scores = unchecked_apply(_Scores)
