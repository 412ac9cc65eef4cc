"""Method "auto": starts from the covariance prior, and changes what held-out data clearly favours."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.methods.registry import Choice, build_method, choose_method, spell
from lowshot.model import held_out_rows
from lowshot.model.held_out_classes import FOLDS, LEAST_CLASSES, Rehearsal, make_folds
from lowshot.model.held_out_rows import affordable_fits, hold_out_rows

# Each line is followed for as long as it helps. The most promising come first, since large features cut the list short.
_STEPS: tuple[tuple[dict[str, Any], ...], ...] = (
    ({"unit_length": True},),
    ({"unit_length": True, "power": 0.7}, {"power": 0.5}),
    ({"ridge": 0.5}, {"ridge": 0.25}, {"ridge": 0.1}),
    ({"ridge": 2.0}, {"ridge": 4.0}),
    ({"mix": 0.5, "floor": 0.2}, {"mix": 1.0, "floor": 0.4}),
    ({"floor": 0.03},),
    ({"cosine": False},),
)


@dataclass(frozen=True)
class Decision:
    choice: Choice
    reason: str
    rehearsals: list[Rehearsal]


def _standard_errors(gains: Tensor) -> float:
    """How far the mean of independent paired differences is above zero."""
    return (gains.mean() * len(gains) ** 0.5 / gains.std().clamp(min=1e-12)).item()


def _by_held_out_classes(base: ClassRows, seed: int, device: torch.device) -> Decision:
    (name, settings), folds = choose_method("covariance-prior"), make_folds(base, seed)
    affordable = affordable_fits(folds[0].pool) // FOLDS
    if not affordable:
        return Decision(Choice(name, settings), f"{base.dimensions} dimensions are too many to try other settings", [])

    def rehearse(settings: dict[str, Any]) -> list[Rehearsal]:
        return [Rehearsal(build_method(name, base.dimensions, settings).to(device), fold) for fold in folds]

    def accuracies(rehearsals: list[Rehearsal]) -> Tensor:
        return torch.cat([rehearsal.accuracies for rehearsal in rehearsals])

    best = rehearse(settings)
    standard, tried, most = accuracies(best), 1, affordable - 1  # one trial is kept for sharpening
    for line in _STEPS:
        for step in line[: max(0, most - tried)]:
            trial, tried = rehearse(settings | step), tried + 1
            gains = accuracies(trial) - accuracies(best)
            if _standard_errors(gains.mean(1)) < 1.5 or gains.mean(0).min() < -0.001:
                break
            settings, best = settings | step, trial
    (one, five, _), (usual_one, usual_five, _) = 100 * accuracies(best).mean(0), 100 * standard.mean(0)
    reason = f"with base classes held out as new ones, it scored {one:.1f}% at one shot and {five:.1f}% at five"
    if spell(name, settings) == name:
        reason += f", and none of {tried - 1} other settings was clearly better"
    else:
        reason += f", against {usual_one:.1f}% and {usual_five:.1f}% with the standard settings"
    if settings["cosine"]:
        trial = rehearse(settings | {"sharpened": True})
        after, before = (sum(map(Rehearsal.accuracy_among_all, rehearsals)) for rehearsals in (trial, best))
        gain = 100 * (after - before) / FOLDS
        if gain > 0.1:
            settings, best = settings | {"sharpened": True}, trial
            reason += f"; sharpening the base classes added {gain:.1f} points among all classes"
    return Decision(Choice(name, settings), reason, best)


def _by_held_out_rows(data: ClassRows, is_base: Tensor, device: torch.device) -> Decision:
    count = int(is_base.sum())
    specs = ["covariance-prior", "covariance-prior:cosine=false", "prototypes"]
    # Angles about the centre of two or three small classes say little.
    choices = [choose_method(spec) for spec in (specs if count >= 2 or len(data) >= 5 else specs[::-1])]
    reason = f"{count} of the {len(data)} classes have many rows, too few to hold some out"
    if (data.counts - 1).sum() < 4 or affordable_fits(data.first(50)) < len(choices) * held_out_rows.FOLDS:
        return Decision(choices[0], reason, [])
    methods = (build_method(name, data.dimensions, settings).to(device) for name, settings in choices)
    hits, best = [held.hits for method in methods if (held := hold_out_rows(method, data, is_base))], 0
    for other in range(1, len(hits)):
        best = other if _standard_errors(hits[other] - hits[best]) > 2 else best
    reason += ", and no other method was clearly better on held-out rows"
    return Decision(choices[best], reason, [])


def decide(data: ClassRows, is_base: Tensor, seed: int, device: torch.device) -> Decision:
    if is_base.sum() >= LEAST_CLASSES:
        return _by_held_out_classes(data.classes(is_base), seed, device)
    return _by_held_out_rows(data, is_base, device)
