"""Tells rows of known classes from strangers, by their similarity to the nearest class mean.

The mean of a few rows is a poor likeness of its class, so each size of class has thresholds of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method
from lowshot.model.held_out_rows import rows_to_hold_out
from lowshot_ext import prototype_logits

DEFAULT_ACCEPT = 0.9
# The shares of known rows for which thresholds are found. Others lie between these.
ACCEPT_LEVELS = (0.0, 0.02, *(step / 20 for step in range(1, 19)), 0.925, 0.95, 0.97, 0.98, 0.99, 1.0)
_LARGEST_GROUP = 5  # Classes of 2^5 rows or more are alike.
_MIN_OWN_ROWS = 20
_MIN_HELD_OUT_ROWS = 4
_EVIDENCE_OF_GUESS = 2
_SOLVER_ROUNDS = 5
_MAX_COMPARED_CLASSES = 1000
# With one row to a class, nothing can be measured. In embeddings of photos and sentences, 90% of known rows lie within
# `(0.85 + 0.38 / classes) nearest^0.3 mean^0.7` of some class, where those are squared distances between the classes.
_ONE_SHOT_REACH = 0.85
_ONE_SHOT_REACH_AMONG_FEW = 0.38
_WEIGHT_OF_NEAREST = 0.3
_MAX_MEAN_OVER_NEAREST = 2.5
# The other shares lie within these multiples of that distance.
_ONE_SHOT_LEVELS = (0.0, 0.1, 0.5, 0.9, 0.99, 1.0)
_ONE_SHOT_MULTIPLES = (0.0, 0.45, 0.72, 1.0, 1.3, 10.0)


def anchors(predictor: Method, prepared: Tensor) -> Tensor:
    """Rows or class means in the form in which they are compared.

    Classes are taken by their means and not their prototypes, which a prior has moved towards the other classes.
    """
    return predictor.normalised(predictor.points(prepared))


def similarity(predictor: Method, prepared: Tensor, class_anchors: Tensor) -> Tensor:
    """[rows, classes]: minus the squared distances."""
    return prototype_logits(anchors(predictor, prepared), class_anchors)


class SizeGroups(NamedTuple):
    """Classes by their number of rows: 1, 2 to 3, 4 to 7, and so on."""

    sizes: list[int]  # each group's median, rising
    of_class: Tensor  # [classes]

    @classmethod
    def of(cls, counts: Tensor) -> "SizeGroups":
        octaves = counts.clamp(min=1).double().log2().floor().clamp(max=_LARGEST_GROUP)
        distinct, of_class = octaves.unique(return_inverse=True)
        return cls([int(counts[of_class == group].median()) for group in range(len(distinct))], of_class)


class Similarities(NamedTuple):
    """Of held-out rows."""

    groups: Tensor  # [rows], the size group of each row's class
    own: Tensor  # [rows, groups]: to its own class, or to as much of it as a smaller group has
    others: Tensor  # [rows, groups]: to the nearest other class in each group


def _to_own_class(predictor: Method, points: Tensor, means: Tensor, counts: Tensor) -> Tensor:
    """[rows]: the similarity that each point would have to its class's mean of `counts` rows, if it were a new row."""
    others = (counts - 1)[:, None]
    without = means - (points - means) / others
    squares = (points - without).square().sum(1)
    # The noise of a row is `squares / (1 + 1 / (n - 1))`, and a mean of n rows has 1 / n of that.
    noise = squares * (counts - 1) / counts
    if not predictor.cosine:
        return -noise * (1 + 1 / counts)
    lengths = without.square().sum(1)
    lengths = (lengths - noise / (counts * (counts - 1))).maximum(lengths / 2).clamp(min=1e-30)
    return 2 * (predictor.normalised(points) * without).sum(1) * lengths.rsqrt() - 2


