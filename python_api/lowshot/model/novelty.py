"""Tells rows of known classes from strangers, by their similarity to the nearest class mean.

The mean of a few rows is a poor likeness of its class, so each size of class has thresholds of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method
from lowshot_ext import prototype_logits

DEFAULT_ACCEPT = 0.9
# The shares of known rows for which thresholds are found. Others lie between these.
ACCEPT_LEVELS = (0.0, 0.02, *(step / 20 for step in range(1, 19)), 0.925, 0.95, 0.97, 0.98, 0.99, 1.0)
_LARGEST_GROUP = 5  # Classes of 2^5 rows or more are alike.
_MIN_OWN_ROWS = 20
MIN_HELD_OUT_ROWS = 4
_SOLVER_ROUNDS = 8
MAX_COMPARED_CLASSES = 1000
# With one row to a class, nothing can be measured. These are typical squared distances from a known row to the nearest
# class, on held-out base classes. They are multiples of d, the squared distance between neighbouring classes, or for
# angles of the fourth root of d.
_ONE_SHOT_LEVELS = (0.0, 0.1, 0.5, 0.9, 0.99, 1.0)
_ONE_SHOT_ANGLES = (0.0, 0.85, 1.2, 1.43, 1.6, 2.2)
_ONE_SHOT_DISTANCES = (0.0, 0.5, 0.72, 0.95, 1.5, 10.0)


def anchors(method: Method, means: Tensor) -> Tensor:
    """Not the method's prototypes: a prior favours the classes that it was fitted to, and would reject added ones."""
    return method.normalised(method.points(means))


def similarity(method: Method, features: Tensor, class_anchors: Tensor) -> Tensor:
    """[rows, classes]: minus the squared distances."""
    return prototype_logits(anchors(method, method.prepare(features)), class_anchors)


def class_spread(method: Method, means: Tensor) -> float:
    """The variance of the classes' anchors. It compares the units of two fits to nearly the same rows."""
    return max(anchors(method, means[:MAX_COMPARED_CLASSES]).double().var(0).sum().item(), 1e-30)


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


def _small_class_means(kept: ClassRows, queries: ClassRows, size: int) -> Tensor:
    """[queries, D]: the mean of `size` other rows of each query's class.

    Other queries are best where there are enough, since the method was not fitted to them.
    """
    labels = queries.labels
    rows = queries.rows()
    counts = queries.counts[labels]
    total = sum(rows[queries.starts[labels] + (queries.ranks + step) % counts] for step in range(1, size + 1))
    return torch.where((counts > size)[:, None], total / size, kept.first(size).means[labels])


def held_out_similarities(
    method: Method, memory: ClassMemory, reduced: ClassMemory, kept: ClassRows, queries: ClassRows, groups: SizeGroups
) -> Similarities:
    """`memory` has the queries, and `reduced` and `kept` lack them. All rows are prepared."""
    labels = queries.labels
    has_base_classes = memory.is_base.sum() >= 2
    query_points = method.points(queries.rows())
    points = method.normalised(query_points)
    centres = method.points(memory.means)
    class_anchors = method.normalised(centres)
    to_classes = prototype_logits(points, class_anchors).cpu()

    # A mean of fewer rows is longer, but on average has the same product with a new row. So the product is taken
    # without the query, and the lengths with it.
    reduced_centres = method.points(reduced.means[labels])
    product = (points * reduced_centres).sum(1)
    if method.cosine:
        # A space that is fitted to the small classes themselves shortens their means less than it would seem to.
        lengths = (centres[labels] if has_base_classes else reduced_centres).norm(dim=1)
        product /= lengths.clamp(min=1e-20)
    own = 2 * product - points.square().sum(1) - class_anchors[labels].square().sum(1)
    own = own.cpu()[:, None].repeat(1, len(groups.sizes))

    # The space is centred on the base classes. To play a small class, one of them must first leave that centre.
    base_counts = memory.counts * memory.is_base
    shares = (base_counts / (base_counts.sum() - base_counts).clamp(min=1))[labels] * has_base_classes
    shifts = shares.to(centres)[:, None] * centres[labels]
    shifted_points = method.normalised(query_points + shifts)
    for group, size in enumerate(groups.sizes[:-1]):
        small_anchors = method.normalised(method.points(_small_class_means(kept, queries, size)) + shifts)
        to_small = -(shifted_points - small_anchors).square().sum(1).cpu()
        own[:, group] = to_small.where(groups.of_class[labels] > group, own[:, group])
    to_classes.scatter_(1, labels[:, None], -math.inf)
    others = [to_classes[:, groups.of_class == group].amax(1) for group in range(len(groups.sizes))]
    return Similarities(groups.of_class[labels], own, torch.stack(others, 1))


