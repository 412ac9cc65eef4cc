"""The prototype ops' autograd Functions. Under `create_graph=True` they differentiate the torch backend.

After the op's own arguments each takes the backend, "native". Some then take `will_backward`,
because a Function cannot see whether it was applied under `no_grad`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import require_kernel
from lowshot_ext._derivatives import differentiable_gradients, may_overwrite_saved, needs_reference, shaped_like
from lowshot_ext._validation import as_dtype
from lowshot_ext.ops.prototypes import arguments, native, torch_backend
from lowshot_ext.ops.prototypes.arguments import Scale


def _save(ctx: Any, queries: Tensor, prototypes: Tensor, scale: Scale, *others: Tensor | None) -> None:
    is_tensor = type(scale) is not float and isinstance(scale, Tensor)
    ctx.scale = None if is_tensor else scale
    ctx.save_for_backward(queries, prototypes, scale if is_tensor else None, *others)


def _restore(ctx: Any) -> tuple[Tensor, Tensor, Scale, list[Tensor]]:
    queries, prototypes, scale, *others = ctx.saved_tensors
    return queries, prototypes, ctx.scale if scale is None else scale, others


def _for_inputs(
    gradients: Sequence[Tensor], were_aligned: bool, queries: Tensor, prototypes: Tensor, scale: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    by_scale = gradients[2].to(scale).view(scale.shape) if len(gradients) > 2 else None
    if were_aligned:
        return gradients[0], gradients[1], by_scale
    return shaped_like(gradients[0], queries), shaped_like(gradients[1], prototypes), by_scale


class ClassPrototypesFunction(torch.autograd.Function):
    """`class_prototypes` on a kernel: `apply(x, labels, num_classes)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor, num_classes: int, backend: str = "native") -> Tensor:
        rows, labels, ctx.classes = arguments.labelled_rows(x, labels, num_classes)
        require_kernel("class_prototypes", backend, x)
        ctx.shape, ctx.dtype = x.shape, x.dtype
        means, *kept = native.means(rows, labels, ctx.classes)
        ctx.save_for_backward(labels, *kept)
        return means

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        labels, *kept = ctx.saved_tensors
        if needs_reference(upstream[0]):
            # The op is linear, so any point gives its gradient.
            point = labels.new_zeros(*labels.shape, ctx.shape[-1], dtype=upstream[0].dtype, requires_grad=True)
            (gradient,) = differentiable_gradients(
                lambda x: torch_backend.means(x, labels, ctx.classes), upstream[0], point
            )
        else:
            gradient = native.means_backward(upstream[0], labels, kept)
        gradient = gradient if gradient.shape == ctx.shape else gradient.sum_to_size(ctx.shape)
        return as_dtype(gradient, ctx.dtype), None, None, None


def _scores_forward(
    ctx: Any, op: str, queries: Tensor, prototypes: Tensor, scale: Scale, backend: str, will_backward: bool
) -> Tensor:
    aligned = arguments.episodes(queries, prototypes)
    require_kernel(op, backend, queries)
    ctx.normalise = op == "prototype_log_softmax"
    ctx.were_aligned = aligned[0] is queries and aligned[1] is prototypes
    keep = will_backward and any(ctx.needs_input_grad)
    out, *distances = native.scores(*aligned, *arguments.split_scale(scale, aligned[0]), ctx.normalise, keep)
    _save(ctx, queries, prototypes, scale, *distances)
    return out


class _ScoresFunction(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        queries, prototypes, scale, (distances,) = _restore(ctx)
        if needs_reference(upstream[0]):

            def reference(queries: Tensor, prototypes: Tensor, scale: Scale) -> Tensor:
                return torch_backend.scores(*arguments.episodes(queries, prototypes), scale, ctx.normalise)

            return *differentiable_gradients(reference, upstream[0], queries, prototypes, scale), None, None
        aligned = (
            (queries, prototypes) if ctx.were_aligned else arguments.realign(queries, prototypes, distances.shape[:-2])
        )
        scales = arguments.split_scale(scale, aligned[0])
        gradients = native.scores_backward(*aligned, *scales, ctx.normalise, distances, upstream[0])
        return *_for_inputs(gradients, ctx.were_aligned, queries, prototypes, scale), None, None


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
    """`prototype_cross_entropy` on a kernel: `apply(queries, prototypes, target, scale, reduction)`.

    After the backend and `will_backward` come `weight`, `ignore_index` and `label_smoothing`.
    """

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
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        rows, centres, full_target = arguments.episodes_and_target(queries, prototypes, target)
        options = arguments.loss_options(centres, weight, ignore_index, label_smoothing, reduction)
        require_kernel("prototype_cross_entropy", backend, queries)
        ctx.options, ctx.were_aligned = options[1:], rows is queries and centres is prototypes
        # One number scales the gradients of a reduced loss, so they are formed while the distances are at hand.
        early = will_backward and reduction != "none" and any(ctx.needs_input_grad)
        scale_tensor, number = arguments.split_scale(scale, rows)
        loss, *gradients = native.loss(rows, centres, scale_tensor, number, full_target, *options, early)
        _save(ctx, queries, prototypes, scale, target, weight, None if early else full_target, *gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        queries, prototypes, scale, (target, weight, full_target, *gradients) = _restore(ctx)
        # Learned soft targets and class weights are rare, and the gradient of the first is a Q x C array anyway.
        if needs_reference(upstream[0]) or ctx.needs_input_grad[2] or (weight is not None and weight.requires_grad):

            def reference(queries: Tensor, prototypes: Tensor, target: Tensor, scale: Scale, weight: Any) -> Tensor:
                checked = arguments.episodes_and_target(queries, prototypes, target)
                return torch_backend.loss(*checked, scale, arguments.loss_options(checked[1], weight, *ctx.options))

            found = differentiable_gradients(reference, upstream[0], queries, prototypes, target, scale, weight)
            return *found[:4], None, None, None, found[4], None, None
        if not gradients:
            rows, centres = arguments.realign(queries, prototypes, upstream[0].shape[:-1])
            ignored, smoothing, _ = ctx.options
            targets = (full_target, None if weight is None else as_dtype(weight, rows.dtype), ignored, smoothing)
            scale_tensor, number = arguments.split_scale(scale, rows)
            gradients = native.loss_backward(rows, centres, scale_tensor, number, *targets, upstream[0])
        elif may_overwrite_saved():
            gradients = [gradient.contiguous() for gradient in gradients]  # A saved-tensor hook may have changed them.
            native.RUNNERS[queries.is_cpu].scale_in_place(gradients, upstream[0])
        else:
            gradients = [gradient * upstream[0] for gradient in gradients]
        by_query, by_prototype, by_scale = _for_inputs(gradients, ctx.were_aligned, queries, prototypes, scale)
        return by_query, by_prototype, None, by_scale, None, None, None, None, None, None


class PrototypeTopkFunction(torch.autograd.Function):
    """`prototype_topk` on a kernel: `apply(queries, prototypes, k)`."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, prototypes: Tensor, k: int, backend: str = "native"
    ) -> tuple[Tensor, Tensor]:
        checked = arguments.episodes_and_k(queries, prototypes, k)
        require_kernel("prototype_topk", backend, queries)
        distances, nearest = native.topk(*checked)
        ctx.save_for_backward(queries, prototypes, nearest)
        ctx.mark_non_differentiable(nearest)
        return distances, nearest

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        queries, prototypes, nearest = ctx.saved_tensors
        # The GPU's kernel adds atomically, in no fixed order.
        if needs_reference(upstream[0]) or (queries.is_cuda and torch.are_deterministic_algorithms_enabled()):

            def reference(queries: Tensor, prototypes: Tensor) -> Tensor:
                return torch_backend.distances_to(*arguments.episodes(queries, prototypes), nearest)

            return *differentiable_gradients(reference, upstream[0], queries, prototypes), None, None
        gradients = native.topk_backward(
            *arguments.realign(queries, prototypes, nearest.shape[:-2]), nearest, upstream[0]
        )
        return *_for_inputs(gradients, False, queries, prototypes, None), None
