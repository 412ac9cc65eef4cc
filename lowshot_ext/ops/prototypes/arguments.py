"""Checks the prototype ops' arguments and brings them to the one form that backends take.

Queries get the whole broadcast batch. Prototypes get it too, unless all episodes share one set.
"""

import math
import numbers

import torch
from torch import Tensor

from lowshot_ext import _validation as check

Scale = float | Tensor
LossOptions = tuple[Tensor | None, int, float, str]  # class weights, the ignored label, the smoothing, the reduction


def _expanded(tensor: Tensor, batch: tuple[int, ...], item_axes: int) -> Tensor:
    shape = tuple(tensor.shape)
    return tensor if shape[:-item_axes] == batch else tensor.expand(*batch, *shape[-item_axes:])


def labelled_rows(x: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor, int]:
    check.check_real("x", x, "[..., n, D]", 2)
    check.check_integers("labels", labels, x)
    num_classes = check.positive_int("num_classes", num_classes)
    shape, label_shape = tuple(x.shape), tuple(labels.shape)  # a torch.Size is slow to slice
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
    check.check_real("queries", queries, "[..., Q, D]", 2)
    check.check_real("prototypes", prototypes, "[..., C, D]", 2, queries)
    check.check_same_width("queries", queries, "prototypes", prototypes)
    shape = tuple(prototypes.shape)
    if shape[-2] == 0 or shape[-1] == 0:
        raise ValueError(f"prototypes must have at least one class and one dimension, got {shape}")
    return check.broadcast("queries", tuple(queries.shape)[:-2], "prototypes", shape[:-2])


def realign(queries: Tensor, prototypes: Tensor, batch: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    dtype = check.working_dtype(queries, prototypes)
    queries, prototypes = check.as_dtype(queries, dtype), check.as_dtype(prototypes, dtype)
    if not batch:
        return queries, prototypes
    shared = math.prod(prototypes.shape[:-2]) == 1
    return _expanded(queries, batch, 2), prototypes if shared else _expanded(prototypes, batch, 2)


def _need_nothing(queries: Tensor, prototypes: Tensor) -> bool:
    """The usual case in few steps, since for a small search the checks cost more than the arithmetic."""
    if not (isinstance(queries, Tensor) and isinstance(prototypes, Tensor) and queries.device == prototypes.device):
        return False
    if not (
        queries.dtype is prototypes.dtype is torch.float32 and queries.layout is prototypes.layout is torch.strided
    ):
        return False
    ours, theirs = [*queries.shape], [*prototypes.shape]
    return len(ours) == len(theirs) > 1 and 0 not in theirs and ours[:-2] == theirs[:-2] and ours[-1] == theirs[-1]


def episodes(queries: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    if _need_nothing(queries, prototypes):
        return queries, prototypes
    return realign(queries, prototypes, _check_pair(queries, prototypes))


def episodes_and_k(queries: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor, int]:
    queries, prototypes = episodes(queries, prototypes)
    k = check.positive_int("k", k)
    if k > prototypes.shape[-2]:
        raise ValueError(f"k must be at most the number of prototypes, {prototypes.shape[-2]}, got {k}")
    return queries, prototypes, k


def loss_options(
    prototypes: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float, reduction: str
) -> LossOptions:
    """`prototypes` have been checked."""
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
    return weight, ignore_index, float(label_smoothing), reduction


def episodes_and_target(queries: Tensor, prototypes: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch = _check_pair(queries, prototypes)
    check.check_tensor("target", target, queries)
    soft = target.is_floating_point()
    item = (queries.shape[-2], prototypes.shape[-2]) if soft else (queries.shape[-2],)
    if target.shape[-len(item) :] != item:
        raise ValueError(
            f"target must be integers [..., {item[0]}] or probabilities [..., {item[0]}, {prototypes.shape[-2]}], "
            f"got {target.dtype} {tuple(target.shape)}"
        )
    if not soft:
        check.check_integers("target", target, queries)
    batch = check.broadcast("queries and prototypes", batch, "target", target.shape[: -len(item)])
    queries, prototypes = realign(queries, prototypes, batch)
    return (
        queries,
        prototypes,
        _expanded(check.as_dtype(target, queries.dtype if soft else torch.int64), batch, len(item)),
    )


def checked_scale(scale: Scale) -> Scale:
    if not isinstance(scale, Tensor):
        if not isinstance(scale, (float, int, numbers.Real)):
            raise TypeError(f"scale must be a number or a tensor of one element, got {type(scale).__name__}")
        return float(scale)
    if scale.numel() != 1 or scale.is_complex():
        raise ValueError(f"scale must be a number or a tensor of one element, got {scale.dtype} {tuple(scale.shape)}")
    return scale


def split_scale(scale: Scale, queries: Tensor) -> tuple[Tensor | None, float]:
    """The two forms in which kernels take a scale: a tensor with no axes, or else a number."""
    if type(scale) is float:
        return None, scale
    scale = checked_scale(scale)
    return (scale.reshape(()).to(queries), 1.0) if isinstance(scale, Tensor) else (None, scale)
