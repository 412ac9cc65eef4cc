"""The prototype ops' autograd Functions. Under `create_graph=True` they differentiate the torch backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import require_kernel
from lowshot_ext._derivatives import differentiable_gradients, may_overwrite_saved, needs_reference, shaped_like
from lowshot_ext._validation import as_dtype
from lowshot_ext.ops.prototypes import arguments, native_backend, torch_backend
from lowshot_ext.ops.prototypes.arguments import Scale


def _save_inputs(ctx: Any, queries: Tensor, prototypes: Tensor, scale: Scale, *others: Tensor | None) -> None:
    """Saves the inputs and any other tensors for backward. The scale may be a tensor or a number."""
    is_tensor = type(scale) is not float and isinstance(scale, Tensor)  # The first test is the quicker one.
    ctx.scale_number = None if is_tensor else scale
    ctx.save_for_backward(queries, prototypes, scale if is_tensor else None, *others)


def _saved_inputs(ctx: Any) -> tuple[Tensor, Tensor, Scale, list[Tensor]]:
    """The queries, prototypes, scale and other tensors that `_save_inputs` was given."""
    queries, prototypes, scale_tensor, *others = ctx.saved_tensors
    return queries, prototypes, ctx.scale_number if scale_tensor is None else scale_tensor, others


def _like_inputs(
    gradients: Sequence[Tensor], were_aligned: bool, queries: Tensor, prototypes: Tensor, scale: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A kernel's gradients in the shapes and types of the inputs. Inputs that `were_aligned` had them already."""
    scale_gradient = gradients[2].to(scale).view(scale.shape) if len(gradients) > 2 else None
    if were_aligned:
        return gradients[0], gradients[1], scale_gradient
    return shaped_like(gradients[0], queries), shaped_like(gradients[1], prototypes), scale_gradient


class ClassPrototypesFunction(torch.autograd.Function):
    """`class_prototypes` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor, num_classes: int, backend: str = "native") -> Tensor:
        """The mean row of each class.

        Args:
            ctx: autograd's context, which `apply` supplies.
            x: [..., n, D].
            labels: integers [..., n] in [0, num_classes).
            num_classes: C, the number of classes.
            backend: "native", which is this op's only kernel.

        Returns:
            [..., C, D]
        """
        rows, labels, classes = arguments.for_means(x, labels, num_classes)
        require_kernel("class_prototypes", backend, x)
        means, *for_backward = native_backend.means(rows, labels, classes)
        ctx.save_for_backward(labels, *for_backward)
        ctx.classes = classes
        ctx.shape = x.shape
        ctx.dtype = x.dtype
        return means

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        """Called by autograd.

        Args:
            ctx: the context that `forward` filled.
            upstream: the gradient of the result, [..., C, D].

        Returns:
            The gradient of `x`, and None for the other arguments.
        """
        labels, *from_forward = ctx.saved_tensors
        if needs_reference(upstream[0]):
            # The op is linear, so any point gives its gradient.
            point = labels.new_zeros(*labels.shape, ctx.shape[-1], dtype=upstream[0].dtype, requires_grad=True)
            gradient, _, _ = differentiable_gradients(torch_backend.means, upstream[0], point, labels, ctx.classes)
        else:
            gradient = native_backend.means_backward(upstream[0], labels, from_forward)
        if gradient.shape != ctx.shape:
            gradient = gradient.sum_to_size(ctx.shape)
        return as_dtype(gradient, ctx.dtype), None, None, None


def _scores_forward(
    ctx: Any, op: str, queries: Tensor, prototypes: Tensor, scale: Scale, backend: str, will_backward: bool
) -> Tensor:
    aligned_queries, aligned_prototypes = arguments.for_scores(queries, prototypes)
    require_kernel(op, backend, queries)
    ctx.normalise = op == "prototype_log_softmax"
    ctx.were_aligned = aligned_queries is queries and aligned_prototypes is prototypes
    keep_distances = will_backward and any(ctx.needs_input_grad)
    scale_tensor, scale_number = arguments.split_scale(scale, aligned_queries)
    out, *distances = native_backend.scores(
        aligned_queries, aligned_prototypes, scale_tensor, scale_number, ctx.normalise, keep_distances
    )
    _save_inputs(ctx, queries, prototypes, scale, *distances)
    return out


class _ScoresFunction(torch.autograd.Function):
    """The backward pass that the logits and their log-softmax share."""

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        """Called by autograd.

        Args:
            ctx: the context that `forward` filled.
            upstream: the gradient of the result, [..., Q, C].

        Returns:
            The gradients of the queries, the prototypes and a scale that is a tensor; None for the other arguments.
        """
        queries, prototypes, scale, (distances,) = _saved_inputs(ctx)
        if needs_reference(upstream[0]):

            def reference(queries: Tensor, prototypes: Tensor, scale: Scale) -> Tensor:
                return torch_backend.scores(*arguments.for_scores(queries, prototypes), scale, ctx.normalise)

            return *differentiable_gradients(reference, upstream[0], queries, prototypes, scale), None, None
        aligned_queries, aligned_prototypes = queries, prototypes
        if not ctx.were_aligned:
            aligned_queries, aligned_prototypes = arguments.align(queries, prototypes, distances.shape[:-2])
        scale_tensor, scale_number = arguments.split_scale(scale, aligned_queries)
        gradients = native_backend.scores_backward(
            aligned_queries, aligned_prototypes, scale_tensor, scale_number, ctx.normalise, distances, upstream[0]
        )
        return *_like_inputs(gradients, ctx.were_aligned, queries, prototypes, scale), None, None


class PrototypeLogitsFunction(_ScoresFunction):
    """`prototype_logits` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        prototypes: Tensor,
        scale: Scale = 1.0,
        backend: str = "native",
        will_backward: bool = True,
    ) -> Tensor:
        """`-scale` times the squared distance from each query to each prototype.

        Args:
            ctx: autograd's context, which `apply` supplies.
            queries: [..., Q, D].
            prototypes: [..., C, D].
            scale: a number, or a tensor of one element, which can be learned.
            backend: "native", which is this op's only kernel.
            will_backward: pass False under `no_grad`, which a Function cannot see, to keep nothing for backward.

        Returns:
            [..., Q, C]
        """
        return _scores_forward(ctx, "prototype_logits", queries, prototypes, scale, backend, will_backward)


