"""Allocates what the prototype kernels return, for every device and for tracing.

Each function takes its kernel's arguments. A result that was not asked for is left off the end of the list.
"""

from typing import Any

import torch
from torch import Tensor


def means(x: Tensor, _labels: Any, classes: int) -> Tensor:
    *batch, _, dimensions = x.shape
    return x.new_empty(*batch, classes, dimensions)


def means_and_inverse_counts(x: Tensor, labels: Tensor, classes: int) -> list[Tensor]:
    """The means, and on a GPU also 1 / count of each class, which is kept for backward."""
    inverse_counts = [] if x.is_cpu else [x.new_empty(x.shape[:-2].numel(), classes)]
    return [means(x, labels, classes), *inverse_counts]


def means_backward(upstream: Tensor, labels: Tensor, *_: Any) -> Tensor:
    return upstream.new_empty(*labels.shape, upstream.shape[-1])


def scores(
    queries: Tensor, prototypes: Tensor, _scale_tensor: Any, _scale_number: Any, _normalise: Any, keep_distances: bool
) -> list[Tensor]:
    """The scores, and the distances if they are to be kept for backward."""
    *rows, _ = queries.shape
    out = queries.new_empty(*rows, prototypes.shape[-2])
    return [out, torch.empty_like(out)] if keep_distances else [out]


def topk(queries: Tensor, _prototypes: Any, k: int) -> tuple[Tensor, Tensor]:
    *rows, _ = queries.shape
    distances = queries.new_empty(*rows, k)
    return distances, torch.empty_like(distances, dtype=torch.int64)


def gradients(queries: Tensor, prototypes: Tensor, scale: Tensor | None = None, *_: Any) -> list[Tensor]:
    """The gradients of the queries, the prototypes, and the scale if it is a tensor."""
    results = [
        torch.empty_like(queries, memory_format=torch.contiguous_format),
        torch.empty_like(prototypes, memory_format=torch.contiguous_format),
    ]
    return results if scale is None else [*results, torch.empty_like(scale)]


def topk_gradients(queries: Tensor, prototypes: Tensor, *_: Any) -> list[Tensor]:
    return gradients(queries, prototypes)


def loss(queries: Tensor, prototypes: Tensor, scale: Tensor | None, *options: Any) -> list[Tensor]:
    """The loss, and then its gradients if they are wanted."""
    *_, reduction, with_gradients = options
    value = queries.new_empty(queries.shape[:-1] if reduction == "none" else ())
    return [value, *gradients(queries, prototypes, scale)] if with_gradients else [value]
