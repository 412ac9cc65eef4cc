"""Tries a method on base classes that are held out to play new ones."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method, Run
from lowshot.model.calibration import BaseNovelScores, Calibration, best_scale
from lowshot_ext import prototype_logits, prototype_topk

FOLDS = 3
MIN_CLASSES = 2 * FOLDS
_MAX_QUERIES = 6000
_SEARCH_SHOTS = (1, 5)
_SEARCH_DRAWS = 24
_CALIBRATION_SHOTS = (1, 2, 5, 10, 20)
_CALIBRATION_DRAWS = 6


@dataclass(frozen=True)
class ClassFold:
    """Prepared rows, of which a third of the classes play novel ones. All the settings that are tried share it.

    Base classes come first in `pool` and in `queries`.
    """

    base_count: int
    pool: ClassRows  # what base classes train on, and what shots are drawn from
    queries: ClassRows

    @property
    def is_base(self) -> Tensor:
        return torch.arange(len(self.pool)) < self.base_count

    @cached_property
    def base(self) -> ClassRows:
        return self.pool.classes(self.is_base)

    @cached_property
    def memory(self) -> ClassMemory:
        return ClassMemory.empty(self.pool.dimensions, self.is_base).grown(self.pool, 0)

    def shot_means(self, shots: int, draws: int) -> Tensor:
        """[draws, novel classes, D]. A draw is a run of the shuffled rows, and draws overlap as little as they can."""
        key = ("shot means", shots, draws)
        if key not in self.pool.statistics:
            novel = self.pool.classes(~self.is_base)
            ranks = torch.arange(draws * shots).view(draws, 1, shots) % novel.counts[:, None]
            places = novel.starts[:, None] + ranks
            means = [novel.rows(draw.flatten()).unflatten(0, draw.shape).mean(1) for draw in places]
            self.pool.statistics[key] = torch.stack(means)
        return self.pool.statistics[key]


def class_folds(base: ClassRows) -> list[ClassFold]:
    """Each class is novel in one fold. Classes and rows must come shuffled."""
    query_counts = (base.counts // 3).clamp(max=_MAX_QUERIES // len(base))
    pool = base.after(query_counts)
    queries = base.first(query_counts)
    folds = []
    for fold in range(FOLDS):
        is_novel = torch.arange(len(base)) % FOLDS == fold
        base_first = is_novel.int().argsort(stable=True)
        folds.append(ClassFold(int((~is_novel).sum()), pool.reordered(base_first), queries.reordered(base_first)))
    return folds


class FoldFit:
    """A method whose `means_suffice`, fitted to one fold's base classes when it is first needed."""

    def __init__(self, method: Method, fold: ClassFold) -> None:
        self._unfitted = method
        self.fold = fold

    @cached_property
    def method(self) -> Method:
        method = self._unfitted
        method.fit(self.fold.base, Run())
        method.update(self.fold.memory, torch.ones_like(self.fold.is_base))
        return method

    def _points(self, queries: ClassRows) -> Tensor:
        return self.method.normalised(queries.mapped(self.method.points, self.method.device))

    def _novel_logits(self, points: Tensor, shots: int, draws: int) -> Tensor:
        """[draws, queries, novel classes], on the CPU."""
        method = self.method
        means = method.points(self.fold.shot_means(shots, draws))
        prototypes = method.normalised(method.space.prototypes(means, torch.tensor(shots, device=method.device)))
        logits = prototype_logits(points, prototypes.flatten(0, 1)).cpu()
        return logits.unflatten(1, prototypes.shape[:2]).transpose(0, 1)

    @cached_property
    def accuracies(self) -> Tensor:
        """[novel classes, 3]: among novel classes at one and five shots, and among all classes with every row."""
        queries = self.fold.queries.classes(~self.fold.is_base)
        points = self._points(queries)
        hits = []
        for shots in _SEARCH_SHOTS:
            # numpy's argmax is several times quicker than torch's.
            predicted = torch.from_numpy(self._novel_logits(points, shots, _SEARCH_DRAWS).numpy().argmax(2))
            hits.append((predicted == queries.labels).double().mean(0))
        _, nearest = prototype_topk(points, self.method.prototypes, 1)
        hits.append((nearest[:, 0].cpu() == queries.labels + self.fold.base_count).double())
        return torch.stack([queries.labels.bincount(hit) / queries.counts for hit in hits], 1)

    def base_against_novel(self, shot_counts: tuple[int, ...]) -> list[BaseNovelScores]:
        """The scores of all queries, for each number of shots."""
        queries = self.fold.queries
        points = self._points(queries)
        among_base = prototype_logits(points, self.method.prototypes[: self.fold.base_count]).cpu()
        is_base_query = queries.labels < self.fold.base_count
        scale = best_scale(among_base[is_base_query], queries.labels[is_base_query])
        weights = 1 / (len(queries) * queries.counts[queries.labels])
        return [
            BaseNovelScores(
                among_base, self._novel_logits(points, shots, _CALIBRATION_DRAWS), queries.labels, weights, scale
            )
            for shots in shot_counts
        ]

    def accuracy_among_all(self) -> float:
        """With the base classes competing, as the mean of one and five shots."""
        return float(np.mean([scores.accuracy(1, 0) for scores in self.base_against_novel(_SEARCH_SHOTS)]))


def with_novel_lines(calibration: Calibration, fits: list[FoldFit]) -> Calibration:
    """Adds a gain and an offset for the scores of classes with few rows.

    The line with the best probabilities can cost accuracy, so it is followed only as far as accuracy rises.
    """
    shot_counts = tuple(shots for shots in _CALIBRATION_SHOTS if shots <= fits[0].fold.pool.counts.median())
    unchanged = np.array([1.0, 0.0])
    lines = []
    for by_fold in zip(*(fit.base_against_novel(shot_counts) for fit in fits), strict=True):
        fitted = np.mean([scores.best_line() for scores in by_fold], 0)
        candidates = [unchanged + share * (fitted - unchanged) for share in (0, 0.5, 1)]
        accuracies = [sum(scores.accuracy(*line) for scores in by_fold) for line in candidates]
        lines.append(candidates[np.argmax(accuracies)])
    gains, offsets = np.transpose(lines).tolist()
    return replace(calibration, shots=shot_counts, gains=gains, offsets=offsets)
