"""Method "auto": starts from a covariance prior, and changes what held-out data clearly favours."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassRows, find_base_classes
from lowshot.methods.interface import Method
from lowshot.methods.registry import Choice, choose_method
from lowshot.model import held_out_classes
from lowshot.model.first_guess import BY_DISTANCE, first_guess
from lowshot.model.held_out_classes import FoldFit, class_folds
from lowshot.model.held_out_rows import row_folds

Settings = dict[str, Any]
Fold = TypeVar("Fold")
Trial = TypeVar("Trial")

METHOD = "covariance-prior"
# The settings that change rows before their means are taken.
PREPARATION = ("power", "unit_length")
# Each line is followed for as long as it helps.
_LINES: tuple[tuple[Settings, ...], ...] = (
    ({"standardise": True},),
    ({"standardise": False},),
    ({"unit_length": True},),
    ({"unit_length": True, "power": 0.7}, {"power": 0.5}),
    ({"ridge": 0.5}, {"ridge": 0.25}, {"ridge": 0.1}, {"ridge": 0.01}),
    ({"ridge": 2.0}, {"ridge": 4.0}),
    ({"mix": 0.5, "floor": 0.2}, {"mix": 1.0, "floor": 0.4}),
    ({"floor": 0.03},),
    (BY_DISTANCE,),
    ({"cosine": True, "floor": 0.1},),
)
_MAX_CLASSES = 600
_MAX_ROWS = 30_000
# Past this width, the search takes so few rows that their span is narrower than the features.
_MAX_FULL_WIDTH = 1536
_MAX_ROWS_WHEN_WIDE = 2700
_MIN_HELD_OUT_ROWS = 4
# How clear a gain must be, in standard errors.
_CLEAR_OVER_CLASSES = 1.5
_CLEAR_OVER_ROWS = 2.0
_HOPELESS = -0.5  # A trial that is this far behind on its first fold is spared the others.
_MAX_LOSS = 0.001
_MIN_GAIN_FROM_SHARPENING = 0.001


@dataclass(frozen=True)
class Decision:
    """A method, why it was chosen, and its fits to folds of classes if there were any."""

    choice: Choice
    reason: str
    fold_fits: list[FoldFit] = field(default_factory=list)


class _Outcome(NamedTuple, Generic[Trial]):
    settings: Settings
    best: Trial
    first: Trial
    other_trials: int


def _standard_errors(gains: Tensor) -> float:
    """How far the mean of independent paired differences is above zero."""
    return (gains.mean() * len(gains) ** 0.5 / gains.std().clamp(min=1e-12)).item()


def _search(
    start: Settings, fixed: Settings, run: Callable[[Settings], Trial], is_better: Callable[[Trial, Trial], bool]
) -> _Outcome[Trial]:
    """Takes each step of `_LINES` that does better than the best so far, and that leaves `fixed` as it is."""
    settings = start
    first = best = run(start)
    tried = [start]
    for line in _LINES:
        for step in line:
            candidate = settings | step | fixed
            if candidate in tried:
                break
            tried.append(candidate)
            trial = run(candidate)
            if not is_better(trial, best):
                break
            settings = candidate
            best = trial
    return _Outcome(settings, best, first, len(tried) - 1)


def _sample(data: ClassRows, seed: int, min_rows_per_class: int) -> ClassRows:
    """A bounded share of the classes, in random order, and of their shuffled rows."""
    max_rows = _MAX_ROWS if data.dimensions <= _MAX_FULL_WIDTH else _MAX_ROWS_WHEN_WIDE
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(data)))
    classes = order[: min(_MAX_CLASSES, max_rows // min_rows_per_class)]
    return data.reordered(classes).first(max_rows // len(classes))


def _methods_and_folds(
    sample: ClassRows, make_folds: Callable[[ClassRows], list[Fold]], device: torch.device
) -> Callable[[Settings], list[tuple[Method, Fold]]]:
    """Settings that prepare rows alike get the very same folds, and so share their means and covariances."""

    def build(settings: Settings) -> Method:
        return Choice(METHOD, settings).build(sample.dimensions).to(device)

    @lru_cache(2)
    def folds(*preparation: Any) -> list[Fold]:
        rows = sample.mapped(build(dict(zip(PREPARATION, preparation, strict=True))).prepare, device)
        return make_folds(ClassRows(rows, torch.arange(len(rows)), sample.counts))

    return lambda settings: [(build(settings), fold) for fold in folds(*(settings[name] for name in PREPARATION))]


def _by_held_out_classes(
    base: ClassRows, start: Settings, fixed: Settings, seed: int, device: torch.device
) -> Decision:
    methods_and_folds = _methods_and_folds(_sample(base, seed, min_rows_per_class=15), class_folds, device)

    def run(settings: Settings) -> list[FoldFit]:
        return [FoldFit(method, fold) for method, fold in methods_and_folds(settings)]

    def accuracies(fits: list[FoldFit]) -> Tensor:
        return torch.cat([fit.accuracies for fit in fits])

    def is_better(trial: list[FoldFit], best: list[FoldFit]) -> bool:
        if _standard_errors((trial[0].accuracies - best[0].accuracies).mean(1)) < _HOPELESS:
            return False
        gains = accuracies(trial) - accuracies(best)
        return _standard_errors(gains.mean(1)) >= _CLEAR_OVER_CLASSES and bool(gains.mean(0).min() >= -_MAX_LOSS)

    settings, best, first, other_trials = _search(start, fixed, run, is_better)
    one_shot, five_shots, _ = accuracies(best).mean(0)
    reason = f"with base classes held out as new ones, it got {one_shot:.1%} at one shot and {five_shots:.1%} at five"
    if best is first:
        reason += f", and none of {other_trials} other settings was clearly better"
    else:
        one_shot, five_shots, _ = accuracies(first).mean(0)
        reason += f", against {one_shot:.1%} and {five_shots:.1%} with the standard settings"
    if settings["cosine"]:
        sharpened = run(settings | {"sharpened": True})
        pairs = zip(sharpened, best, strict=True)
        gain = np.mean([after.accuracy_among_all() - before.accuracy_among_all() for after, before in pairs])
        if gain > _MIN_GAIN_FROM_SHARPENING:
            settings = settings | {"sharpened": True}
            best = sharpened
            reason += f"; sharpening the base classes added {100 * gain:.1f} points among all classes"
    return Decision(Choice(METHOD, settings), reason, best)


def _by_held_out_rows(data: ClassRows, start: Settings, fixed: Settings, seed: int, device: torch.device) -> Decision:
    base_count = int(find_base_classes(data.counts).sum())
    reason = f"{base_count} of the {len(data)} classes have many rows, too few to hold some out"
    sample = _sample(data, seed, min_rows_per_class=50)
    if (sample.counts - 1).sum() < _MIN_HELD_OUT_ROWS:
        return Decision(Choice(METHOD, start), reason)
    methods_and_folds = _methods_and_folds(sample, row_folds, device)

    def run(settings: Settings) -> Tensor:
        return torch.cat([fold.hits(method) for method, fold in methods_and_folds(settings)])

    def is_better(hits: Tensor, best_hits: Tensor) -> bool:
        return _standard_errors(hits - best_hits) > _CLEAR_OVER_ROWS

    settings, best, first, other_trials = _search(start, fixed, run, is_better)
    if best is first:
        reason += f", and none of {other_trials} other settings was clearly better on held-out rows"
    else:
        reason += f"; it got {best.mean():.1%} of held-out rows, against {first.mean():.1%} with the standard settings"
    return Decision(Choice(METHOD, settings), reason)


def decide(data: ClassRows, is_base: Tensor, seed: int, device: torch.device, fixed: Settings) -> Decision:
    """Chooses the settings of a covariance prior.

    Args:
        data: rows as the user gave them, shuffled within each class.
        is_base: [classes], true for those with many rows.
        seed: for the folds.
        device: where to compute.
        fixed: settings that must not change.
    """
    start = choose_method(METHOD).settings | first_guess(data) | fixed
    if is_base.sum() >= held_out_classes.MIN_CLASSES:
        return _by_held_out_classes(data.classes(is_base), start, fixed, seed, device)
    return _by_held_out_rows(data, start, fixed, seed, device)