def _threshold_for(level: float, values: np.ndarray, margin: float) -> float:
    """What a new value from the same source as `values` reaches with chance `level`."""
    falling = np.concatenate([[values.max() + margin], np.sort(values)[::-1], [values.min() - margin]])
    return float(np.interp(level, np.linspace(0, 1, len(falling)), falling))


def _solve(level: float, samples: Sequence[tuple[np.ndarray, np.ndarray]], margin: float) -> np.ndarray:
    """Each group's threshold. They depend on each other, since a row that any class accepts is accepted."""
    thresholds = np.array([_threshold_for(level, own, margin) for own, _ in samples])
    for _ in range(_SOLVER_ROUNDS if len(samples) > 1 else 1):
        for group, (own, others) in enumerate(samples):
            in_group = np.maximum(own, others[:, group])
            is_accepted_elsewhere = np.delete(others >= thresholds, group, 1).any(1)
            in_group[is_accepted_elsewhere] = in_group.max()
            thresholds[group] = _threshold_for(level, in_group, margin)
    return thresholds


@dataclass(frozen=True)
class Thresholds:
    """The least similarity at which a class accepts a row.

    Attributes:
        sizes: numbers of rows in a class, rising. Between them, thresholds are linear in 1 / rows.
        levels: shares of known rows to accept, rising. A version 1 model has only one.
        table: [sizes, levels].
        strangers_accepted: the expected share at each level; empty if it could not be measured.
    """

    sizes: Sequence[int] = (1,)
    levels: Sequence[float] = (DEFAULT_ACCEPT,)
    table: Sequence[Sequence[float]] = ((0.0,),)
    strangers_accepted: Sequence[float] = ()

    @classmethod
    def from_held_out(cls, found: Similarities, counts: Tensor) -> "Thresholds":
        """A held-out row plays a stranger when its own class is left out."""
        row_groups, own, others = (part.numpy().astype(np.float64) for part in found)
        sizes = SizeGroups.of(counts).sizes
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
        by_level = np.stack([_solve(level, samples, margin) for level in ACCEPT_LEVELS])
        by_level = np.minimum.accumulate(by_level)
        strangers = [float((others >= thresholds).any(1).mean()) for thresholds in by_level]
        return cls(sizes, ACCEPT_LEVELS, by_level.T.tolist(), strangers)

    @classmethod
    def from_class_means(cls, method: Method, means: Tensor) -> "Thresholds":
        """A guess for when no row can be held out. It sees only how far apart the classes are."""
        class_anchors = anchors(method, means[:MAX_COMPARED_CLASSES])
        to_others = prototype_logits(class_anchors, class_anchors).fill_diagonal_(-math.inf)
        distance = -to_others.amax(1).median().item()
        if method.cosine:
            row = [-multiple * distance**0.25 for multiple in _ONE_SHOT_ANGLES]
        else:
            row = [-multiple * distance for multiple in _ONE_SHOT_DISTANCES]
        return cls((1,), _ONE_SHOT_LEVELS, [row])

    def by_class(self, counts: Tensor) -> Tensor:
        """[classes, levels], falling along the levels."""
        knots = [1 / size for size in reversed(self.sizes)]
        columns = np.array(self.table)[::-1].T
        return torch.from_numpy(np.stack([np.interp(1 / counts.numpy(), knots, c) for c in columns], 1)).float()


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
