"""Scores rows that are left out of their classes for the purpose."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowshot.data.arrays import ceil_div
from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.discriminant import Discriminant
from lowshot.methods.interface import Method, Run
from lowshot.model.head import Head

FOLDS = 5
_FEW_FOLDS = 2
_LARGE_CLASS = 20
_MAX_HELD_OUT = 2000
_MAX_SCORES = 1 << 21
_MAX_ROWS_FOR_SLOW_FOLDS = 200
_MAX_TRAINING_ROWS = 50_000
_MIN_TRAINING_ROWS_PER_CLASS = 50


class RowFold(NamedTuple):
    """Rows to learn from, and other rows of the same classes to test on."""

    kept: ClassRows
    queries: ClassRows


class HeldOutRows(NamedTuple):
    """What a method made of rows that it did not have."""

    rows: Tensor  # their numbers in the features
    labels: Tensor
    scores: Tensor  # [rows, classes]
    size_ratio: float  # how many times larger their classes are than when they were held out


def training_classes(method_class: type[Method], is_base: Tensor) -> Tensor:
    """A mask of the classes that a method is fitted to. With fewer than two base classes, that is all of them."""
    return torch.ones_like(is_base) if method_class.learns_from_all_classes or is_base.sum() < 2 else is_base


def rows_to_hold_out(data: ClassRows) -> Tensor:
    """bool [rows]: a bounded number of each class's first rows. A class's only row is never held out."""
    budget = min(_MAX_HELD_OUT, _MAX_SCORES // len(data))
    counts = data.counts.clamp(max=ceil_div(budget, len(data))) * (data.counts > 1)
    counts *= counts.cumsum(0) <= 2 * budget
    return data.ranks < counts[data.labels]


def row_folds(data: ClassRows) -> list[RowFold]:
    """Up to five folds of shuffled rows. Large classes have enough rows to test on in their first fold."""
    data = data.first(max(_MIN_TRAINING_ROWS_PER_CLASS, _MAX_TRAINING_ROWS // len(data)))
    fold_of_row = data.ranks // ceil_div(data.counts, FOLDS)[data.labels]
    is_held = rows_to_hold_out(data)
    masks = [is_held & (fold_of_row == fold) for fold in range(FOLDS)]
    return [RowFold(data.where(~mask), data.where(mask)) for mask in masks if mask.any()]


def _score_deviation(predictor: Method, means: Tensor) -> float:
    """How much the scores of the class means vary. It compares the units of two fits to nearly the same rows."""
    scores = predictor.scores(predictor.points(means[: 1 + _MAX_SCORES // len(means)]))
    return max(scores.double().std(1).mean().item(), 1e-30)


def _scores_by_folds(method: Method, memory: ClassMemory, folds: list[RowFold], refit: bool) -> Tensor:
    deviation = _score_deviation(Head.of(method) or method, memory.means) if refit else 1.0
    method = method.copy()
    scores = []
    for fold in folds:
        kept = method.prepared(fold.kept)
        to_model_units = 1.0
        if refit:
            method.fit(kept.classes(training_classes(type(method), memory.is_base)), Run())
            method.update(memory, torch.ones_like(memory.is_base))
            to_model_units = deviation / _score_deviation(Head.of(method) or method, memory.means)
        reduced = memory.without(method.prepared(fold.queries))
        reduced = reduced.with_examples(kept.first(method.examples_per_class(memory)))
        method.update(reduced, torch.ones_like(memory.is_base))
        predictor = Head.of(method) or method
        scores.append(to_model_units * predictor(fold.queries.rows().to(method.device)).cpu())
    return torch.cat(scores)


def hold_out_rows(
    method: Method, memory: ClassMemory, data: ClassRows, fitted_to: ClassRows | None
) -> HeldOutRows | None:
    """Takes rows out of their classes, and scores them as the model would.

    Args:
        method: a fitted method, which stays as it is. One that is slow to update gets one fold of many rows.
        memory: its classes.
        data: shuffled rows that are in `memory`, as the user gave them. They need not be all of its rows.
        fitted_to: the same rows, prepared, if the method has just been fitted. A closed-form one is then fitted
            again without the held-out rows.

    Returns:
        None if every class has only one row.
    """
    is_closed_form = method.means_suffice and not method.trains
    is_quick = is_closed_form or len(data.order) <= _MAX_ROWS_FOR_SLOW_FOLDS
    folds = row_folds(data)[: FOLDS if is_quick else 1]
    if not folds:
        return None
    has_large_classes = len(folds) <= _FEW_FOLDS and data.counts[folds[0].queries.labels].median() >= _LARGE_CLASS
    # Leaving out one row at a time ignores sharpening. That matters for large classes, which need few folds.
    if fitted_to is not None and type(method) is Discriminant and not has_large_classes:
        queries = data.where(rows_to_hold_out(data))
        scores = method.leave_one_out(fitted_to, method.prepared(queries))
        size_ratios = (memory.counts / (memory.counts - 1))[queries.labels]
        return HeldOutRows(queries.order, queries.labels, scores, size_ratios.mean().item())
    scores = _scores_by_folds(method, memory, folds, refit=is_closed_form and fitted_to is not None)
    rows = torch.cat([fold.queries.order for fold in folds])
    labels = torch.cat([fold.queries.labels for fold in folds])
    by_fold = [(memory.counts / (memory.counts - fold.queries.counts))[fold.queries.labels] for fold in folds]
    return HeldOutRows(rows, labels, scores, torch.cat(by_fold).mean().item())
