"""Turns scores into probabilities that mean what they say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory

# For `prior_scale`. They were chosen on held-out base classes.
_SCALE_TIMES_DEVIATION = 1.22
# Bounds on the lead of a class's own row over the others, in logits. The first is for two classes.
_MIN_LOGIT_LEAD = 5.0
_MAX_LOGIT_LEAD = 22.0
_PRIOR_LOG_DEVIATION = 1.0
_MIN_OTHER_CLASSES = 3
_NORMAL_DEVIATIONS_PER_MEDIAN = 1.4826
_NEGLIGIBLE_EXPONENT = -50  # Lower ones give denormal numbers, which are slow.
_PULL = np.array([1e-3, 1e-4])  # on a line's gain and offset


@dataclass(frozen=True)
class Calibration:
    """A logit is `scale * (gain * score + offset)`. A base class has gain 1 and offset 0.

    Any other class's come from its number of rows n, linearly in 1 / n between the numbers in `shots`.
    """

    scale: float = 1.0
    shots: Sequence[int] = ()
    gains: Sequence[float] = ()
    offsets: Sequence[float] = ()

    def line(self, memory: ClassMemory) -> Tensor:
        """[2, classes]: what to multiply scores by, and what to add."""
        knots = [0, *(1 / shots for shots in reversed(self.shots))]
        places = ~memory.is_base / memory.counts.double()
        gains = np.interp(places, knots, [1, *reversed(self.gains)])
        offsets = np.interp(places, knots, [0, *reversed(self.offsets)])
        return self.scale * torch.from_numpy(np.stack([gains, offsets])).float()


@dataclass(frozen=True)
class BaseNovelScores:
    """The scores of the same queries for base and for few-shot classes."""

    base: Tensor  # [queries, base classes]
    novel: Tensor  # [draws of the shots, queries, novel classes]
    labels: Tensor  # with the base classes first
    weights: Tensor  # of the queries, summing to 1
    scale: float

    @cached_property
    def _best(self) -> tuple[Any, Any]:
        return self.base.max(1), self.novel.max(2)

    def accuracy(self, gain: float, offset: float) -> float:
        """Among all classes, once the novel scores are multiplied by `gain` and raised by `offset`."""
        (base_score, base_class), (novel_score, novel_class) = self._best
        novel_wins = gain * novel_score + offset > base_score
        predicted = torch.where(novel_wins, novel_class + self.base.shape[1], base_class)
        return ((predicted == self.labels) * self.weights).sum(1).mean().item()

    def best_line(self) -> tuple[float, float]:
        """The gain and offset for the novel scores with the least cross-entropy."""
        from scipy.optimize import minimize

        # Turning about a typical winning score keeps the two unknowns apart.
        level = self.base.amax(1).mean().item()
        base_total = (self.scale * (self.base - level)).logsumexp(1).double()
        novel = self.scale * (self.novel - level)
        novel_labels = self.labels - self.base.shape[1]
        true_scores = novel[:, torch.arange(len(novel_labels)), novel_labels.clamp(min=0)].mean(0)

        best_scores = novel.amax(2)
        gaps = (novel - best_scores[..., None]).contiguous()
        is_novel = (novel_labels >= 0).double()
        weights = self.weights.double()

        def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
            gain, offset = line.tolist()
            powers = (gain * gaps).clamp_(min=_NEGLIGIBLE_EXPONENT).exp_()
            sums = powers.sum(2)
            novel_total = gain * best_scores + sums.log().double() + offset
            expected_scores = best_scores + powers.mul_(gaps).sum(2) / sums
            novel_chance = (novel_total - base_total).sigmoid()
            losses = torch.logaddexp(novel_total, base_total).mean(0) - is_novel * (gain * true_scores + offset)
            by_gain = (novel_chance * expected_scores).mean(0) - is_novel * true_scores
            by_offset = novel_chance.mean(0) - is_novel
            total, *gradient = (torch.stack([losses, by_gain, by_offset]) @ weights).tolist()
            # A slight pull towards no change keeps the line finite when every row is classified correctly.
            moves = line - (1, 0)
            return total + _PULL @ moves**2, gradient + 2 * _PULL * moves

        gain, offset = minimize(loss, [1.0, 0.0], jac=True, bounds=[(0.2, 5), (None, None)], tol=1e-4).x
        return gain, offset / self.scale + level * (1 - gain)


def prior_scale(scores: Tensor, labels: Tensor) -> float:
    """A multiple of the scores that needs no held-out row.

    A row's scores for classes other than its own show how much scores vary by chance.

    Args:
        scores: [rows, classes], of rows that the classes have.
        labels: [rows].
    """
    is_own = torch.zeros_like(scores, dtype=torch.bool).scatter(1, labels[:, None], True)
    others = scores[~is_own].view(len(scores), -1).double()
    lead = (scores[is_own] - others.mean(1)).mean().item()
    if lead <= 0:
        return 1.0
    # A few classes that are much alike would swell a standard deviation, so this is the median one, scaled to match.
    centred = others - others.mean(1, keepdim=True)
    deviation = _NORMAL_DEVIATIONS_PER_MEDIAN * (centred - centred.median()).abs().median().item()
    if others.shape[1] < _MIN_OTHER_CLASSES:
        return _MIN_LOGIT_LEAD * others.shape[1] / lead
    logit_lead = _SCALE_TIMES_DEVIATION * lead / max(deviation, 1e-6 * lead)
    return min(max(logit_lead, _MIN_LOGIT_LEAD), _MAX_LOGIT_LEAD) / lead


def best_scale(scores: Tensor, labels: Tensor, prior: float | None = None) -> float:
    """The multiple of the scores with the least cross-entropy.

    One more row, of no known class, keeps it finite when every row is classified correctly.

    Args:
        scores: [rows, classes], of held-out rows.
        labels: [rows].
        prior: a multiple to lean towards, for as long as the rows are few.
    """
    from scipy.optimize import minimize_scalar

    scores = scores.double() - scores.amax(1, keepdim=True)
    spread = -scores.mean().item()
    if spread == 0:
        return 1.0
    scores /= spread
    doubt = 1 / (len(labels) + 2)
    target = (1 - doubt) * scores.gather(1, labels[:, None]).mean().item() - doubt

    def loss(log_scale: float) -> float:
        scale = math.exp(log_scale)
        cross_entropy = (scores * scale).logsumexp(1).mean().item() - scale * target
        surprise = 0 if prior is None else (log_scale - math.log(prior * spread)) / _PRIOR_LOG_DEVIATION
        return cross_entropy + surprise**2 / (2 * len(labels))

    return math.exp(minimize_scalar(loss, bounds=(-6, 8), options={"xatol": 1e-3}).x) / spread
