"""Scores rows that are left out of their classes for the purpose."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lowshot.data.arrays import ceil_div
from lowshot.data.classes import ClassMemory, ClassRows, find_base_classes
from lowshot.methods.interface import Method, Run
from lowshot.model.novelty import Similarities, SizeGroups, class_spread, held_out_similarities
from lowshot_ext import prototype_topk

FOLDS = 5
_MAX_HELD_OUT = 2000
_MAX_SCORES = 1 << 22
_MAX_ROWS_FOR_SLOW_FOLDS = 200
_MAX_TRAINING_ROWS = 50_000
_MIN_TRAINING_ROWS_PER_CLASS = 50


def training_classes(is_base: Tensor) -> Tensor:
    """A mask of the classes that a method is fitted to: the base classes, or all if those are fewer than two."""
    return is_base if is_base.sum() >= 2 else torch.ones_like(is_base)


@dataclass(frozen=True)
class RowFold:
    """Rows to learn from, and other rows of the same classes to test on."""

    kept: ClassRows
    queries: ClassRows
    is_base: Tensor

    @cached_property
    def training_rows(self) -> ClassRows:
        return self.kept.classes(training_classes(self.is_base))

    def hits(self, method: Method) -> Tensor:
        """[queries]: 1 where a method whose `means_suffice` is right, once fitted. The rows must be prepared."""
        method.fit(self.training_rows, Run())
        method.update(ClassMemory.empty(self.kept.dimensions, self.is_base).grown(self.kept, 0), self.kept.counts > 0)
        points = method.normalised(self.queries.mapped(method.points, method.device))
        _, nearest = prototype_topk(points, method.prototypes, 1)
        return (nearest[:, 0].cpu() == self.queries.labels).double()


def row_folds(data: ClassRows, is_base: Tensor | None = None) -> list[RowFold]:
    """Up to five folds of shuffled rows. A class's only row is never held out, so there may be none.

    Large classes have enough rows to test on in their first fold.
    """
    is_base = find_base_classes(data.counts) if is_base is None else is_base
    data = data.first(max(_MIN_TRAINING_ROWS_PER_CLASS, _MAX_TRAINING_ROWS // len(data)))
    budget = min(_MAX_HELD_OUT, _MAX_SCORES // len(data))
    held_counts = data.counts.clamp(max=ceil_div(budget, len(data))) * (data.counts > 1)
    held_counts *= held_counts.cumsum(0) <= 2 * budget
    fold_sizes = ceil_div(data.counts, FOLDS)
    fold_of_row = data.ranks // fold_sizes[data.labels]
    is_held = data.ranks < held_counts[data.labels]
    masks = [is_held & (fold_of_row == fold) for fold in range(FOLDS)]
    return [RowFold(data.where(~mask), data.where(mask), is_base) for mask in masks if mask.any()]


@dataclass(frozen=True)
class HeldOutRows:
    """What a method made of rows that it did not have."""

    folds: list[RowFold]
    scores: Tensor  # [rows, classes], fold by fold
    similarities: Similarities
    size_ratio: float  # how many times larger their classes are than when they were held out

    @property
    def rows(self) -> Tensor:
        """[rows]: their numbers in the features."""
        return torch.cat([fold.queries.order for fold in self.folds])

    @property
    def labels(self) -> Tensor:
        """[rows]: their classes."""
        return torch.cat([fold.queries.labels for fold in self.folds])


def hold_out_rows(method: Method, memory: ClassMemory, data: ClassRows, refit: bool) -> HeldOutRows | None:
    """Takes each fold's rows out of their classes, and scores them.

    Args:
        method: a fitted method, which stays as it is. One that is slow to update gets one fold of many rows.
        memory: its classes.
        data: shuffled rows that are in `memory`, as the user gave them. They need not be all of its rows.
        refit: whether to fit a closed-form method again without each fold. With many rows, that changes little.

    Returns:
        None if every class has only one row.
    """
    is_closed_form = method.means_suffice and not method.trains
    is_quick = is_closed_form or len(data.order) <= _MAX_ROWS_FOR_SLOW_FOLDS
    folds = row_folds(data, memory.is_base)[: FOLDS if is_quick else 1]
    if not folds:
        return None
    spread = class_spread(method, memory.means)
    method = method.copy()
    groups = SizeGroups.of(memory.counts)
    scores = []
    similarities = []
    size_ratios = []
    for fold in folds:
        to_model_units = 1.0
        if refit and is_closed_form:
            method.fit(method.prepared(fold.training_rows), Run())
            to_model_units = 1.0 if method.cosine else spread / class_spread(method, memory.means)
        kept = method.prepared(fold.kept)
        queries = method.prepared(fold.queries)
        reduced = memory.without(queries)
        reduced = reduced.with_examples(kept.first(method.examples_per_class(memory)))
        method.update(reduced, torch.ones_like(memory.is_base))
        scores.append(to_model_units * method(fold.queries.rows().to(method.device)).cpu())
        row_groups, own, others = held_out_similarities(method, memory, reduced, kept, queries, groups)
        similarities.append((row_groups, to_model_units * own, to_model_units * others))
        size_ratios.append((memory.counts / reduced.counts)[fold.queries.labels])
    joined = Similarities(*(torch.cat(parts) for parts in zip(*similarities, strict=True)))
    return HeldOutRows(folds, torch.cat(scores), joined, torch.cat(size_ratios).mean().item())
