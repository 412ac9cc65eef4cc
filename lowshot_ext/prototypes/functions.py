"""The prototype ops' autograd Functions. Under `create_graph=True` they differentiate the torch backend.

After the op's own arguments each takes the backend, "native" or "triton". Some then take
`will_backward`, because a Function cannot see whether it was applied under `no_grad`.
"""

from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import require_kernel
from lowshot_ext._derivatives import differentiable_gradients, scaled, shaped_like
from lowshot_ext._validation import as_dtype
from lowshot_ext.prototypes import episodes, native, torch_backend
from lowshot_ext.prototypes.episodes import Scale


def _kernels(op: str, backend: str, tensor: Tensor) -> Any:
    require_kernel(op, backend, tensor)
    if backend == "native":
        return native
    from lowshot_ext.prototypes import triton_backend

    return triton_backend


def _save(ctx: Any, queries: Tensor, prototypes: Tensor, scale: Scale, *others: Tensor) -> None:
    is_tensor = isinstance(scale, Tensor)
    ctx.scale = None if is_tensor else scale
    ctx.save_for_backward(queries, prototypes, scale if is_tensor else None, *others)


def _restore(ctx: Any) -> tuple[Tensor, Tensor, Scale, list[Tensor]]:
    queries, prototypes, scale, *others = ctx.saved_tensors
    return queries, prototypes, ctx.scale if scale is None else scale, others


def _for_inputs(
    gradients: Any, queries: Tensor, prototypes: Tensor, scale: Scale
) -> tuple[Tensor, Tensor, Tensor | None]:
    by_scale = gradients[2].sum().to(scale).view(scale.shape) if isinstance(scale, Tensor) else None
    return shaped_like(gradients[0], queries), shaped_like(gradients[1], prototypes), by_scale


class ClassPrototypesFunction(torch.autograd.Function):
    """`class_prototypes` on a kernel: `apply(x, labels, num_classes)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor, num_classes: int, backend: str = "native") -> Tensor:
        rows, labels, ctx.classes = episodes.labelled_rows(x, labels, num_classes)
        ctx.kernels, ctx.shape, ctx.dtype = _kernels("class_prototypes", backend, x), x.shape, x.dtype
        ctx.save_for_backward(labels)
        return ctx.kernels.means(rows, labels, ctx.classes)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        (labels,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            # The op is linear, so any point gives its gradient.
            point = upstream[0].new_zeros(*labels.shape, ctx.shape[-1]).requires_grad_()
            (gradient,) = differentiable_gradients(
                lambda x: torch_backend.means(x, labels, ctx.classes), upstream[0], point
            )
        else:
            gradient = ctx.kernels.means_backward(upstream[0], labels)
        gradient = gradient if gradient.shape == ctx.shape else gradient.sum_to_size(ctx.shape)
        return as_dtype(gradient, ctx.dtype), None, None, None


def _scores_forward(
    ctx: Any, op: str, queries: Tensor, prototypes: Tensor, scale: Scale, backend: str, will_backward: bool
) -> Tensor:
    aligned = episodes.episodes(queries, prototypes)
    ctx.kernels, ctx.normalise = _kernels(op, backend, queries), op == "prototype_log_softmax"
    ctx.were_aligned = aligned[0] is queries and aligned[1] is prototypes
    keep = will_backward and any(ctx.needs_input_grad)
    out, distances = ctx.kernels.scores(*aligned, *episodes.split_scale(scale, aligned[0]), ctx.normalise, keep)
    _save(ctx, queries, prototypes, scale, distances)
    return out


class _ScoresFunction(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        queries, prototypes, scale, (distances,) = _restore(ctx)
        if torch.is_grad_enabled():

            def reference(queries: Tensor, prototypes: Tensor, scale: Scale) -> Tensor:
                return torch_backend.scores(*episodes.episodes(queries, prototypes), scale, ctx.normalise)

            return *differentiable_gradients(reference, upstream[0], queries, prototypes, scale), None, None
        aligned = (
            (queries, prototypes) if ctx.were_aligned else episodes.realign(queries, prototypes, distances.shape[:-2])
        )
        scales = episodes.split_scale(scale, aligned[0])
        gradients = ctx.kernels.scores_backward(*aligned, *scales, ctx.normalise, distances, upstream[0])
        if ctx.were_aligned and scales[0] is None:
            return gradients[0], gradients[1], None, None, None
        return *_for_inputs(gradients, queries, prototypes, scale), None, None


class PrototypeLogitsFunction(_ScoresFunction):
    """`prototype_logits` on a kernel: `apply(queries, prototypes, scale)`."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        prototypes: Tensor,
        scale: Scale = 1.0,
        backend: str = "native",
        will_backward: bool = True,
    ) -> Tensor:
        return _scores_forward(ctx, "prototype_logits", queries, prototypes, scale, backend, will_backward)


