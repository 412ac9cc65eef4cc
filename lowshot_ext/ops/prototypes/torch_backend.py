"""The prototype ops in plain torch, for any device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot_ext._precision import product
from lowshot_ext._torch_compat import without_transforms
from lowshot_ext._validation import can_read, check_range
from lowshot_ext.ops.prototypes.arguments import LossOptions, Scale, split_scale

_MAX_TOPK_CELLS = 1 << 24  # distances that top-k holds at a time
_MAX_FLOAT32_ROWS = 1024  # Longer sums of rows would lose digits.
# How many differences are worth forming. A GPU makes many in the time that a few more launches would take.
_MAX_DIFFERENCES_ON_CPU = 1 << 18
_MAX_DIFFERENCES_ELSEWHERE = 1 << 25
_MAX_FUSED_CLASSES = 32  # In a compiled graph, the number of classes decides instead.
_CLOSE_FRACTION = 1 / 8  # Below this fraction of |q|^2 + |p|^2, the expanded square has lost too many digits.
_MAX_REDONE_PER_QUERY = 8
_MAX_FLOAT64_LOGITS = 1 << 16
_MIN_FLOAT32_LOSS = 0.05
_DEFAULT_IGNORE_INDEX = -100


def means(x: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The mean row of each class, [..., C, D]."""
    checked = check_range("labels", labels, classes)
    safe = labels if checked else labels.clamp(0, classes - 1)
    *batch, rows, dimensions = x.shape
    episodes = math.prod(batch)
    # Each episode's classes get numbers of their own, so that one flat sum serves them all.
    firsts = torch.arange(episodes, device=x.device)[:, None] * classes
    index = (safe.reshape(episodes, rows) + firsts).flatten()
    counts = index.new_zeros(episodes * classes).index_add(0, index, torch.ones_like(index)).clamp(min=1)
    is_short = rows <= _MAX_FLOAT32_ROWS or (
        can_read(labels) and bool(without_transforms(counts <= _MAX_FLOAT32_ROWS).all())
    )
    terms = (x if is_short else x.double()).reshape(episodes * rows, dimensions)
    sums = terms.new_zeros(episodes * classes, dimensions).index_add(0, index, terms)
    class_means = (sums / counts[:, None]).to(x.dtype).view(*batch, classes, dimensions)
    if checked:
        return class_means
    # A label that could not be checked, and is out of range, makes its episode NaN.
    return class_means * torch.where((safe == labels).all(-1), 1.0, torch.nan).to(x.dtype)[..., None, None]


def _distances_by_differences(queries: Tensor, prototypes: Tensor) -> Tensor:
    return (queries[..., :, None, :] - prototypes[..., None, :, :]).square().sum(-1)


def distances_to(queries: Tensor, prototypes: Tensor, chosen: Tensor) -> Tensor:
    """The distances [..., Q, k] to chosen prototypes, by plain differences."""
    index = chosen.flatten(-2)[..., None].expand(*chosen.shape[:-2], -1, queries.shape[-1])
    neighbours = prototypes.expand(*queries.shape[:-2], -1, -1).gather(-2, index).unflatten(-2, chosen.shape[-2:])
    return (queries[..., None, :] - neighbours).square().sum(-1)


