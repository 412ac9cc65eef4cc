"""Scores rows that are left out of their classes for the purpose."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method, Run
from lowshot.model import novelty

FOLDS = 5
# Multiply-adds to spend on trials: about a minute on two cores. A count, so that results are repeatable.
_BUDGET = 2.5e12
_MOST_HELD, _MOST_SCORES, _MOST_KEPT = 2000, 1 << 22, 50_000


def affordable_fits(data: ClassRows) -> int:
    """Of a covariance prior."""
    return int(_BUDGET / (data.dimensions**2 * (len(data.order) + 10 * data.dimensions)))


@dataclass(frozen=True)
class HeldOutRows:
    rows: Tensor  # their numbers in the features
    labels: Tensor
    scores: Tensor  # [rows, classes]
    likeness: Tensor  # as from `novelty.with_and_without`
    one_shot_likeness: Tensor  # had each class only one row

    @property
    def hits(self) -> Tensor:
        return (self.scores.argmax(1) == self.labels).double()


def scores_with(method: Method, classes: ClassRows, is_base: Tensor, queries: ClassRows) -> Tensor:
    """`method` is updated to know just `classes`."""
    memory = ClassMemory.empty(classes.dimensions, is_base)
    method.update(memory.grown(method.prepared(classes), method.examples_per_class(memory)), torch.ones_like(is_base))
    return method(queries.rows()).cpu()


def hold_out_rows(method: Method, data: ClassRows, is_base: Tensor) -> HeldOutRows | None:
    """Rows must come shuffled. A class's only row is never left out, so there may be none.

    A closed-form method is fitted again without each fold. One that trains is used as it is, on one fold.
    """
    data, budget = data.first(max(50, _MOST_KEPT // len(data))), min(_MOST_HELD, _MOST_SCORES // len(data))
    wanted = data.counts.clamp(max=math.ceil(budget / len(data))) * (data.counts > 1)
    wanted *= wanted.cumsum(0) <= 2 * budget
    folds = (data.ranks // -(-data.counts // FOLDS)[data.labels]).masked_fill(data.ranks >= wanted[data.labels], -1)
    method, parts, closed_form = method.copy(), [], method.means_suffice
    for fold in range(FOLDS if closed_form and affordable_fits(data) >= 3 * FOLDS else 1):
        if (folds == fold).any():
            kept, queries = data.where(folds != fold), data.where(folds == fold)
            if closed_form:
                method.fit(method.prepared(kept.classes(is_base) if is_base.sum() >= 2 else kept), Run())
            anchors = (novelty.anchors(method, method.prepared(rows).means) for rows in (kept, kept.first(1)))
            alike = (
                novelty.with_and_without(novelty.likeness(method, queries.rows(), a), queries.labels) for a in anchors
            )
            parts.append((queries.order, queries.labels, scores_with(method, kept, is_base, queries), *alike))
    return HeldOutRows(*map(torch.cat, zip(*parts, strict=True))) if parts else None
