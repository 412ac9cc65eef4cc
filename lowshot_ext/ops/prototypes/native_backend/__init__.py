"""The compiled prototype kernels, as ops that torch.compile can call.

problem   the arguments of one call
outputs   allocates the results
cpu       runs a problem on the CPU
cuda      runs it on a GPU
shortcut  a quicker way from the public functions to those two, for small inputs

A scale arrives as `scale_tensor`, or if that is None as `scale_number`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import dense, dense_or_none
from lowshot_ext.ops.prototypes.native_backend import cpu, cuda, outputs
from lowshot_ext.ops.prototypes.native_backend.problem import (
    CROSS_ENTROPY,
    LOG_SOFTMAX,
    LOGITS,
    TOPK,
    Gradients,
    Problem,
    Targets,
    means_problem,
    shape_of,
)

# The module that runs a problem, by `tensor.is_cpu`.
RUNNERS: dict[bool, Any] = {True: cpu, False: cuda}


def _run(problem: Problem) -> None:
    _, queries, _, _ = problem.shape
    if queries:
        RUNNERS[problem.queries.is_cpu].run(problem)
        return
    # With no queries, all that is left is an empty sum or mean.
    for gradient in problem.gradients or ():
        if gradient is not None:
            gradient.zero_()
    if problem.total is not None and problem.targets:
        problem.total.fill_(torch.nan if problem.targets.is_mean else 0)


def _padded_with_none(gradients: Sequence[Tensor]) -> Gradients:
    """All three gradients. A custom op cannot return None, so its list lacks that of a scale that is a number."""
    return gradients[0], gradients[1], gradients[2] if len(gradients) > 2 else None


def _targets(target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float, is_mean: bool) -> Targets:
    target = dense(target)
    labels, probabilities = (target, None) if target.dtype is torch.int64 else (None, target)
    return Targets(labels, probabilities, dense_or_none(weight), ignore_index, smoothing, is_mean)


@kernel(outputs.means_and_inverse_counts)
def means(x: Tensor, labels: Tensor, classes: int) -> list[Tensor]:
    """The means, and then whatever their backward needs."""
    out = outputs.means(x, labels, classes)
    for_backward = RUNNERS[x.is_cpu].means(means_problem(x, labels, classes, out))
    return [out, *for_backward]


@kernel(outputs.means_backward)
def means_backward(upstream: Tensor, labels: Tensor, from_forward: list[Tensor]) -> Tensor:
    """The rows' gradient."""
    out = outputs.means_backward(upstream, labels)
    RUNNERS[out.is_cpu].means_backward(means_problem(upstream, labels, upstream.shape[-2], out), from_forward)
    return out


@kernel(outputs.scores)
def scores(
    queries: Tensor,
    prototypes: Tensor,
    scale_tensor: Tensor | None,
    scale_number: float,
    normalise: bool,
    keep_distances: bool,
) -> list[Tensor]:
    """The logits or, to `normalise`, their log-softmax; then on request the distances, which backward needs."""
    results = outputs.scores(queries, prototypes, scale_tensor, scale_number, normalise, keep_distances)
    problem = Problem(
        LOG_SOFTMAX if normalise else LOGITS,
        shape_of(queries, prototypes),
        dense(queries),
        dense(prototypes),
        scale_tensor,
        scale_number,
        out=results[0],
        distances=results[1] if keep_distances else None,
    )
    _run(problem)
    return results


@kernel(outputs.gradients)
def scores_backward(
    queries: Tensor,
    prototypes: Tensor,
    scale_tensor: Tensor | None,
    scale_number: float,
    normalise: bool,
    distances: Tensor,
    upstream: Tensor,
) -> list[Tensor]:
    """The gradients of the queries, the prototypes, and the scale if it is a tensor."""
    gradients = outputs.gradients(queries, prototypes, scale_tensor)
    problem = Problem(
        LOG_SOFTMAX if normalise else LOGITS,
        shape_of(queries, prototypes),
        dense(queries),
        dense(prototypes),
        scale_tensor,
        scale_number,
        distances=dense(distances),
        upstream=dense(upstream),
        gradients=_padded_with_none(gradients),
    )
    _run(problem)
    return gradients


@kernel(outputs.loss)
def loss(
    queries: Tensor,
    prototypes: Tensor,
    scale_tensor: Tensor | None,
    scale_number: float,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    with_gradients: bool,
) -> list[Tensor]:
    """The loss, and then on request its gradients."""
    results = outputs.loss(queries, prototypes, scale_tensor, reduction, with_gradients)
    is_reduced = reduction != "none"
    problem = Problem(
        CROSS_ENTROPY,
        shape_of(queries, prototypes),
        dense(queries),
        dense(prototypes),
        scale_tensor,
        scale_number,
        _targets(target, weight, ignore_index, label_smoothing, is_mean=reduction == "mean"),
        out=None if is_reduced else results[0],
        total=results[0] if is_reduced else None,
        gradients=_padded_with_none(results[1:]) if with_gradients else None,
    )
    _run(problem)
    return results


@kernel(outputs.gradients)
def loss_backward(
    queries: Tensor,
    prototypes: Tensor,
    scale_tensor: Tensor | None,
    scale_number: float,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    upstream: Tensor,
) -> list[Tensor]:
    """The gradients of a loss that was not reduced."""
    gradients = outputs.gradients(queries, prototypes, scale_tensor)
    problem = Problem(
        CROSS_ENTROPY,
        shape_of(queries, prototypes),
        dense(queries),
        dense(prototypes),
        scale_tensor,
        scale_number,
        _targets(target, weight, ignore_index, label_smoothing, is_mean=False),
        upstream=dense(upstream),
        gradients=_padded_with_none(gradients),
    )
    _run(problem)
    return gradients


@kernel(outputs.topk)
def topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The squared distances to each query's k nearest prototypes, and their indices."""
    out, nearest = outputs.topk(queries, prototypes, k)
    shape = shape_of(queries, prototypes)
    _run(Problem(TOPK, shape, dense(queries), dense(prototypes), k=k, out=out, nearest=nearest))
    return out, nearest


@kernel(outputs.topk_gradients)
def topk_backward(queries: Tensor, prototypes: Tensor, nearest: Tensor, upstream: Tensor) -> list[Tensor]:
    """The gradients of the queries and the prototypes."""
    gradients = outputs.gradients(queries, prototypes)
    problem = Problem(
        TOPK,
        shape_of(queries, prototypes),
        dense(queries),
        dense(prototypes),
        k=nearest.shape[-1],
        nearest=dense(nearest),
        upstream=dense(upstream),
        gradients=_padded_with_none(gradients),
    )
    _run(problem)
    return gradients
