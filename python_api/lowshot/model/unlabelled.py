"""Moves the prototypes of small classes towards the unlabelled rows that are likely to be theirs.

The constants were chosen on base classes that were held out to play new ones.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method
from lowshot.model.calibration import Calibration
from lowshot.model.presence import MIN_PILE_ROWS, presence_in_pile

# A model keeps about 32 MB of unlabelled rows, or more for many classes, up to the second limit.
_USUAL_VALUES = 1 << 23
_MAX_VALUES = 1 << 25
_ROWS_PER_CLASS = 32
_MAX_GUESSES = 1 << 25

_ROUNDS = 3
_SHARE_ROUNDS = 3
_SHARE_PRIOR = 5.0  # rows that every class is taken to have in the pile
_MAX_WEIGHT = 7.0  # The whole pile counts for no more than so many labelled rows of a class.
_SHARPNESS = 1.7  # Guesses are firmer than the model's probabilities, so that they do not blur the classes together.


def max_pile_rows(class_count: int, dimensions: int) -> int:
    """How many unlabelled rows a model keeps."""
    wanted = max(_USUAL_VALUES // dimensions, _ROWS_PER_CLASS * class_count)
    return min(wanted, _MAX_VALUES // dimensions, _MAX_GUESSES // class_count)


def _guesses(logits: Tensor) -> Tensor:
    """Probabilities [rows, classes], under class shares that are estimated from them (Saerens et al., 2002)."""
    likelihoods = logits.softmax(1)
    guesses = likelihoods
    for _ in range(_SHARE_ROUNDS - 1):
        guesses = F.normalize(likelihoods * (guesses.sum(0) + _SHARE_PRIOR), p=1, dim=1)
    return guesses


def _blended(memory: ClassMemory, pile_means: Tensor, weights: Tensor) -> ClassMemory:
    counts = memory.counts + weights
    return replace(memory, means=memory.means.lerp(pile_means, (weights / counts)[:, None]), counts=counts)


def adapt_to_pile(
    method: Method, memory: ClassMemory, calibration: Calibration, examples: ClassRows, pile: Tensor
) -> Method:
    """Learns from unlabelled rows by a few rounds of expectation-maximisation.

    Args:
        method: one whose `means_suffice`, updated to `memory`. It stays as it is.
        memory: the labelled classes. Guesses never enter it.
        calibration: for the method's probabilities.
        examples: labelled rows, as the user gave them.
        pile: unlabelled rows [rows, D], likewise.

    Returns:
        The method with other prototypes.
    """
    if len(pile) < MIN_PILE_ROWS:
        return method
    method = method.copy()
    everything = torch.ones_like(memory.is_base)
    prepared = method.prepare(pile.to(method.device))
    points = method.points(prepared)
    gains, offsets = calibration.line(memory).to(method.device)
    for _ in range(_ROUNDS):
        guesses = _guesses(_SHARPNESS * (method.scores(points) * gains + offsets))
        mass = guesses.sum(0).cpu()
        pile_means = (guesses.T @ prepared).cpu() / mass.clamp(min=1e-20)[:, None]
        weights = mass / (1 + mass / _MAX_WEIGHT)
        method.update(_blended(memory, pile_means, weights), everything)
    presence = presence_in_pile(method, method.prepared(examples), memory.counts, points)
    # The pile's share of each mean is scaled by the presence.
    weights = presence * weights / (1 + (1 - presence) * weights / memory.counts)
    method.update(_blended(memory, pile_means, weights), everything)
    return method
