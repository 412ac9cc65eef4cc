"""The prototype ops in plain torch, for any device. Float64 keeps the expanded square from cancelling."""

import math

import torch
from torch import Tensor

from lowshot_ext._validation import check_range
from lowshot_ext.prototypes.episodes import Scale, split_scale

_TOPK_CELLS = 1 << 22


def means(x: Tensor, labels: Tensor, classes: int) -> Tensor:
    check_range("labels", labels, classes)
    safe = labels.clamp(0, classes - 1)
    zeros = x.new_zeros(*x.shape[:-2], classes, x.shape[-1], dtype=torch.float64)
    sums = zeros.scatter_add(-2, safe[..., None].expand(x.shape), x.double())
    counts = zeros[..., 0].scatter_add(-1, safe, torch.ones_like(safe, dtype=torch.float64)).clamp(min=1)
    return (sums / counts.where((safe == labels).all(-1, keepdim=True), torch.nan)[..., None]).to(x.dtype)


def _centred(prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """The prototypes about their median, which an outlier cannot move, and that median."""
    spaced = torch.arange(1, 18, 2, device=prototypes.device) * prototypes.shape[-2] // 18
    centre = prototypes.detach().index_select(-2, spaced).double().nan_to_num(0, 0, 0).sort(-2).values[..., 4:5, :]
    return prototypes.double() - centre, centre


def _distances(queries: Tensor, moved: Tensor, centre: Tensor) -> Tensor:
    queries = queries.double() - centre
    expanded = queries.square().sum(-1, keepdim=True) + moved.square().sum(-1)[..., None, :] - 2 * queries @ moved.mT
    # Lifts rounding below zero without cutting the derivatives there.
    return expanded - expanded.detach().clamp(max=0)


def _logits(queries: Tensor, prototypes: Tensor, scale: Scale) -> Tensor:
    tensor, number = split_scale(scale, queries)
    return _distances(queries, *_centred(prototypes)) * -(number if tensor is None else tensor)


def scores(queries: Tensor, prototypes: Tensor, scale: Scale, normalise: bool) -> Tensor:
    logits = _logits(queries, prototypes, scale)
    return (logits.log_softmax(-1) if normalise else logits).to(queries.dtype)


def loss(queries: Tensor, prototypes: Tensor, target: Tensor, scale: Scale, reduction: str) -> Tensor:
    log_softmax = _logits(queries, prototypes, scale).log_softmax(-1)
    if target.is_floating_point():
        losses = -(target * log_softmax).sum(-1)
    else:
        check_range("target", target, log_softmax.shape[-1])
        safe = target.clamp(0, log_softmax.shape[-1] - 1)
        losses = -log_softmax.gather(-1, safe[..., None])[..., 0] * torch.where(safe == target, 1.0, torch.nan)
    return (losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses).to(queries.dtype)


def distances_to(queries: Tensor, prototypes: Tensor, nearest: Tensor) -> Tensor:
    """The distances [..., Q, k] to chosen prototypes."""
    chosen = nearest.flatten(-2)[..., None].expand(*nearest.shape[:-2], -1, queries.shape[-1])
    neighbours = prototypes.expand(*queries.shape[:-2], -1, -1).gather(-2, chosen).unflatten(-2, nearest.shape[-2:])
    return (queries[..., None, :] - neighbours).square().sum(-1)


def topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    centred = _centred(prototypes)
    chunks: tuple[Tensor, ...] = (queries,)
    # A loop would tie a compiled graph to one shape.
    if not torch.compiler.is_compiling():
        chunks = queries.split(1 + _TOPK_CELLS // max(1, math.prod(queries.shape[:-2]) * prototypes.shape[-2]), -2)
    found = [_distances(chunk, *centred).topk(k, largest=False) for chunk in chunks]
    return torch.cat([part[0] for part in found], -2).to(queries.dtype), torch.cat([part[1] for part in found], -2)