def _held_out_similarities(predictor: Method, memory: ClassMemory, data: ClassRows, groups: SizeGroups) -> Similarities:
    """Leaves each of a bounded number of the prepared rows out of its class."""
    queries = data.where(rows_to_hold_out(data))
    labels = queries.labels
    rows = queries.rows()
    points = predictor.points(rows)
    own = _to_own_class(predictor, points, predictor.points(memory.means[labels]), memory.counts[labels].to(points))
    own = own.cpu()[:, None].repeat(1, len(groups.sizes))
    # To play a row of a smaller class, a row is compared with the mean of that many of those that follow it.
    pool = data.first(queries.counts + 2**_LARGEST_GROUP)
    pool_rows = pool.rows() if len(groups.sizes) > 1 else rows
    for group, size in enumerate(groups.sizes[:-1]):
        is_larger = (groups.of_class[labels] > group) & (pool.counts[labels] > size)
        following = (queries.ranks[:, None] + torch.arange(1, size + 1)) % pool.counts[labels, None]
        small_means = F.embedding_bag(pool.starts[labels, None] + following, pool_rows, mode="mean")
        steps = predictor.normalised(points) - predictor.normalised(predictor.points(small_means))
        own[is_larger, group] = -steps.square().sum(1).cpu()[is_larger]
    to_classes = similarity(predictor, rows, anchors(predictor, memory.means)).cpu()
    to_classes.scatter_(1, labels[:, None], -math.inf)
    others = [to_classes[:, groups.of_class == group].amax(1) for group in range(len(groups.sizes))]
    return Similarities(groups.of_class[labels], own, torch.stack(others, 1))


def _thresholds_reached(values: np.ndarray, margin: float) -> np.ndarray:
    """[levels]: what a new value reaches with each level's chance, from earlier `values` [levels, rows]."""
    falling = -np.sort(-values)
    falling = np.concatenate([falling[:, :1] + margin, falling, falling[:, -1:] - margin], 1)
    chances = np.linspace(0, 1, falling.shape[1])
    return np.array([np.interp(level, chances, row) for level, row in zip(ACCEPT_LEVELS, falling, strict=True)])


def _solve(samples: Sequence[tuple[np.ndarray, np.ndarray]], margin: float) -> np.ndarray:
    """[levels, groups]. The groups' thresholds depend on each other, since any class may accept a row."""
    start = [_thresholds_reached(np.tile(own, (len(ACCEPT_LEVELS), 1)), margin) for own, _ in samples]
    thresholds = np.stack(start, 1)
    for _ in range(_SOLVER_ROUNDS if len(samples) > 1 else 1):
        for group, (own, others) in enumerate(samples):
            in_group = np.maximum(own, others[:, group])
            is_accepted_elsewhere = np.delete(others >= thresholds[:, None], group, 2).any(2)
            values = np.where(is_accepted_elsewhere, in_group.max(), in_group)
            thresholds[:, group] = _thresholds_reached(values, margin)
    return thresholds


@dataclass(frozen=True)
class Thresholds:
    """The least similarity at which a class accepts a row.

    Attributes:
        sizes: numbers of rows in a class, rising. Between them, thresholds are linear in 1 / rows.
        levels: shares of known rows to accept, rising.
        table: [sizes, levels].
        strangers_accepted: the expected share at each level; empty if it could not be measured.
    """

    sizes: Sequence[int] = (1,)
    levels: Sequence[float] = (DEFAULT_ACCEPT,)
    table: Sequence[Sequence[float]] = ((0.0,),)
    strangers_accepted: Sequence[float] = ()

    def by_class(self, counts: Tensor) -> Tensor:
        """[classes, levels], falling along the levels."""
        knots = [1 / size for size in reversed(self.sizes)]
        columns = np.array(self.table)[::-1].T
        return torch.from_numpy(np.stack([np.interp(1 / counts.numpy(), knots, c) for c in columns], 1)).float()


