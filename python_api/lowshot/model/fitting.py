"""From labelled rows to a model."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowshot.data.classes import MIN_BASE_ROWS, ClassMemory, ClassRows
from lowshot.errors import InputError
from lowshot.methods.interface import Run
from lowshot.methods.registry import Choice
from lowshot.model.auto import Decision, decide
from lowshot.model.calibration import best_scale, prior_scale
from lowshot.model.fitted import Model
from lowshot.model.held_out_classes import with_novel_lines
from lowshot.model.held_out_rows import HeldOutRows, hold_out_rows, training_classes
from lowshot.model.novelty import MIN_HELD_OUT_ROWS, Thresholds

# The best temperature rises with about this power of a small class's number of rows.
_SCALE_GROWTH = 0.4
_MAX_PRIOR_SCORES = 1 << 20


def check_base_count(choice: Choice, count: int) -> None:
    """Refuses a method that needs more than `count` base classes."""
    if count < choice.min_base_classes:
        raise InputError(
            f"method {choice.name!r} learns from base classes and needs {choice.min_base_classes} with {MIN_BASE_ROWS} "
            f"or more rows each, but there {'is' if count == 1 else 'are'} {count}; method 'auto' works without"
        )


def calibrate(model: Model, data: ClassRows, refit: bool) -> tuple[Model, HeldOutRows | None]:
    """Fits a model's temperature, and its thresholds for strangers.

    Args:
        model: one that has the rows.
        data: shuffled rows of every class.
        refit: as for `hold_out_rows`.

    Returns:
        The calibrated model, and the rows that were held out for it.
    """
    method = model.method
    one_each = data.first(1).where(torch.arange(len(data)) <= _MAX_PRIOR_SCORES // len(data))
    scale = prior_scale(method(one_each.rows().to(method.device)).cpu(), one_each.labels)
    held = hold_out_rows(method, model.memory, data, refit)
    if held is not None:
        scale = best_scale(held.scores, held.labels, prior=scale) * held.size_ratio**_SCALE_GROWTH
    if held is not None and len(held.scores) >= MIN_HELD_OUT_ROWS:
        thresholds = Thresholds.from_held_out(held.similarities, model.memory.counts)
    else:
        thresholds = Thresholds.from_class_means(method, model.memory.means)
    return replace(model, calibration=replace(model.calibration, scale=scale), thresholds=thresholds), held


@torch.no_grad()
def fit_model(
    choice: Choice,
    data: ClassRows,
    is_base: Tensor,
    run: Run,
    device: torch.device,
    calibrated: bool = True,
    *,
    memory: ClassMemory | None = None,
    fixed: dict[str, Any] | None = None,
) -> tuple[Model, HeldOutRows | None]:
    """Chooses a method if that was asked for, fits it, and calibrates it.

    Args:
        choice: the method, or "auto".
        data: the rows.
        is_base: [classes], true for those with many rows.
        run: the seed, and how to train.
        device: where to compute.
        calibrated: False skips the held-out rows. The ranking is then the same, but the probabilities are not.
        memory: the classes' means and counts, if `data` is only a sample of their rows.
        fixed: settings that "auto" must keep, because `memory` was prepared with them.

    Returns:
        The model, and the rows that were held out to calibrate it.
    """
    data = data.shuffled(run.seed)
    if choice.name == "auto":
        decision = decide(data, is_base, run.seed, device, fixed or {})
    else:
        decision = Decision(choice, "it was asked for")
    method = decision.choice.build(data.dimensions, run.seed).to(device)
    method.check_class_count(len(data))
    method.fit(method.prepared(data.classes(training_classes(is_base))), run)

    model = Model(decision.choice.name, decision.reason, method, ClassMemory.empty(data.dimensions, is_base))
    model = model.grown(data) if memory is None else model.with_memory(replace(memory, is_base=is_base))
    if decision.fold_fits:
        model = replace(model, calibration=with_novel_lines(model.calibration, decision.fold_fits))
    return calibrate(model, data, refit=True) if calibrated and len(data) > 1 else (model, None)
