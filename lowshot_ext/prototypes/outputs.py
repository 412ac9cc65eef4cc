"""Allocates what the prototype kernels return, for every backend and for tracing.

Each function takes its kernel's arguments. A result that was not asked for is an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor


def means(x: Tensor, _labels: Any, classes: int) -> Tensor:
    *batch, _, dimensions = x.shape
    return x.new_empty(*batch, classes, dimensions)


def means_backward(upstream: Tensor, labels: Tensor) -> Tensor:
    return upstream.new_empty(*labels.shape, upstream.shape[-1])


def scores(
    queries: Tensor, prototypes: Tensor, _scale: Any, _number: Any, _normalise: Any, keep: bool
) -> tuple[Tensor, Tensor]:
    """The scores, and the distances if they are to be kept for backward."""
    *rows, _ = queries.shape
    out = queries.new_empty(*rows, prototypes.shape[-2])
    return out, torch.empty_like(out) if keep else queries.new_empty(0)


def topk(queries: Tensor, _prototypes: Any, k: int) -> tuple[Tensor, Tensor]:
    *rows, _ = queries.shape
    distances = queries.new_empty(*rows, k)
    return distances, torch.empty_like(distances, dtype=torch.int64)


def gradients(
    queries: Tensor, prototypes: Tensor, scale: Tensor | None = None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """For the queries, the prototypes, and a scale tensor as a term per query."""
    by_query = torch.empty_like(queries, memory_format=torch.contiguous_format)
    by_prototype = torch.empty_like(prototypes, memory_format=torch.contiguous_format)
    return by_query, by_prototype, queries.new_empty(0 if scale is None else queries.shape[:-1])


def topk_gradients(queries: Tensor, prototypes: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return gradients(queries, prototypes)


def loss(queries: Tensor, _prototypes: Any, _scale: Any, _number: Any, _target: Any, reduction: str) -> Tensor:
    return queries.new_empty(queries.shape[:-1] if reduction == "none" else ())


def loss_and_gradients(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return loss(*arguments), *gradients(*arguments)


def loss_weight(queries: Tensor, reduction: str) -> float:
    """What each query's loss is multiplied by. The mean of none is NaN, as in torch."""
    if reduction != "mean":
        return 1.0
    return queries.shape[-1] / queries.numel() if queries.numel() else torch.nan