def _centred(queries: Tensor, prototypes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Queries and prototypes, less the median of three prototypes, which one outlier cannot move."""
    fixed = prototypes.detach()
    if torch.compiler.is_compiling():  # A plain index would tie the graph to one number of classes.
        fixed = fixed.index_select(-2, torch.arange(3, device=fixed.device) * (fixed.shape[-2] - 1) // 2)
    first, middle, last = fixed[..., 0, :], fixed[..., fixed.shape[-2] // 2, :], fixed[..., -1, :]
    median = middle.clamp(first.minimum(last), first.maximum(last))
    centre = median.nan_to_num(0, 0, 0).to(dtype)[..., None, :]
    return queries - centre, prototypes - centre


def _expanded_square(queries: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """2 q.p - |p|^2, which is minus the squared distance but for a constant in each row; and |p|^2."""
    norms = prototypes.square().sum(-1)[..., None, :]
    return product(queries, 2 * prototypes.mT).sub_(norms), norms.detach()


def _by_one_product(queries: Tensor, prototypes: Tensor, may_shift: bool) -> Tensor | None:
    """`_negative_distances` by one product in the inputs' type, with close pairs redone; None if they are too many.

    Under vmap, every member of the batch gets as many pairs redone as the one that needs most.
    """
    centred_queries, centred_prototypes = _centred(queries, prototypes, queries.dtype)
    shifted, prototype_norms = _expanded_square(centred_queries, centred_prototypes)
    # A pair cancels where `shifted + _CLOSE_FRACTION * |p|^2` passes this limit.
    limit = torch.linalg.vector_norm(centred_queries.detach(), dim=-1, keepdim=True).square() * (1 - _CLOSE_FRACTION)
    # This bounds that sum over each row, which usually spares a second Q x C array.
    bound = shifted.detach().amax(-1, keepdim=True).add(prototype_norms.amax(-1, keepdim=True), alpha=_CLOSE_FRACTION)
    redone_per_query = 0
    if not without_transforms(bound <= limit).all():
        nearness = shifted.detach().add(prototype_norms, alpha=_CLOSE_FRACTION)
        redone_per_query = int(without_transforms((nearness > limit).sum(-1)).max())
    if redone_per_query > _MAX_REDONE_PER_QUERY:
        return None
    if redone_per_query == 0 and may_shift:
        return shifted
    negated = shifted.sub_(centred_queries.square().sum(-1, keepdim=True))
    if redone_per_query == 0:
        return negated
    close = nearness.masked_fill(nearness.isnan(), -torch.inf).topk(redone_per_query).indices
    return negated.scatter(-1, close, -distances_to(queries, prototypes, close))


def _negative_distances(queries: Tensor, prototypes: Tensor, may_shift: bool = False) -> Tensor:
    """Minus the squared distances [..., Q, C], in the inputs' type or in float64.

    With `may_shift`, each row may be off by a constant, which a softmax ignores.
    """
    differences = queries.numel() * prototypes.shape[-2]
    if torch.compiler.is_compiling():
        # The compiler fuses differences and never stores them. A test of sizes would tie its graph to one range.
        is_small = torch.fx.experimental.symbolic_shapes.statically_known_true(
            prototypes.shape[-2] <= _MAX_FUSED_CLASSES
        )
    else:
        is_small = differences <= (_MAX_DIFFERENCES_ON_CPU if queries.is_cpu else _MAX_DIFFERENCES_ELSEWHERE)
    if is_small:
        return -_distances_by_differences(queries, prototypes)
    if can_read(queries) and (negated := _by_one_product(queries, prototypes, may_shift)) is not None:
        return negated
    # Close pairs are many, or cannot be looked for. Float64 has digits to spare for them.
    queries, prototypes = _centred(queries, prototypes, torch.float64)
    negated = _expanded_square(queries, prototypes)[0] - queries.square().sum(-1, keepdim=True)
    # This takes off rounding above zero without cutting the derivatives there.
    return negated - negated.detach().clamp(min=0)


def _logits(queries: Tensor, prototypes: Tensor, scale: Scale, may_shift: bool) -> Tensor:
    scale_tensor, scale_number = split_scale(scale, queries)
    negated = _negative_distances(queries, prototypes, may_shift)
    if scale_tensor is not None:
        return negated * scale_tensor
    return negated if scale_number == 1 else negated * scale_number


def scores(queries: Tensor, prototypes: Tensor, scale: Scale, normalise: bool) -> Tensor:
    """The logits [..., Q, C] or, to `normalise`, their log-softmax."""
    logits = _logits(queries, prototypes, scale, may_shift=normalise)
    # log_softmax keeps its result for backward. A copy can be changed in place, as the kernels' result can.
    return logits.log_softmax(-1).to(queries.dtype, copy=True) if normalise else logits.to(queries.dtype)


def loss(queries: Tensor, prototypes: Tensor, target: Tensor, scale: Scale, options: LossOptions) -> Tensor:
    """The cross-entropy of the logits: a scalar, or [..., Q] if it is not reduced."""
    logits = _logits(queries, prototypes, scale, may_shift=True)
    weight, ignore_index, label_smoothing, reduction = options
    classes = logits.shape[-1]
    valid = None
    if target.is_floating_point():
        flat_target = target.flatten(0, -2)
        ignore_index = _DEFAULT_IGNORE_INDEX  # torch refuses any other with probabilities.
    elif check_range("target", target, classes, ignore_index):
        flat_target = target.flatten()
    else:
        safe = target.where(target == ignore_index, target.clamp(0, classes - 1))
        flat_target = safe.flatten()
        valid = safe == target

    def cross_entropy(logits: Tensor) -> Tensor:
        return F.cross_entropy(
            logits.flatten(0, -2),
            flat_target.to(logits.dtype) if target.is_floating_point() else flat_target,
            weight=None if weight is None else weight.to(logits),
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )

    # In float32, torch's softmax loses the digits of a loss near zero. Large problems first see whether theirs is.
    is_large = can_read(logits) and logits.numel() > _MAX_FLOAT64_LOGITS
    value = cross_entropy(logits if is_large else logits.double())
    rows = logits.numel() // classes if reduction == "sum" else 1
    if is_large and without_transforms(value.detach().mean() < _MIN_FLOAT32_LOSS * rows).any():
        value = cross_entropy(logits.double())
    value = value.view(queries.shape[:-1]) if reduction == "none" else value
    if valid is not None:  # A label that could not be checked, and is out of range, makes its loss NaN.
        value = value * torch.where(valid if reduction == "none" else valid.all(), 1.0, torch.nan)
    return value.to(queries.dtype)


def topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The squared distances to each query's k nearest prototypes, and their indices, each [..., Q, k]."""
    chunks: tuple[Tensor, ...] = (queries,)
    # A loop would tie a compiled or traced graph to one shape.
    if can_read(queries):
        cells_per_query = max(1, math.prod(queries.shape[:-2]) * prototypes.shape[-2])
        chunks = queries.split(1 + _MAX_TOPK_CELLS // cells_per_query, -2)
    results = [_negative_distances(chunk, prototypes).neg().topk(k, largest=False) for chunk in chunks]
    if len(results) == 1:
        distances, nearest = results[0]
    else:
        distances = torch.cat([result.values for result in results], -2)
        nearest = torch.cat([result.indices for result in results], -2)
    return distances.to(queries.dtype), nearest
