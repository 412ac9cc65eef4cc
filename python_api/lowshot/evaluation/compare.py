"""Fits methods to the base classes, and compares them on the novel ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from lowshot.data.classes import ClassMemory
from lowshot.data.split import Split
from lowshot.errors import InputError
from lowshot.evaluation.all_classes import evaluate_lowshot
from lowshot.evaluation.n_way import Episodes, evaluate_episodes
from lowshot.evaluation.results import Results
from lowshot.methods.interface import Run
from lowshot.methods.registry import METHOD_NAMES, Choice, choose_method, spell
from lowshot.model.fitted import Model
from lowshot.model.fitting import check_base_count, fit_model
from lowshot.runtime.progress import note

# Moving and scaling the features changes nothing for these, so they can be fitted to the novel rows with no leak.
_NEED_NO_BASE = ("prototypes", "logistic")


def choose_methods(specs: Sequence[str], recipe: str = "default", episodes: int | None = None) -> dict[str, Choice]:
    """The word "all" stands for every method."""
    everything = [name for name in METHOD_NAMES if name != "ccov-gan"]  # which is cpaan
    names = [name for spec in specs for name in (everything if spec == "all" else [spec])]
    if not names:
        raise InputError("methods must name at least one method")
    return {name: choose_method(name, recipe, episodes) for name in names}


def fit_to_base(split: Split, choices: Mapping[str, Choice], run: Run, device: torch.device) -> dict[str, Model]:
    """Every method is checked before the first one trains. `run.checkpoint` is a folder, with a file for each."""
    for choice in choices.values():
        if split.base_count == 0 and choice.name not in _NEED_NO_BASE:
            raise InputError(
                f"with no base classes, only {' and '.join(_NEED_NO_BASE)} can be evaluated, not {choice.name!r}"
            )
        check_base_count(choice.name, split.base_count)
    data = split.pool.classes(split.is_base) if split.base_count else split.pool.first(2)
    is_base, models = torch.full((len(data),), split.base_count > 0), {}
    if run.checkpoint:
        Path(run.checkpoint).mkdir(exist_ok=True)
    for label, choice in choices.items():
        note(f"Fitting {label}", run.verbose)
        checkpoint = run.checkpoint and Path(run.checkpoint, label.replace(":", ",") + ".checkpoint")
        model, _ = fit_model(choice, data, is_base, replace(run, checkpoint=checkpoint), device, calibrated=False)
        models[label] = (
            model if split.base_count else replace(model, memory=ClassMemory.empty(data.dimensions, is_base))
        )
    return models


def compare(
    models: Mapping[str, Model], split: Split, shots: Sequence[int], trials: int | Episodes, run: Run
) -> Results:
    """On so many trials of the low-shot protocol, or on N-way episodes."""
    if isinstance(trials, Episodes):
        results = evaluate_episodes(models, split, shots, trials, run.seed, run.verbose)
    else:
        results = evaluate_lowshot(models, split, shots, trials, run.seed, run.verbose)
    if auto := models.get("auto"):
        results.notes.append(f"auto chose {spell(auto.name, auto.method.settings)}: {auto.reason}.")
    return results
