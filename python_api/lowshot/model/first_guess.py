"""The settings from which "auto" starts. With one row to a class nothing can be held out, so they are also its last."""

from typing import Any

import torch
from torch import Tensor

from lowshot.data.classes import ClassRows

# A prior this wide shrinks nothing. Under plain distances, shrinking would hand a class's rows to its inner neighbour.
BY_DISTANCE = {"cosine": False, "floor": 100.0}

_MAX_CLASSES = 300
_MAX_ROWS_PER_CLASS = 10
_MAX_TABLE_COLUMNS = 256
# How many times the median column's deviation the widest must have. The columns of an embedding differ more by chance.
_MIXED_UNITS_IN_A_TABLE = 10
_MIXED_UNITS_IN_AN_EMBEDDING = 300
_ENOUGH_DIRECTIONS = 3
_MIN_CLASSES_FOR_ANGLES = 3
_MAX_IMBALANCE_AMONG_FEW = 2
_FEW_CLASSES = 5


def _has_mixed_units(deviations: Tensor) -> bool:
    """Whether a few columns would decide every distance, for no better reason than their units."""
    is_table = len(deviations) <= _MAX_TABLE_COLUMNS
    varying = deviations[deviations > 0]
    ratio = _MIXED_UNITS_IN_A_TABLE if is_table else _MIXED_UNITS_IN_AN_EMBEDDING
    return len(varying) > 0 and bool(varying.max() > ratio * varying.median())


def _angles_tell_apart(means: Tensor, counts: Tensor) -> bool:
    """Whether the classes lie in different directions from their centre. Those along a line or in a plane do not."""
    if len(means) < _MIN_CLASSES_FOR_ANGLES:
        return False
    # Among a few classes, the centre would lie inside one that is much larger than the others.
    if len(means) < _FEW_CLASSES and counts.max() > _MAX_IMBALANCE_AMONG_FEW * counts.min():
        return False
    centred = means - means.mean(0)
    gram = centred @ centred.T
    # This is the participation ratio of the eigenvalues, a smooth count of the directions in use.
    directions = gram.trace().square() / gram.square().sum()
    # Unrelated classes use nearly as many directions as there are classes, less one.
    return bool(directions > min(_ENOUGH_DIRECTIONS, (len(means) - 0.2) / 2))


def first_guess(data: ClassRows) -> dict[str, Any]:
    """The changes to the standard covariance prior that the look of these rows calls for."""
    data = data.classes(torch.arange(len(data)) < _MAX_CLASSES)
    sample = data.first(_MAX_ROWS_PER_CLASS)
    deviations = sample.rows().double().std(0, correction=0)
    means = sample.means.double()
    changes: dict[str, Any] = {}
    if _has_mixed_units(deviations):
        changes["standardise"] = True
        means = means / deviations.where(deviations > 0, torch.inf)
    if not _angles_tell_apart(means, data.counts):
        changes |= BY_DISTANCE
    return changes
