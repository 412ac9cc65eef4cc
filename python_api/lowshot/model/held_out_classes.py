"""Tries a method on base classes that are held out to play new ones."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.data.split import Split
from lowshot.methods.interface import Method, Run
from lowshot.model.calibration import Calibration, Contest, best_scale
from lowshot_ext import prototype_logits, prototype_topk

FOLDS = 3
LEAST_CLASSES = 2 * FOLDS
_MOST_CLASSES, _MOST_ROWS, _MOST_QUERIES = 600, 30_000, 6000
_DRAWS, _CALIBRATION_DRAWS, _CALIBRATED_SHOTS = 24, 6, (1, 2, 5, 10, 20)


def make_folds(base: ClassRows, seed: int) -> list[Split]:
    """Each class, up to a limit, is novel in one fold. Rows must come shuffled."""
    classes = torch.from_numpy(np.random.default_rng(seed).permutation(len(base))[:_MOST_CLASSES])
    base = base.reordered(classes).first(_MOST_ROWS // len(classes))
    held = (base.counts // 3).clamp(max=_MOST_QUERIES // len(base))
    pool, queries, folds = base.after(held), base.first(held), []
    for fold in range(FOLDS):
        is_novel = torch.arange(len(base)) % FOLDS == fold
        order = is_novel.int().argsort(stable=True)
        folds.append(Split(order.numpy(), int((~is_novel).sum()), pool.reordered(order), queries.reordered(order)))
    return folds


@dataclass
class Rehearsal:
    """A method whose `means_suffice`, fitted to one fold."""

    method: Method
    fold: Split

    def __post_init__(self) -> None:
        method, pool = self.method, self.method.prepared(self.fold.pool)
        method.fit(pool.classes(self.fold.is_base), Run())
        everything = ClassMemory.empty(pool.dimensions, self.fold.is_base).grown(pool, 0)
        method.update(everything, everything.counts > 0)

    def _queries(self) -> Tensor:
        method = self.method
        return method.normalised(method.prepared(self.fold.queries).mapped(method.points, method.device))

    def _novel_prototypes(self, shots: tuple[int, ...], draws: int) -> list[Tensor]:
        """[draws, novel classes, D] for each number of shots. The draws are the same for every method."""
        pool = self.method.prepared(self.fold.pool.classes(~self.fold.is_base))
        points = pool.mapped(self.method.points, self.method.device)
        # Runs of rows, which are random because the rows are shuffled, and overlap as little as they can.
        ranks = (torch.arange(draws * count).view(draws, 1, count) % pool.counts[:, None] for count in shots)
        return [self.method.prototypes_of(points[pool.starts[:, None] + rank]) for rank in ranks]

    @cached_property
    def accuracies(self) -> Tensor:
        """[novel classes, 3]: among novel classes at one and five shots, and among all classes with every row."""
        base, labels = self.fold.base_count, self.fold.queries.labels
        queries, novel = self._queries()[labels >= base], labels[labels >= base] - base
        hits = [
            (torch.stack([prototype_topk(queries, drawn, 1)[1][:, 0] for drawn in draws]).cpu() == novel)
            .double()
            .mean(0)
            for draws in self._novel_prototypes((1, 5), _DRAWS)
        ]
        hits.append((prototype_topk(queries, self.method.prototypes, 1)[1][:, 0].cpu() == novel + base).double())
        return torch.stack([novel.bincount(hit) / novel.bincount() for hit in hits], 1)

    def contests(self, shots: tuple[int, ...]) -> list[Contest]:
        """Base against novel classes, for each number of shots."""
        base, labels, queries = self.fold.base_count, self.fold.queries.labels, self._queries()
        among_base = prototype_logits(queries, self.method.prototypes[:base]).cpu()
        scale, weights = (
            best_scale(among_base[labels < base], labels[labels < base]),
            1 / self.fold.queries.counts[labels],
        )
        return [
            Contest(among_base, prototype_logits(queries, prototypes).cpu(), labels, weights / weights.sum(), scale)
            for prototypes in self._novel_prototypes(shots, _CALIBRATION_DRAWS)
        ]

    def accuracy_among_all(self) -> float:
        return sum(contest.accuracy(1, 0) for contest in self.contests((1, 5))) / 2


def calibrate(rehearsals: list[Rehearsal], calibration: Calibration) -> Calibration:
    """The line with the best probabilities can cost accuracy, so it is followed only as far as accuracy rises."""
    shots = tuple(count for count in _CALIBRATED_SHOTS if count <= rehearsals[0].fold.pool.counts.median())
    lines, unchanged = [], np.array([1.0, 0.0])
    for contests in zip(*(rehearsal.contests(shots) for rehearsal in rehearsals), strict=True):
        fitted = np.mean([contest.best_line() for contest in contests], 0)
        tried = [unchanged + share * (fitted - unchanged) for share in (0, 0.5, 1)]
        lines.append(tried[np.argmax([sum(contest.accuracy(*line) for contest in contests) for line in tried])])
    gains, offsets = np.transpose(lines).tolist()
    return replace(calibration, shots=shots, gains=gains, offsets=offsets)