class PrototypeLogSoftmaxFunction(_ScoresFunction):
    """`prototype_log_softmax` on a kernel: `apply(queries, prototypes, scale)`."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        prototypes: Tensor,
        scale: Scale = 1.0,
        backend: str = "native",
        will_backward: bool = True,
    ) -> Tensor:
        return _scores_forward(ctx, "prototype_log_softmax", queries, prototypes, scale, backend, will_backward)


class PrototypeCrossEntropyFunction(torch.autograd.Function):
    """`prototype_cross_entropy` on a kernel: `apply(queries, prototypes, target, scale, reduction)`."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        prototypes: Tensor,
        target: Tensor,
        scale: Scale = 1.0,
        reduction: str = "mean",
        backend: str = "native",
        will_backward: bool = True,
    ) -> Tensor:
        rows, centres, full_target = episodes.episodes_and_target(queries, prototypes, target, reduction)
        ctx.kernels = _kernels("prototype_cross_entropy", backend, queries)
        ctx.reduction, ctx.batch = reduction, rows.shape[:-2]
        arguments = (rows, centres, *episodes.split_scale(scale, rows), full_target, reduction)
        early: Any = ()
        # One number scales the gradients of a reduced loss, so they are formed while the distances are at hand.
        if will_backward and reduction != "none" and any(ctx.needs_input_grad):
            loss, *early = ctx.kernels.loss_and_gradients(*arguments)
        else:
            loss = ctx.kernels.loss(*arguments)
        _save(ctx, queries, prototypes, scale, target, full_target, *early)
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        queries, prototypes, scale, (target, full_target, *early) = _restore(ctx)
        # Learned soft targets are rare, and their gradient is a Q x C array anyway.
        if torch.is_grad_enabled() or ctx.needs_input_grad[2]:

            def reference(queries: Tensor, prototypes: Tensor, target: Tensor, scale: Scale) -> Tensor:
                checked = episodes.episodes_and_target(queries, prototypes, target, ctx.reduction)
                return torch_backend.loss(*checked, scale, ctx.reduction)

            return (
                *differentiable_gradients(reference, upstream[0], queries, prototypes, target, scale),
                None,
                None,
                None,
            )
        if early:
            gradients = scaled(early, upstream[0])
        else:
            aligned = episodes.realign(queries, prototypes, ctx.batch)
            scales = episodes.split_scale(scale, aligned[0])
            gradients = ctx.kernels.loss_backward(*aligned, *scales, full_target, upstream[0])
        by_query, by_prototype, by_scale = _for_inputs(gradients, queries, prototypes, scale)
        return by_query, by_prototype, None, by_scale, None, None, None


class PrototypeTopkFunction(torch.autograd.Function):
    """`prototype_topk` on a kernel: `apply(queries, prototypes, k)`."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, prototypes: Tensor, k: int, backend: str = "native"
    ) -> tuple[Tensor, Tensor]:
        checked = episodes.episodes_and_k(queries, prototypes, k)
        ctx.kernels = _kernels("prototype_topk", backend, queries)
        distances, nearest = ctx.kernels.topk(*checked)
        ctx.save_for_backward(queries, prototypes, nearest)
        ctx.mark_non_differentiable(nearest)
        return distances, nearest

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        queries, prototypes, nearest = ctx.saved_tensors
        if torch.is_grad_enabled():

            def reference(queries: Tensor, prototypes: Tensor) -> Tensor:
                return torch_backend.distances_to(*episodes.episodes(queries, prototypes), nearest)

            return *differentiable_gradients(reference, upstream[0], queries, prototypes), None, None
        aligned = episodes.realign(queries, prototypes, nearest.shape[:-2])
        return *_for_inputs(ctx.kernels.topk_backward(*aligned, nearest, upstream[0]), queries, prototypes, 1.0), None