def _measured(found: Similarities, sizes: list[int]) -> np.ndarray:
    """[levels, sizes], from held-out rows."""
    row_groups, own, others = (part.numpy().astype(np.float64) for part in found)
    samples = []
    for group in range(len(sizes)):
        # A group with too few held-out rows borrows from the next larger ones.
        for last in range(group, len(sizes)):
            chosen = (row_groups >= group) & (row_groups <= last)
            if chosen.sum() >= _MIN_OWN_ROWS:
                break
        chosen = chosen if chosen.any() else np.ones_like(chosen)
        samples.append((own[chosen, group], others[chosen]))
    # How far past the held-out rows a new one may lie. A few rows can agree by chance, so their spread is not all.
    margin = max(2 * own.std(), abs(own[:, -1].mean() - others.max(1).mean()) / 2, 1e-30)
    return _solve(samples, margin)


def _guessed(predictor: Method, means: Tensor) -> np.ndarray:
    """[levels], for classes of one row. It sees only how far apart the classes are."""
    means = means[:_MAX_COMPARED_CLASSES]
    distances = -similarity(predictor, means, anchors(predictor, means)).double()
    mean = distances.sum().item() / (len(means) * (len(means) - 1))
    nearest = distances.fill_diagonal_(math.inf).amin(1).mean().item()
    typical = nearest**_WEIGHT_OF_NEAREST * min(mean, _MAX_MEAN_OVER_NEAREST * nearest) ** (1 - _WEIGHT_OF_NEAREST)
    reach = (_ONE_SHOT_REACH + _ONE_SHOT_REACH_AMONG_FEW / len(means)) * typical
    return -reach * np.interp(ACCEPT_LEVELS, _ONE_SHOT_LEVELS, _ONE_SHOT_MULTIPLES)


def fit_thresholds(predictor: Method, memory: ClassMemory, data: ClassRows) -> Thresholds:
    """Finds each share's thresholds.

    Args:
        predictor: what the model predicts by. Rows are compared in its space.
        memory: the classes.
        data: shuffled, prepared rows that are in `memory`.
    """
    guess = _guessed(predictor, memory.means)
    if rows_to_hold_out(data).sum() < _MIN_HELD_OUT_ROWS:
        return Thresholds((1,), ACCEPT_LEVELS, [guess.tolist()])
    groups = SizeGroups.of(memory.counts)
    found = _held_out_similarities(predictor, memory, data, groups)
    by_level = _measured(found, groups.sizes)
    if groups.sizes[0] == 1:
        # Classes differ in how much they vary, so one or two tight ones must not set the bar for single rows.
        evidence = int((data.counts > 1).sum()) ** 2
        blend = (evidence * by_level[:, 0] + _EVIDENCE_OF_GUESS * guess) / (evidence + _EVIDENCE_OF_GUESS)
        by_level[:, 0] = np.minimum(by_level[:, 0], blend)
    by_level = np.minimum.accumulate(by_level)
    # A held-out row plays a stranger when its own class is left out.
    strangers = [float((found.others.numpy() >= thresholds).any(1).mean()) for thresholds in by_level]
    return Thresholds(groups.sizes, ACCEPT_LEVELS, by_level.T.tolist(), strangers)


def novelty_scores(similarities: Tensor, by_class: Tensor, levels: Sequence[float]) -> Tensor:
    """[rows]: the least share of known rows that must be accepted for each row to be.

    Args:
        similarities: [rows, classes].
        by_class: from `Thresholds.by_class`.
        levels: its levels.
    """
    distinct, kinds = by_class.unique(dim=0, return_inverse=True)
    nearest = similarities.new_full((len(similarities), len(distinct)), -math.inf)
    nearest.scatter_reduce_(1, kinds.expand_as(similarities), similarities, "amax")
    pairs = zip(nearest.T.numpy(force=True), distinct.numpy(force=True), strict=True)
    return torch.from_numpy(np.min([np.interp(-found, -thresholds, levels) for found, thresholds in pairs], 0))
