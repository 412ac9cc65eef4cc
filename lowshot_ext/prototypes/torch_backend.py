"""The prototype ops in plain torch, for any device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot_ext._precision import product
from lowshot_ext._torch_compat import without_transforms
from lowshot_ext._validation import can_read, check_range
from lowshot_ext.prototypes.episodes import LossOptions, Scale, split_scale

_TOPK_CELLS = 1 << 24
_MOST_FLOAT32_ROWS = 1024  # Longer sums of rows would lose digits.
# The most differences that are worth forming. A GPU makes many in the time that a few more launches would take.
_MOST_DIFFERENCES_ON_CPU, _MOST_DIFFERENCES_ELSEWHERE = 1 << 18, 1 << 25
_CLOSE_SHARE = 1 / 8  # Below this share of |q|^2 + |p|^2, the expanded square has lost too many digits.
_MOST_REDONE = 8  # pairs for each query


def means(x: Tensor, labels: Tensor, classes: int) -> Tensor:
    checked = check_range("labels", labels, classes)
    safe = labels if checked else labels.clamp(0, classes - 1)
    rows = x if x.shape[-2] <= _MOST_FLOAT32_ROWS else x.double()
    zeros = rows.new_zeros(*x.shape[:-2], classes, x.shape[-1])
    sums = zeros.scatter_add(-2, safe[..., None].expand(x.shape), rows)
    counts = zeros[..., 0].scatter_add(-1, safe, torch.ones_like(safe, dtype=rows.dtype)).clamp(min=1)
    # A label that could not be checked, and is out of range, makes its episode's counts NaN.
    if not checked:
        counts = counts.where((safe == labels).all(-1, keepdim=True), torch.nan)
    return (sums / counts[..., None]).to(x.dtype)


def _by_differences(queries: Tensor, prototypes: Tensor) -> Tensor:
    return (queries[..., :, None, :] - prototypes[..., None, :, :]).square().sum(-1)


def distances_to(queries: Tensor, prototypes: Tensor, chosen: Tensor) -> Tensor:
    """The distances [..., Q, k] to chosen prototypes, by plain differences."""
    index = chosen.flatten(-2)[..., None].expand(*chosen.shape[:-2], -1, queries.shape[-1])
    neighbours = prototypes.expand(*queries.shape[:-2], -1, -1).gather(-2, index).unflatten(-2, chosen.shape[-2:])
    return (queries[..., None, :] - neighbours).square().sum(-1)


def _centre(prototypes: Tensor) -> Tensor:
    """The median of up to nine prototypes, which an outlier cannot move."""
    spaced = torch.arange(1, 18, 2, device=prototypes.device) * prototypes.shape[-2] // 18
    sample = prototypes.detach().index_select(-2, spaced).nan_to_num(0, 0, 0)
    first, second, third = sample.chunk(3, -2)
    for _ in range(2):  # This takes the median of three medians of three.
        middle = first.minimum(second).maximum(first.maximum(second).minimum(third))
        first, second, third = middle[..., :1, :], middle[..., 1:2, :], middle[..., 2:, :]
    return middle


def _expanded(queries: Tensor, prototypes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """|q|^2 + |p|^2 - 2 q.p about the prototypes' centre, and those two squared lengths."""
    centre = _centre(prototypes).to(dtype)
    queries, prototypes = queries - centre, prototypes - centre
    query_norms, prototype_norms = (queries * queries).sum(-1, keepdim=True), prototypes.square().sum(-1)[..., None, :]
    distances = product(queries, -2 * prototypes.mT).add_(query_norms).add_(prototype_norms)
    return distances, query_norms.detach(), prototype_norms.detach()


def _with_close_pairs_redone(queries: Tensor, prototypes: Tensor) -> Tensor | None:
    """Distances by one product in the inputs' type, or None if too many of its pairs cancel."""
    distances, query_norms, prototype_norms = _expanded(queries, prototypes, queries.dtype)
    slack = distances.detach().sub(prototype_norms, alpha=_CLOSE_SHARE)
    limit = query_norms * _CLOSE_SHARE
    # Under vmap, every member of the batch gets as many pairs redone as the one that needs most.
    if without_transforms(slack.amin(-1, keepdim=True) >= limit).all():
        return distances
    most = int(without_transforms((slack < limit).sum(-1)).max())
    if most > _MOST_REDONE:
        return None
    close = slack.topk(most, largest=False).indices
    return distances.scatter(-1, close, distances_to(queries, prototypes, close))


def _distances(queries: Tensor, prototypes: Tensor) -> Tensor:
    """[..., Q, C], in the inputs' type or in float64."""
    differences = queries.numel() * prototypes.shape[-2]
    if torch.compiler.is_compiling():
        # The compiler fuses differences and never stores them. A test of sizes would tie its graph to one range.
        is_small = torch.fx.experimental.symbolic_shapes.statically_known_true(prototypes.shape[-2] <= 32)
    else:
        is_small = differences <= (_MOST_DIFFERENCES_ON_CPU if queries.is_cpu else _MOST_DIFFERENCES_ELSEWHERE)
    if is_small:
        return _by_differences(queries, prototypes)
    if can_read(queries) and (distances := _with_close_pairs_redone(queries, prototypes)) is not None:
        return distances
    # Close pairs are many, or cannot be looked for. Float64 has digits to spare for them.
    distances = _expanded(queries, prototypes, torch.float64)[0]
    # This lifts rounding below zero without cutting the derivatives there.
    return distances - distances.detach().clamp(max=0)


def _logits(queries: Tensor, prototypes: Tensor, scale: Scale) -> Tensor:
    tensor, number = split_scale(scale, queries)
    return _distances(queries, prototypes) * -(number if tensor is None else tensor)


def scores(queries: Tensor, prototypes: Tensor, scale: Scale, normalise: bool) -> Tensor:
    logits = _logits(queries, prototypes, scale)
    # log_softmax keeps its result for backward. A copy can be changed in place, as the kernels' result can.
    return logits.log_softmax(-1).to(queries.dtype, copy=True) if normalise else logits.to(queries.dtype)


def loss(queries: Tensor, prototypes: Tensor, target: Tensor, scale: Scale, options: LossOptions) -> Tensor:
    logits = _logits(queries, prototypes, scale)
    weight, ignored, smoothing, reduction = options
    classes = logits.shape[-1]
    if target.is_floating_point():
        flat_target, ignored = target.to(logits.dtype).flatten(0, -2), -100  # torch refuses any other with these.
    elif check_range("target", target, classes, ignored):
        flat_target = target.flatten()
    else:
        # A label that could not be checked, and is out of range, makes its row NaN.
        safe = target.where(target == ignored, target.clamp(0, classes - 1))
        logits, flat_target = logits + torch.where(safe == target, 0.0, torch.nan)[..., None], safe.flatten()
    weight = None if weight is None else weight.to(logits.dtype)
    value = F.cross_entropy(
        logits.flatten(0, -2), flat_target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
    )
    return (value.view(queries.shape[:-1]) if reduction == "none" else value).to(queries.dtype)


def topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    chunks: tuple[Tensor, ...] = (queries,)
    # A loop would tie a compiled or traced graph to one shape.
    if can_read(queries):
        chunks = queries.split(1 + _TOPK_CELLS // max(1, math.prod(queries.shape[:-2]) * prototypes.shape[-2]), -2)
    found = [_distances(chunk, prototypes).topk(k, largest=False) for chunk in chunks]
    distances, nearest = found[0] if len(found) == 1 else (torch.cat(parts, -2) for parts in zip(*found, strict=True))
    return distances.to(queries.dtype), nearest
