"""Turns scores into probabilities that mean what they say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory

# For `prior_scale`. They were chosen on embeddings of photos and sentences.
_SCALE_TIMES_DEVIATION = 1.22
# Bounds on the lead of a class's own row over the others, in logits. The first is for two classes.
_MIN_LOGIT_LEAD = 7.0
_MAX_LOGIT_LEAD = 22.0
_PRIOR_LOG_DEVIATION = 0.5
_DOUBTFUL_ROWS = 0.15
_MIN_OTHER_CLASSES = 3
_NORMAL_DEVIATIONS_PER_MEDIAN = 1.4826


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


def balanced_weights(labels: Tensor) -> Tensor:
    """Float64 [rows] that sum to 1, and give each class among `labels` the same share."""
    weights = 1 / labels.bincount()[labels].double()
    return weights / weights.sum()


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
        return _MIN_LOGIT_LEAD * others.shape[1] ** 0.5 / lead
    logit_lead = _SCALE_TIMES_DEVIATION * lead / max(deviation, 1e-6 * lead)
    return min(max(logit_lead, _MIN_LOGIT_LEAD), _MAX_LOGIT_LEAD) / lead


def best_scale(scores: Tensor, labels: Tensor, prior: float | None = None) -> float:
    """The multiple of the scores with the least cross-entropy.

    A fraction of one more row, of no known class, keeps it finite when every row is classified correctly.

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
    doubt = _DOUBTFUL_ROWS / (len(labels) + 2)
    weights = balanced_weights(labels)
    target = (1 - doubt) * (weights @ scores.gather(1, labels[:, None])).item() - doubt

    def loss(log_scale: float) -> float:
        scale = math.exp(log_scale)
        cross_entropy = (weights @ (scores * scale).logsumexp(1)).item() - scale * target
        surprise = 0 if prior is None else (log_scale - math.log(prior * spread)) / _PRIOR_LOG_DEVIATION
        return cross_entropy + surprise**2 / (2 * len(labels))

    return math.exp(minimize_scalar(loss, bounds=(-6, 8), options={"xatol": 1e-3}).x) / spread
