"""The compiled prototype kernels, as ops that torch.compile can call. A scale is a tensor, or else a number."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import dense, dense_or_none
from lowshot_ext.ops.prototypes import native_cpu, native_cuda, outputs
from lowshot_ext.ops.prototypes.problem import (
    CROSS_ENTROPY,
    LOG_SOFTMAX,
    LOGITS,
    TOPK,
    Gradients,
    Problem,
    Targets,
    means_problem,
    operands,
)

# By whether a tensor is on the CPU.
RUNNERS: dict[bool, Any] = {True: native_cpu, False: native_cuda}


def _run(problem: Problem) -> None:
    if problem.shape[1]:
        return RUNNERS[problem.queries.is_cpu].run(problem)
    # With no queries, all that is left is an empty sum or mean.
    for gradient in problem.gradients or ():
        if gradient is not None:
            gradient.zero_()
    if problem.total is not None and problem.targets:
        problem.total.fill_(torch.nan if problem.targets[-1] else 0)


def _three(gradients: Sequence[Tensor]) -> Gradients:
    return gradients[0], gradients[1], gradients[2] if len(gradients) > 2 else None


def _targets(target: Tensor, weight: Tensor | None, ignored: int, smoothing: float, mean: bool) -> Targets:
    if target.dtype is torch.int64:
        return dense(target), None, dense_or_none(weight), ignored, smoothing, mean
    return None, dense(target), dense_or_none(weight), ignored, smoothing, mean


@kernel(outputs.means_and_shares)
def means(x: Tensor, labels: Tensor, classes: int) -> list[Tensor]:
    """The means, and then whatever their backward needs."""
    out = outputs.means(x, labels, classes)
    return [out, *RUNNERS[x.is_cpu].means(means_problem(x, labels, classes, out))]


@kernel(outputs.means_backward)
def means_backward(upstream: Tensor, labels: Tensor, kept: list[Tensor]) -> Tensor:
    out = outputs.means_backward(upstream, labels)
    RUNNERS[out.is_cpu].means_backward(means_problem(upstream, labels, upstream.shape[-2], out), kept)
    return out


@kernel(outputs.scores)
def scores(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None, number: float, normalise: bool, keep: bool
) -> list[Tensor]:
    results = outputs.scores(queries, prototypes, scale, number, normalise, keep)
    head, distances = LOG_SOFTMAX if normalise else LOGITS, results[1] if keep else None
    _run(Problem(head, *operands(queries, prototypes), scale, number, out=results[0], distances=distances))
    return results


@kernel(outputs.gradients)
def scores_backward(
    queries: Tensor,
    prototypes: Tensor,
    scale: Tensor | None,
    number: float,
    normalise: bool,
    distances: Tensor,
    upstream: Tensor,
) -> list[Tensor]:
    gradients = outputs.gradients(queries, prototypes, scale)
    given = (LOG_SOFTMAX if normalise else LOGITS, *operands(queries, prototypes), scale, number)
    _run(Problem(*given, distances=dense(distances), upstream=dense(upstream), gradients=_three(gradients)))
    return gradients


@kernel(outputs.loss)
def loss(
    queries: Tensor,
    prototypes: Tensor,
    scale: Tensor | None,
    number: float,
    target: Tensor,
    weight: Tensor | None,
    ignored: int,
    smoothing: float,
    reduction: str,
    with_gradients: bool,
) -> list[Tensor]:
    """The loss, and then on request its gradients."""
    results = outputs.loss(queries, prototypes, scale, reduction, with_gradients)
    targets = _targets(target, weight, ignored, smoothing, reduction == "mean")
    out, total = (results[0], None) if reduction == "none" else (None, results[0])
    gradients = _three(results[1:]) if with_gradients else None
    given = (CROSS_ENTROPY, *operands(queries, prototypes), scale, number, targets)
    _run(Problem(*given, out=out, total=total, gradients=gradients))
    return results


@kernel(outputs.gradients)
def loss_backward(
    queries: Tensor,
    prototypes: Tensor,
    scale: Tensor | None,
    number: float,
    target: Tensor,
    weight: Tensor | None,
    ignored: int,
    smoothing: float,
    upstream: Tensor,
) -> list[Tensor]:
    """For a loss that was not reduced."""
    gradients = outputs.gradients(queries, prototypes, scale)
    targets = _targets(target, weight, ignored, smoothing, False)
    given = (CROSS_ENTROPY, *operands(queries, prototypes), scale, number, targets)
    _run(Problem(*given, upstream=dense(upstream), gradients=_three(gradients)))
    return gradients


@kernel(outputs.topk)
def topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    out, nearest = outputs.topk(queries, prototypes, k)
    _run(Problem(TOPK, *operands(queries, prototypes), k=k, out=out, nearest=nearest))
    return out, nearest


@kernel(outputs.topk_gradients)
def topk_backward(queries: Tensor, prototypes: Tensor, nearest: Tensor, upstream: Tensor) -> list[Tensor]:
    gradients, k = outputs.gradients(queries, prototypes), nearest.shape[-1]
    given = (TOPK, *operands(queries, prototypes))
    _run(Problem(*given, k=k, nearest=dense(nearest), upstream=dense(upstream), gradients=_three(gradients)))
    return gradients
