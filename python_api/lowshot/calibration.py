"""Turns scores into probabilities that mean what they say."""

import math

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.method import Method

_MOST_ROWS = 2000
_MOST_SCORES = 1 << 22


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


def fit_scale(method: Method, data: ClassRows, is_base: Tensor) -> float:
    """Fits the scale on rows that are left out of their classes for the purpose. Leaves `method` to be updated."""
    budget = min(_MOST_ROWS, _MOST_SCORES // len(data))
    held = ((data.counts + 3) // 5).clamp(max=math.ceil(budget / len(data)))
    held *= held.cumsum(0) <= 2 * budget
    memory = ClassMemory.empty(data.dimensions, is_base)
    method.update(memory.grown(data.after(held), method.examples_per_class(memory)), torch.ones_like(is_base))
    # With one row per class nothing can be held out, and the rows themselves give a cautious scale.
    checked = data.first(held) if held.any() else data.where(torch.arange(len(data)) < budget)
    return best_scale(method(checked.rows().to(method.device)).cpu(), checked.labels)
