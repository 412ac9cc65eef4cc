"""Judges whether a pile of unlabelled rows holds a model's classes at all, or only their look-alikes.

Guesses cannot tell, since every row goes to some class. Two tests on the labelled rows can, and a class must pass both.
The constants were chosen on base classes that were held out to play new ones.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.methods.interface import Method
from lowshot_ext import prototype_topk

_NEIGHBOURS = 8
MIN_PILE_ROWS = _NEIGHBOURS + 1
_COMPARED_NEIGHBOURS = 4
_MAX_PROBES = 1000
_ROWS_PER_CLASS = 5
_MAX_COMPARED_ROWS = 4000
_MIN_BLOCK = 100
# Only classes of fewer rows than this have much to gain, so they are the ones to ask about.
_SMALL_CLASS = 20
# Each test fails below its first value, and passes above its second.
_CLOSENESS_RANGE = (0.62, 0.8)
_EXCESS_RANGE = (0.2, 0.6)


def _ramp(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    low, high = bounds
    return ((values - low) / (high - low)).nan_to_num(0).clamp(0, 1)


def _nearest(points: Tensor, pile: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosines of unit vectors to their nearest in the pile, and the numbers of those."""
    distances, nearest = prototype_topk(points, pile, count)
    return 1 - distances / 2, nearest


def _closeness(probes: Tensor, pile: Tensor) -> Tensor:
    """[probes]: how close each is to its neighbours in the pile, as a share of how close those are to their own.

    It is near 1 for a member of their class, and lower beside a cluster of strangers.
    """
    to_pile, neighbours = _nearest(probes, pile, _NEIGHBOURS)
    distinct, places = neighbours[:, :_COMPARED_NEIGHBOURS].unique(return_inverse=True)
    with_itself, _ = _nearest(pile[distinct], pile, _NEIGHBOURS + 1)
    within_pile = with_itself[:, 1:].mean(1)[places].mean(1)
    return (to_pile.mean(1) / within_pile.clamp(min=1e-3)).clamp(0, 1.5).cpu()


def _excess(to_pile: Tensor, to_strangers: Tensor, class_count: int) -> Tensor:
    """By how many deviations the probes find closer rows in the pile than among as many strangers.

    It is near 0 for a pile that is scattered over other classes. Both arguments are cosines [probes, rows in random
    order], and `to_strangers` is -inf for a probe's own class.
    """
    # A block should be long enough to hold a row of the probe's class.
    block = min(max(_MIN_BLOCK, class_count), to_pile.shape[1], to_strangers.shape[1])

    def typical_best(cosines: Tensor) -> Tensor:
        best = cosines.unfold(1, block, block).amax(2)
        return best[best.isfinite()].mean()

    deviation = to_strangers[to_strangers.isfinite()].std().clamp(min=1e-3)
    return ((typical_best(to_pile) - typical_best(to_strangers)) / deviation).cpu()


def presence_in_pile(method: Method, examples: ClassRows, counts: Tensor, points: Tensor) -> Tensor:
    """[classes], from 0 to 1: how sure it is that the pile holds each class.

    Args:
        method: the model's.
        examples: its prepared labelled rows.
        counts: [classes], how many each class has had, kept or not.
        points: the pile in the method's space, in random order.
    """
    sample = examples.first(_ROWS_PER_CLASS)
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(sample.order))[:_MAX_COMPARED_ROWS])
    labels = sample.labels[order]
    labelled = F.normalize(method.points(sample.rows(order)), dim=1)
    pile = F.normalize(points, dim=1)
    is_small = counts[labels] < _SMALL_CLASS
    chosen = (is_small if is_small.any() else ~is_small).nonzero()[:_MAX_PROBES, 0]
    probes = labelled[chosen]

    closeness = _closeness(probes, pile)
    overall = closeness.mean()
    probe_counts = labels[chosen].bincount(minlength=len(examples))
    sums = torch.zeros(len(examples)).index_add_(0, labels[chosen], closeness)
    by_class = torch.where(probe_counts > 0, sums / probe_counts, overall)
    # A few rows say little, so each class's closeness is pooled with that of all.
    pooled = (by_class + overall) / 2

    is_own_class = (labels[chosen, None] == labels).to(probes.device)
    to_strangers = (probes @ labelled.T).masked_fill_(is_own_class, -math.inf)
    excess = _excess(probes @ pile[:_MAX_COMPARED_ROWS].T, to_strangers, len(examples))
    return _ramp(pooled, _CLOSENESS_RANGE) * _ramp(excess, _EXCESS_RANGE)
