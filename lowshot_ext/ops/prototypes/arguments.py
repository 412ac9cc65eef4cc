"""Checks the prototype ops' arguments and brings them to the one form that backends take.

Queries get the whole broadcast batch. Prototypes get it too, unless all episodes share one set.
"""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from lowshot_ext import _validation as check

Scale = float | Tensor


class LossOptions(NamedTuple):
    """The options of a loss, which mean what they do in `torch.nn.functional.cross_entropy`."""

    weight: Tensor | None
    ignore_index: int
    label_smoothing: float
    reduction: str


def _expanded(tensor: Tensor, batch: tuple[int, ...], item_axes: int) -> Tensor:
    """The tensor with leading shape `batch` before its last `item_axes` axes. Nothing is copied."""
    shape = tuple(tensor.shape)
    return tensor if shape[:-item_axes] == batch else tensor.expand(*batch, *shape[-item_axes:])


def for_means(x: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor, int]:
    """The checked arguments of `class_prototypes`."""
    check.check_real("x", x, "[..., n, D]", 2)
    check.check_integers("labels", labels, x)
    num_classes = check.positive_int("num_classes", num_classes)
    shape = tuple(x.shape)  # A torch.Size is slow to slice.
    label_shape = tuple(labels.shape)
    if label_shape[-1:] != shape[-2:-1]:
        raise ValueError(f"labels must have shape [..., {shape[-2]}] to match x, got {label_shape}")
    if shape[-1] == 0:
        raise ValueError("x must have at least one dimension per row")
    batch = check.broadcast("x", shape[:-2], "labels", label_shape[:-1])
    return (
        _expanded(check.as_dtype(x, check.working_dtype(x)), batch, 2),
        _expanded(check.as_dtype(labels, torch.int64), batch, 1),
        num_classes,
    )


def _check_pair(queries: Tensor, prototypes: Tensor) -> tuple[int, ...]:
    """Checks queries and prototypes, and returns the broadcast of their leading shapes."""
    check.check_real("queries", queries, "[..., Q, D]", 2)
    check.check_real("prototypes", prototypes, "[..., C, D]", 2, queries)
    check.check_same_width("queries", queries, "prototypes", prototypes)
    shape = tuple(prototypes.shape)
    if shape[-2] == 0 or shape[-1] == 0:
        raise ValueError(f"prototypes must have at least one class and one dimension, got {shape}")
    return check.broadcast("queries", tuple(queries.shape)[:-2], "prototypes", shape[:-2])


def align(queries: Tensor, prototypes: Tensor, batch: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Gives checked tensors one type, and the leading shape `batch`."""
    dtype = check.working_dtype(queries, prototypes)
    queries = check.as_dtype(queries, dtype)
    prototypes = check.as_dtype(prototypes, dtype)
    if not batch:
        return queries, prototypes
    is_shared = math.prod(prototypes.shape[:-2]) == 1
    return _expanded(queries, batch, 2), prototypes if is_shared else _expanded(prototypes, batch, 2)


def _need_no_conversion(queries: Tensor, prototypes: Tensor) -> bool:
    """Whether both are float32 with matching shapes: a quick test, as full checks can cost more than a small search."""
    if not (isinstance(queries, Tensor) and isinstance(prototypes, Tensor) and queries.device == prototypes.device):
        return False
    if not (queries.dtype is prototypes.dtype is torch.float32):
        return False
    if not (queries.layout is prototypes.layout is torch.strided):
        return False
    query_shape = [*queries.shape]
    prototype_shape = [*prototypes.shape]
    return (
        len(query_shape) == len(prototype_shape) > 1
        and 0 not in prototype_shape
        and query_shape[:-2] == prototype_shape[:-2]
        and query_shape[-1] == prototype_shape[-1]
    )


def for_scores(queries: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """The checked arguments of `prototype_logits` and `prototype_log_softmax`."""
    if _need_no_conversion(queries, prototypes):
        return queries, prototypes
    return align(queries, prototypes, _check_pair(queries, prototypes))


def for_topk(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor, int]:
    """The checked arguments of `prototype_topk`."""
    queries, prototypes = for_scores(queries, prototypes)
    k = check.positive_int("k", k)
    if k > prototypes.shape[-2]:
        raise ValueError(f"k must be at most the number of prototypes, {prototypes.shape[-2]}, got {k}")
    return queries, prototypes, k


def loss_options(
    prototypes: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float, reduction: str
) -> LossOptions:
    """The checked options of `prototype_cross_entropy`, for `prototypes` that `for_loss` has returned."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if type(ignore_index) is not int:
        ignore_index = check.integer("ignore_index", ignore_index)
    if not (isinstance(label_smoothing, (float, int, numbers.Real)) and 0 <= label_smoothing <= 1):
        raise ValueError(f"label_smoothing must be a number from 0 to 1, got {label_smoothing!r}")
    if weight is not None:
        check.check_real("weight", weight, "[C]", 1, prototypes)
        if weight.shape != prototypes.shape[-2:-1]:
            raise ValueError(f"weight must have shape [{prototypes.shape[-2]}], one for each class, got {weight.shape}")
        weight = check.as_dtype(weight, prototypes.dtype)
    return LossOptions(weight, ignore_index, float(label_smoothing), reduction)


def for_loss(queries: Tensor, prototypes: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The checked tensors of `prototype_cross_entropy`."""
    batch = _check_pair(queries, prototypes)
    check.check_tensor("target", target, queries)
    is_soft = target.is_floating_point()
    rows, classes = queries.shape[-2], prototypes.shape[-2]
    episode_shape = (rows, classes) if is_soft else (rows,)
    episode_axes = len(episode_shape)
    if target.shape[-episode_axes:] != episode_shape:
        raise ValueError(
            f"target must be integers [..., {rows}] or probabilities [..., {rows}, {classes}], "
            f"got {target.dtype} {tuple(target.shape)}"
        )
    if not is_soft:
        check.check_integers("target", target, queries)
    batch = check.broadcast("queries and prototypes", batch, "target", target.shape[:-episode_axes])
    queries, prototypes = align(queries, prototypes, batch)
    target = check.as_dtype(target, queries.dtype if is_soft else torch.int64)
    return queries, prototypes, _expanded(target, batch, episode_axes)


def split_scale(scale: Scale, queries: Tensor) -> tuple[Tensor | None, float]:
    """The two forms in which backends take a scale: a tensor with no axes, or else a number."""
    if type(scale) is float:
        return None, scale
    if isinstance(scale, Tensor):
        if scale.numel() != 1 or scale.is_complex():
            raise ValueError(
                f"scale must be a number or a tensor of one element, got {scale.dtype} {tuple(scale.shape)}"
            )
        return scale.reshape(()).to(queries), 1.0
    if not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"scale must be a number or a tensor of one element, got {type(scale).__name__}")
    return None, float(scale)
