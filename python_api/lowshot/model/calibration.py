"""Turns scores into probabilities that mean what they say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method
from lowshot.model import novelty
from lowshot.model.held_out_rows import HeldOutRows, scores_with

_MOST_SCORES = 1 << 22


@dataclass(frozen=True)
class Calibration:
    """A logit is `scale * (gain * score + offset)`. A base class has gain 1 and offset 0.

    Any other class's come from its number of rows n, linearly in 1 / n between the numbers in `shots`.
    """

    scale: float = 1.0
    shots: Sequence[int] = ()
    gains: Sequence[float] = ()
    offsets: Sequence[float] = ()
    # The least likeness of a known row: for a class of `typical_rows`, and for a class of one.
    thresholds: Sequence[float] = (0.0, 0.0)
    typical_rows: int = 2

    def least_likeness(self, memory: ClassMemory) -> Tensor:
        return torch.from_numpy(np.interp(1 / memory.counts, [1 / self.typical_rows, 1], self.thresholds)).float()

    def line(self, memory: ClassMemory) -> Tensor:
        """[2, classes]: what to multiply scores by, and what to add."""
        knots, places = [0, *(1 / count for count in self.shots[::-1])], ~memory.is_base / memory.counts.double()
        columns = ([1, *self.gains[::-1]], [0, *self.offsets[::-1]])
        return self.scale * torch.from_numpy(np.stack([np.interp(places, knots, column) for column in columns])).float()


@dataclass(frozen=True)
class Contest:
    """The scores of the same queries for base and for few-shot classes."""

    base: Tensor  # [queries, B]
    novel: Tensor  # [draws of the shots, queries, N]
    labels: Tensor  # base classes first
    weights: Tensor  # of the queries, summing to 1
    scale: float

    def accuracy(self, gain: float, offset: float) -> float:
        (base, best_base), (novel, best_novel) = self.base.max(1), self.novel.max(2)
        predicted = torch.where(gain * novel + offset > base, best_novel + self.base.shape[1], best_base)
        return ((predicted == self.labels) * self.weights).sum(1).mean().item()

    def best_line(self) -> tuple[float, float]:
        """The gain and offset for the novel scores with the least cross-entropy."""
        level = self.base.amax(1).mean().item()  # turning about a typical winning score keeps the two unknowns apart
        rivals, novel = (self.scale * (self.base - level)).logsumexp(1), self.scale * (self.novel - level)
        places = self.labels - self.base.shape[1]
        true = novel[:, torch.arange(len(places)), places.clamp(min=0)].mean(0)

        @torch.enable_grad()
        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            line = torch.tensor(values, requires_grad=True)
            everything = torch.logaddexp((line[0] * novel).logsumexp(2).double() + line[1], rivals).mean(0)
            total = (self.weights * (everything - (places >= 0) * (line[0] * true + line[1]))).sum()
            # A slight pull towards no change keeps the line finite when every row is classified correctly.
            total = total + 1e-4 * (10 * (line[0] - 1) ** 2 + line[1] ** 2)
            return total.item(), torch.autograd.grad(total, line)[0].numpy()

        gain, offset = minimize(loss, [1.0, 0.0], jac=True, bounds=[(0.2, 5), (None, None)], tol=1e-4).x
        return gain, offset / self.scale + level * (1 - gain)


def best_scale(scores: Tensor, labels: Tensor) -> float:
    """The multiple of the scores with the least cross-entropy.

    One more row, of no known class, keeps it finite when every row is classified correctly.
    """
    scores = scores.double() - scores.amax(1, keepdim=True)
    spread, doubt = -scores.mean().item(), 1 / (len(labels) + 2)
    if spread == 0:
        return 1.0
    target = (1 - doubt) * scores.gather(1, labels[:, None]).mean().item() / spread - doubt

    def loss(log_scale: float) -> float:
        scale = math.exp(log_scale)
        return (scores * (scale / spread)).logsumexp(1).mean().item() - scale * target

    return math.exp(minimize_scalar(loss, bounds=(-6, 8), options={"xatol": 1e-3}).x) / spread


def fit_calibration(method: Method, data: ClassRows, is_base: Tensor, held: HeldOutRows | None) -> Calibration:
    if len(data) < 2:
        return Calibration()
    if held is None:
        # With one row to a class, the rows themselves give a cautious scale, and show only what strangers score.
        rows = data.where(torch.arange(len(data)) < _MOST_SCORES // len(data))
        scores = scores_with(method.copy(), data, is_base, rows)
        alike = novelty.likeness(method, rows.rows(), novelty.anchors(method, method.prepared(data).means))
        threshold = novelty.threshold_from_strangers(novelty.with_and_without(alike, rows.labels), method.cosine)
        return Calibration(best_scale(scores, rows.labels), thresholds=[threshold] * 2)
    thresholds = [novelty.best_threshold(found) for found in (held.likeness, held.one_shot_likeness)]
    typical = max(2, int(data.counts[held.labels].median()))
    return Calibration(best_scale(held.scores, held.labels), thresholds=thresholds, typical_rows=typical)
