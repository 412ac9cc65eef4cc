"""The prototype ops in plain torch, for any device."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot_ext._precision import product
from lowshot_ext._torch_compat import without_transforms
from lowshot_ext._validation import can_read, check_range
from lowshot_ext.ops.prototypes.arguments import LossOptions, Scale, split_scale

_TOPK_CELLS = 1 << 24
_MOST_FLOAT32_ROWS = 1024  # Longer sums of rows would lose digits.
# The most differences that are worth forming. A GPU makes many in the time that a few more launches would take.
_MOST_DIFFERENCES_ON_CPU, _MOST_DIFFERENCES_ELSEWHERE = 1 << 18, 1 << 25
_CLOSE_SHARE = 1 / 8  # Below this share of |q|^2 + |p|^2, the expanded square has lost too many digits.
_MOST_REDONE = 8  # pairs for each query
_MOST_FLOAT64_LOGITS, _LEAST_FLOAT32_LOSS = 1 << 16, 0.05


def means(x: Tensor, labels: Tensor, classes: int) -> Tensor:
    checked = check_range("labels", labels, classes)
    safe = labels if checked else labels.clamp(0, classes - 1)
    *batch, rows, dimensions = x.shape
    episodes = math.prod(batch)
    # Each episode's classes get numbers of their own, so that one flat sum serves them all.
    firsts = torch.arange(episodes, device=x.device)[:, None] * classes
    index = (safe.reshape(episodes, rows) + firsts).flatten()
    counts = index.new_zeros(episodes * classes).index_add(0, index, torch.ones_like(index)).clamp(min=1)
    is_short = rows <= _MOST_FLOAT32_ROWS or (
        can_read(labels) and bool(without_transforms(counts <= _MOST_FLOAT32_ROWS).all())
    )
    terms = (x if is_short else x.double()).reshape(episodes * rows, dimensions)
    sums = terms.new_zeros(episodes * classes, dimensions).index_add(0, index, terms)
    found = (sums / counts[:, None]).to(x.dtype).view(*batch, classes, dimensions)
    if checked:
        return found
    # A label that could not be checked, and is out of range, makes its episode NaN.
    return found * torch.where((safe == labels).all(-1), 1.0, torch.nan).to(x.dtype)[..., None, None]


def _by_differences(queries: Tensor, prototypes: Tensor) -> Tensor:
    return (queries[..., :, None, :] - prototypes[..., None, :, :]).square().sum(-1)


def distances_to(queries: Tensor, prototypes: Tensor, chosen: Tensor) -> Tensor:
    """The distances [..., Q, k] to chosen prototypes, by plain differences."""
    index = chosen.flatten(-2)[..., None].expand(*chosen.shape[:-2], -1, queries.shape[-1])
    neighbours = prototypes.expand(*queries.shape[:-2], -1, -1).gather(-2, index).unflatten(-2, chosen.shape[-2:])
    return (queries[..., None, :] - neighbours).square().sum(-1)


def _moved(queries: Tensor, prototypes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Both about the median of three prototypes, which one outlier cannot move."""
    fixed = prototypes.detach()
    if torch.compiler.is_compiling():  # A plain index would tie the graph to one number of classes.
        fixed = fixed.index_select(-2, torch.arange(3, device=fixed.device) * (fixed.shape[-2] - 1) // 2)
    first, middle, last = fixed[..., 0, :], fixed[..., fixed.shape[-2] // 2, :], fixed[..., -1, :]
    median = middle.clamp(first.minimum(last), first.maximum(last))
    centre = median.nan_to_num(0, 0, 0).to(dtype)[..., None, :]
    return queries - centre, prototypes - centre


def _expanded(queries: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """2 q.p - |p|^2, which is the closeness but for a constant in each row, and |p|^2."""
    norms = prototypes.square().sum(-1)[..., None, :]
    return product(queries, 2 * prototypes.mT).sub_(norms), norms.detach()


def _by_one_product(queries: Tensor, prototypes: Tensor, may_shift: bool) -> Tensor | None:
    """The closeness in the inputs' type, with the pairs that cancel redone; or None if there are too many of those.

    Under vmap, every member of the batch gets as many pairs redone as the one that needs most.
    """
    moved, moved_prototypes = _moved(queries, prototypes, queries.dtype)
    shifted, prototype_norms = _expanded(moved, moved_prototypes)
    # A pair cancels where `shifted + _CLOSE_SHARE * |p|^2` passes this limit.
    limit = torch.linalg.vector_norm(moved.detach(), dim=-1, keepdim=True).square() * (1 - _CLOSE_SHARE)
    bound = shifted.detach().amax(-1, keepdim=True).add(prototype_norms.amax(-1, keepdim=True), alpha=_CLOSE_SHARE)
    most = 0
    if not without_transforms(bound <= limit).all():
        nearness = shifted.detach().add(prototype_norms, alpha=_CLOSE_SHARE)
        most = int(without_transforms((nearness > limit).sum(-1)).max())
    if most > _MOST_REDONE:
        return None
    if most == 0 and may_shift:
        return shifted
    closeness = shifted.sub_(moved.square().sum(-1, keepdim=True))
    if most == 0:
        return closeness
    close = nearness.masked_fill(nearness.isnan(), -torch.inf).topk(most).indices
    return closeness.scatter(-1, close, -distances_to(queries, prototypes, close))


def _closeness(queries: Tensor, prototypes: Tensor, may_shift: bool = False) -> Tensor:
    """Minus the squared distances [..., Q, C], in the inputs' type or in float64.

    With `may_shift`, each row may be off by a constant, which a softmax ignores.
    """
    differences = queries.numel() * prototypes.shape[-2]
    if torch.compiler.is_compiling():
        # The compiler fuses differences and never stores them. A test of sizes would tie its graph to one range.
        is_small = torch.fx.experimental.symbolic_shapes.statically_known_true(prototypes.shape[-2] <= 32)
    else:
        is_small = differences <= (_MOST_DIFFERENCES_ON_CPU if queries.is_cpu else _MOST_DIFFERENCES_ELSEWHERE)
    if is_small:
        return -_by_differences(queries, prototypes)
    if can_read(queries) and (closeness := _by_one_product(queries, prototypes, may_shift)) is not None:
        return closeness
    # Close pairs are many, or cannot be looked for. Float64 has digits to spare for them.
    queries, prototypes = _moved(queries, prototypes, torch.float64)
    closeness = _expanded(queries, prototypes)[0] - queries.square().sum(-1, keepdim=True)
    # This takes off rounding above zero without cutting the derivatives there.
    return closeness - closeness.detach().clamp(min=0)


def _logits(queries: Tensor, prototypes: Tensor, scale: Scale, may_shift: bool) -> Tensor:
    tensor, number = split_scale(scale, queries)
    closeness = _closeness(queries, prototypes, may_shift)
    if tensor is not None:
        return closeness * tensor
    return closeness if number == 1 else closeness * number


def scores(queries: Tensor, prototypes: Tensor, scale: Scale, normalise: bool) -> Tensor:
    logits = _logits(queries, prototypes, scale, may_shift=normalise)
    # log_softmax keeps its result for backward. A copy can be changed in place, as the kernels' result can.
    return logits.log_softmax(-1).to(queries.dtype, copy=True) if normalise else logits.to(queries.dtype)


def loss(queries: Tensor, prototypes: Tensor, target: Tensor, scale: Scale, options: LossOptions) -> Tensor:
    logits = _logits(queries, prototypes, scale, may_shift=True)
    weight, ignored, smoothing, reduction = options
    classes, valid = logits.shape[-1], None
    if target.is_floating_point():
        flat_target, ignored = target.flatten(0, -2), -100  # torch refuses any other with these.
    elif check_range("target", target, classes, ignored):
        flat_target = target.flatten()
    else:
        safe = target.where(target == ignored, target.clamp(0, classes - 1))
        flat_target, valid = safe.flatten(), safe == target

    def cross_entropy(logits: Tensor) -> Tensor:
        given = flat_target.to(logits.dtype) if target.is_floating_point() else flat_target
        settings: Any = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(logits.flatten(0, -2), given, None if weight is None else weight.to(logits), **settings)

    # In float32, torch's softmax loses the digits of a loss near zero. Large problems first see whether theirs is.
    is_large = can_read(logits) and logits.numel() > _MOST_FLOAT64_LOGITS
    value = cross_entropy(logits if is_large else logits.double())
    rows = logits.numel() // classes if reduction == "sum" else 1
    if is_large and without_transforms(value.detach().mean() < _LEAST_FLOAT32_LOSS * rows).any():
        value = cross_entropy(logits.double())
    value = value.view(queries.shape[:-1]) if reduction == "none" else value
    if valid is not None:  # A label that could not be checked, and is out of range, makes its loss NaN.
        value = value * torch.where(valid if reduction == "none" else valid.all(), 1.0, torch.nan)
    return value.to(queries.dtype)


def topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    chunks: tuple[Tensor, ...] = (queries,)
    # A loop would tie a compiled or traced graph to one shape.
    if can_read(queries):
        chunks = queries.split(1 + _TOPK_CELLS // max(1, math.prod(queries.shape[:-2]) * prototypes.shape[-2]), -2)
    found = [_closeness(chunk, prototypes).neg().topk(k, largest=False) for chunk in chunks]
    distances, nearest = found[0] if len(found) == 1 else (torch.cat(parts, -2) for parts in zip(*found, strict=True))
    return distances.to(queries.dtype), nearest
