"""Method "auto": a discriminant whose settings suit the look of the rows, unless held-out ones prefer others."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.methods.discriminant import Discriminant
from lowshot.methods.registry import Choice, choose_method
from lowshot.model.held_out_rows import rows_to_hold_out

Settings = dict[str, Any]

METHOD = "discriminant"
# The settings that change rows before their means are taken.
PREPARATION = ("power", "unit_length")

_CLASSES_TO_LOOK_AT = 300
_ROWS_TO_LOOK_AT = 10
_MAX_TABLE_COLUMNS = 256
# How many times the median column's deviation the widest must have. The columns of an embedding differ more by chance.
_MIXED_UNITS_IN_A_TABLE = 10
_MIXED_UNITS_IN_AN_EMBEDDING = 300
_MIN_EMBEDDING_WIDTH = 32
_MAX_VARIANCE_FROM_LENGTH = 0.2
# Values that cannot be negative are usually skewed, and a power below 1 evens them out.
_POWER_AFTER_A_RELU = 0.8
_POWER_FOR_MEASUREMENTS = 0.7
_ENOUGH_DIRECTIONS = 3
_FEW_CLASSES = 5
_MAX_IMBALANCE_AMONG_FEW = 2

_MAX_SEARCH_CLASSES = 600
_MAX_SEARCH_VALUES = 1 << 22
_MIN_SEARCH_ROWS = 2000
_MAX_SEARCH_ROWS = 20_000
# A change is kept if it gains so many standard errors; and so much accuracy, or mends such a share of the mistakes.
_CLEAR_GAIN = 2.0
_MIN_GAIN = 0.01
_MIN_SHARE_OF_MISTAKES = 0.1


def _has_mixed_units(deviations: Tensor) -> bool:
    """Whether a few columns would decide every distance, for no better reason than their units."""
    is_table = len(deviations) <= _MAX_TABLE_COLUMNS
    varying = deviations[deviations > 0]
    ratio = _MIXED_UNITS_IN_A_TABLE if is_table else _MIXED_UNITS_IN_AN_EMBEDDING
    return len(varying) > 0 and bool(varying.max() > ratio * varying.median())


def _is_embedding(rows: Tensor, class_count: int) -> bool:
    """Whether the rows are wide, and differ mostly in direction. Among few classes, chance explains more."""
    allowed_share = max(_MAX_VARIANCE_FROM_LENGTH, 1.2 / class_count)
    return rows.shape[1] >= _MIN_EMBEDDING_WIDTH and bool(rows.norm(dim=1).var() < allowed_share * rows.var(0).sum())


def _angles_tell_apart(means: Tensor) -> bool:
    """Whether the classes lie in different directions from their centre. Those along a line or in a plane do not."""
    centred = means - means.mean(0)
    gram = centred @ centred.T
    # This is the participation ratio of the eigenvalues, a smooth count of the directions in use.
    directions = gram.trace().square() / gram.square().sum()
    # Unrelated classes use nearly as many directions as there are classes, less one.
    return bool(directions > min(_ENOUGH_DIRECTIONS, (len(means) - 0.2) / 2))


def _first_guess(data: ClassRows) -> Settings:
    """The settings that the look of the rows calls for. It needs no held-out row."""
    sample = data.classes(torch.arange(len(data)) < _CLASSES_TO_LOOK_AT).first(_ROWS_TO_LOOK_AT)
    rows = sample.rows().double()
    means = sample.means.double()
    deviations = (rows - rows.mean(0)).square().mean(0).sqrt()
    standardise = _has_mixed_units(deviations)
    if standardise:
        means = means / deviations.where(deviations > 0, torch.inf)
    is_embedding = not standardise and _is_embedding(rows, len(sample))
    # Among a few classes of a table, the centre would lie inside one that is much larger than the others.
    is_lopsided = len(data) < _FEW_CLASSES and data.counts.max() > _MAX_IMBALANCE_AMONG_FEW * data.counts.min()
    power = 1.0
    if rows.min() >= 0 and standardise:
        power = _POWER_FOR_MEASUREMENTS
    elif rows.min() >= 0 and is_embedding and data.dimensions > _MAX_TABLE_COLUMNS:
        power = _POWER_AFTER_A_RELU
    return {
        "power": power,
        "unit_length": is_embedding,
        "cosine": _angles_tell_apart(means) and (is_embedding or (len(data) > 2 and not is_lopsided)),
        "standardise": standardise,
    }


def _changes_to_try(start: Settings) -> list[list[Settings]]:
    """Series of changes. Each series is followed for as long as it helps."""
    weaker_ridges: list[Settings] = [{"ridge": 0.25}, {"ridge": 0.05}, {"ridge": 0.005}]
    if start["unit_length"]:
        return [[{"standardise": True, "unit_length": False, "power": 1.0}], weaker_ridges]
    return [
        [{"standardise": not start["standardise"]}],
        [{"power": 1.0}],
        [{"unit_length": True}],
        weaker_ridges,
        [{"cosine": not start["cosine"]}],
    ]


def _is_clearly_better(hits: Tensor, best_hits: Tensor) -> bool:
    gains = hits - best_hits
    worthwhile = min(_MIN_GAIN, _MIN_SHARE_OF_MISTAKES * (1 - best_hits.mean().item()))
    return bool(gains.mean() > max(worthwhile, _CLEAR_GAIN * gains.std().item() / len(gains) ** 0.5))


def decide(data: ClassRows, device: torch.device, fixed: Settings) -> tuple[Choice, str]:
    """Chooses the settings of a discriminant.

    Args:
        data: rows as the user gave them, shuffled within each class.
        device: where to compute.
        fixed: settings that must not change.

    Returns:
        The method, and the reason for it in words.
    """
    start = choose_method(METHOD).settings | _first_guess(data) | fixed
    sample = data.classes(torch.arange(len(data)) < _MAX_SEARCH_CLASSES)
    max_rows = min(max(_MIN_SEARCH_ROWS, _MAX_SEARCH_VALUES // data.dimensions), _MAX_SEARCH_ROWS)
    sample = sample.first(max(2, max_rows // len(sample)))
    is_held = rows_to_hold_out(sample)
    if not is_held.any():
        return Choice(METHOD, start), "its settings suit the look of the rows, of which none can be held out"

    @lru_cache(2)
    def prepared(power: float, unit_length: bool) -> ClassRows:
        """Settings that prepare rows alike get the very same rows, and so share their means and covariance."""
        prepare = Discriminant(data.dimensions, power=power, unit_length=unit_length).prepare
        return ClassRows(sample.mapped(prepare, device), torch.arange(len(sample.order)), sample.counts)

    def hits_of(settings: Settings) -> Tensor:
        rows = prepared(*(settings[name] for name in PREPARATION))
        method = Discriminant(data.dimensions, **settings).to(device)
        method.space.fit(rows)
        queries = rows.where(is_held)
        return (method.leave_one_out(rows, queries).argmax(1) == queries.labels).double()

    settings = start
    first_hits = best_hits = hits_of(start)
    for series in _changes_to_try(start):
        for change in series:
            candidate = settings | change | fixed
            # Where even a perfect score would not be clearly better, there is no need to try.
            if candidate == settings or not _is_clearly_better(torch.ones_like(best_hits), best_hits):
                break
            hits = hits_of(candidate)
            if not _is_clearly_better(hits, best_hits):
                break
            settings = candidate
            best_hits = hits
    if settings == start:
        reason = "its settings suit the look of the rows, and no others were clearly better on held-out ones"
    else:
        reason = f"it got {best_hits.mean():.1%} of held-out rows"
        reason += f", against {first_hits.mean():.1%} with the standard settings"
    return Choice(METHOD, settings), reason