class PrototypeLogSoftmaxFunction(_ScoresFunction):
    """`prototype_log_softmax` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        prototypes: Tensor,
        scale: Scale = 1.0,
        backend: str = "native",
        will_backward: bool = True,
    ) -> Tensor:
        """The log-softmax over the classes of `prototype_logits`.

        Args:
            ctx: autograd's context, which `apply` supplies.
            queries: [..., Q, D].
            prototypes: [..., C, D].
            scale: a number, or a tensor of one element, which can be learned.
            backend: "native", which is this op's only kernel.
            will_backward: pass False under `no_grad`, which a Function cannot see, to keep nothing for backward.

        Returns:
            [..., Q, C]
        """
        return _scores_forward(ctx, "prototype_log_softmax", queries, prototypes, scale, backend, will_backward)


class PrototypeCrossEntropyFunction(torch.autograd.Function):
    """`prototype_cross_entropy` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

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
        """The cross-entropy of `prototype_logits`.

        Args:
            ctx: autograd's context, which `apply` supplies.
            queries: [..., Q, D].
            prototypes: [..., C, D].
            target: class indices [..., Q], or class probabilities [..., Q, C].
            scale: a number, or a tensor of one element, which can be learned.
            reduction: "mean" or "sum" over all queries of all episodes, or "none".
            backend: "native", which is this op's only kernel.
            will_backward: pass False under `no_grad`, which a Function cannot see, to form no gradients.
            weight: [C], what each class counts for.
            ignore_index: queries with this class index count for nothing.
            label_smoothing: the share of each target, from 0 to 1, that is spread evenly over the classes.

        Returns:
            A scalar, or [..., Q] for "none".
        """
        aligned_queries, aligned_prototypes, aligned_target = arguments.for_loss(queries, prototypes, target)
        options = arguments.loss_options(aligned_prototypes, weight, ignore_index, label_smoothing, reduction)
        require_kernel("prototype_cross_entropy", backend, queries)
        ctx.options = (options.ignore_index, options.label_smoothing, reduction)
        ctx.were_aligned = aligned_queries is queries and aligned_prototypes is prototypes
        # One number scales the gradients of a reduced loss, so they are formed while the distances are at hand.
        with_gradients = will_backward and reduction != "none" and any(ctx.needs_input_grad)
        scale_tensor, scale_number = arguments.split_scale(scale, aligned_queries)
        loss, *gradients = native_backend.loss(
            aligned_queries, aligned_prototypes, scale_tensor, scale_number, aligned_target, *options, with_gradients
        )
        _save_inputs(
            ctx, queries, prototypes, scale, target, weight, None if with_gradients else aligned_target, *gradients
        )
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        """Called by autograd.

        Args:
            ctx: the context that `forward` filled.
            upstream: the gradient of the result, a scalar or [..., Q].

        Returns:
            The gradient of each real-valued tensor that needs one, and None for the other arguments.
        """
        queries, prototypes, scale, (target, weight, aligned_target, *gradients) = _saved_inputs(ctx)
        is_target_learned = ctx.needs_input_grad[2]
        is_weight_learned = weight is not None and weight.requires_grad
        # Learned soft targets and class weights are rare, and the gradient of the first is a Q x C array anyway.
        if needs_reference(upstream[0]) or is_target_learned or is_weight_learned:

            def reference(queries: Tensor, prototypes: Tensor, target: Tensor, scale: Scale, weight: Any) -> Tensor:
                queries, prototypes, target = arguments.for_loss(queries, prototypes, target)
                options = arguments.loss_options(prototypes, weight, *ctx.options)
                return torch_backend.loss(queries, prototypes, target, scale, options)

            *first_gradients, weight_gradient = differentiable_gradients(
                reference, upstream[0], queries, prototypes, target, scale, weight
            )
            return *first_gradients, None, None, None, weight_gradient, None, None
        if not gradients:
            aligned_queries, aligned_prototypes = arguments.align(queries, prototypes, upstream[0].shape[:-1])
            scale_tensor, scale_number = arguments.split_scale(scale, aligned_queries)
            ignore_index, label_smoothing, _ = ctx.options
            gradients = native_backend.loss_backward(
                aligned_queries,
                aligned_prototypes,
                scale_tensor,
                scale_number,
                aligned_target,
                None if weight is None else as_dtype(weight, aligned_queries.dtype),
                ignore_index,
                label_smoothing,
                upstream[0],
            )
        elif may_overwrite_saved():
            gradients = [gradient.contiguous() for gradient in gradients]  # A saved-tensor hook may have changed them.
            native_backend.RUNNERS[queries.is_cpu].scale_in_place(gradients, upstream[0])
        else:
            gradients = [gradient * upstream[0] for gradient in gradients]
        query_gradient, prototype_gradient, scale_gradient = _like_inputs(
            gradients, ctx.were_aligned, queries, prototypes, scale
        )
        return query_gradient, prototype_gradient, None, scale_gradient, None, None, None, None, None, None


