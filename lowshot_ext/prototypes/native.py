"""Calls the compiled prototype kernels. csrc/prototypes/problem.h describes the arrays."""

import math

import torch
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import C, dense, dense_or_none, large, workspace
from lowshot_ext._validation import check_range
from lowshot_ext.prototypes import outputs

_LOGITS, _LOG_SOFTMAX, _CROSS_ENTROPY, _TOPK = range(4)
Gradients = tuple[Tensor, Tensor, Tensor]


def _class_means(source: Tensor, labels: Tensor, classes: int, out: Tensor, backward: bool) -> Tensor:
    *batch, rows = labels.shape
    sizes, threads = (math.prod(batch), rows, classes, out.shape[-1]), torch.get_num_threads()
    shared = labels.stride() == (0,) * len(batch) + (1,) and not labels.is_neg()
    read = labels if shared else dense(labels)
    if not C.class_means(
        out.dtype == torch.float64, dense(source), read, shared, *sizes, large(out), backward, threads
    ):
        check_range("labels", labels, classes)
    return out


@kernel(outputs.means)
def means(x: Tensor, labels: Tensor, classes: int) -> Tensor:
    return _class_means(x, labels, classes, outputs.means(x, labels, classes), backward=False)


@kernel(outputs.means_backward)
def means_backward(upstream: Tensor, labels: Tensor) -> Tensor:
    return _class_means(upstream, labels, upstream.shape[-2], outputs.means_backward(upstream, labels), backward=True)


def _run(
    head: int,
    queries: Tensor,
    prototypes: Tensor,
    scale: Tensor | None = None,
    number: float = 1.0,
    *,
    target: Tensor | None = None,
    k: int = 0,
    out: Tensor | None = None,
    distances: Tensor | None = None,
    nearest: Tensor | None = None,
    total: Tensor | None = None,
    upstream: Tensor | None = None,
    weight: float = 1.0,
    gradients: Gradients | None = None,
) -> None:
    *batch, classes, dimensions = prototypes.shape
    episodes, rows = math.prod(batch), queries.numel() // dimensions
    shape = (episodes, rows and rows // episodes, classes, dimensions, torch.get_num_threads())
    is_double = queries.dtype == torch.float64
    size = rows and C.prototypes_workspace(is_double, shape, k, bool(gradients))
    by_query, by_prototype, by_scale = gradients or (None, None, None)
    if gradients and not rows:
        gradients[1].zero_()
    elif gradients and (rows + episodes * classes) * dimensions >= 1 << 19:
        large(gradients[0]), large(gradients[1])
    target = dense_or_none(target)
    labels, soft = (target, None) if target is None or target.dtype == torch.int64 else (None, target)
    labels_in_range = C.prototypes_run(
        is_double, shape, dense(queries), dense(prototypes), workspace(size, queries) if size else None,
        head, number if scale is None else scale.item(), labels, soft, k, out, distances, nearest, total,
        dense_or_none(upstream), weight, by_query, by_prototype, None if scale is None else by_scale,
    )  # fmt: skip
    if labels is not None and not labels_in_range:
        check_range("target", labels, classes)


@kernel(outputs.scores)
def scores(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, normalise: bool, keep: bool
) -> tuple[Tensor, Tensor]:
    out, distances = outputs.scores(queries, prototypes, scale, number, normalise, keep)
    head = _LOG_SOFTMAX if normalise else _LOGITS
    _run(head, queries, prototypes, scale, number, out=large(out), distances=large(distances) if keep else None)
    return out, distances


@kernel(outputs.gradients)
def scores_backward(
    queries: Tensor,
    prototypes: Tensor,
    scale: Tensor | None,
    number: float,
    normalise: bool,
    distances: Tensor,
    upstream: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = outputs.gradients(queries, prototypes, scale)
    head = _LOG_SOFTMAX if normalise else _LOGITS
    _run(head, queries, prototypes, scale, number, distances=dense(distances), upstream=upstream, gradients=gradients)
    return gradients


def _loss(
    queries: Tensor,
    prototypes: Tensor,
    scale: Tensor | None,
    number: float,
    target: Tensor,
    reduction: str,
    gradients: Gradients | None,
) -> Tensor:
    result = outputs.loss(queries, prototypes, scale, number, target, reduction)
    out, total = (result, None) if reduction == "none" else (None, result)
    weight = outputs.loss_weight(queries, reduction)
    _run(
        _CROSS_ENTROPY,
        queries,
        prototypes,
        scale,
        number,
        target=target,
        out=out,
        total=total,
        weight=weight,
        gradients=gradients,
    )
    return result


@kernel(outputs.loss)
def loss(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, target: Tensor, reduction: str
) -> Tensor:
    return _loss(queries, prototypes, scale, number, target, reduction, None)


@kernel(outputs.loss_and_gradients)
def loss_and_gradients(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, target: Tensor, reduction: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gradients = outputs.gradients(queries, prototypes, scale)
    return _loss(queries, prototypes, scale, number, target, reduction, gradients), *gradients


@kernel(outputs.gradients)
def loss_backward(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, target: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = outputs.gradients(queries, prototypes, scale)
    _run(_CROSS_ENTROPY, queries, prototypes, scale, number, target=target, upstream=upstream, gradients=gradients)
    return gradients


@kernel(outputs.topk)
def topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    out, nearest = outputs.topk(queries, prototypes, k)
    _run(_TOPK, queries, prototypes, k=k, out=large(out), nearest=large(nearest))
    return out, nearest


@kernel(outputs.topk_gradients)
def topk_backward(
    queries: Tensor, prototypes: Tensor, nearest: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = outputs.gradients(queries, prototypes)
    _run(
        _TOPK, queries, prototypes, k=nearest.shape[-1], nearest=dense(nearest), upstream=upstream, gradients=gradients
    )
    return gradients