class PrototypeTopkFunction(torch.autograd.Function):
    """`prototype_topk` on a kernel. Call `apply` with the arguments of `forward` after `ctx`, by position."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, prototypes: Tensor, k: int, backend: str = "native"
    ) -> tuple[Tensor, Tensor]:
        """Each query's k nearest prototypes, nearest first.

        Args:
            ctx: autograd's context, which `apply` supplies.
            queries: [..., Q, D].
            prototypes: [..., C, D].
            k: how many prototypes to find, from 1 to C.
            backend: "native", which is this op's only kernel.

        Returns:
            Squared distances [..., Q, k], which are differentiable, and int64 indices [..., Q, k].
        """
        checked = arguments.for_topk(queries, prototypes, k)
        require_kernel("prototype_topk", backend, queries)
        distances, nearest = native_backend.topk(*checked)
        ctx.save_for_backward(queries, prototypes, nearest)
        ctx.mark_non_differentiable(nearest)
        return distances, nearest

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        """Called by autograd.

        Args:
            ctx: the context that `forward` filled.
            upstream: the gradient of the distances, [..., Q, k], and an unused one for the indices.

        Returns:
            The gradients of the queries and the prototypes, and None for the other arguments.
        """
        queries, prototypes, nearest = ctx.saved_tensors
        # The GPU's kernel adds atomically, in no fixed order.
        if needs_reference(upstream[0]) or (queries.is_cuda and torch.are_deterministic_algorithms_enabled()):

            def reference(queries: Tensor, prototypes: Tensor) -> Tensor:
                return torch_backend.distances_to(*arguments.for_scores(queries, prototypes), nearest)

            return *differentiable_gradients(reference, upstream[0], queries, prototypes), None, None
        aligned_queries, aligned_prototypes = arguments.align(queries, prototypes, nearest.shape[:-2])
        query_gradient, prototype_gradient = native_backend.topk_backward(
            aligned_queries, aligned_prototypes, nearest, upstream[0]
        )
        return shaped_like(query_gradient, queries), shaped_like(prototype_gradient, prototypes), None, None
