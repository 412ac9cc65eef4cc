"""Fits each method to a split's base classes."""

from collections.abc import Sequence

import torch

from lowshot.cpaan.recipe import Recipe
from lowshot.errors import InputError, check_choice
from lowshot.evaluation.split import Split
from lowshot.fitting import check_base_count, fit_model
from lowshot.method import Run
from lowshot.methods import METHOD_NAMES
from lowshot.model import Model


def fit_to_base(
    split: Split, methods: Sequence[str], recipe: Recipe, run: Run, device: torch.device
) -> dict[str, Model]:
    """Every method is checked before the first one trains. No novel row is seen."""
    if split.base_count == 0:
        raise InputError("evaluation needs a base class, and none has many rows; name some with --base-classes")
    for name in methods:
        check_choice("method", name, METHOD_NAMES)
        check_base_count(name, split.base_count)
    base = split.pool.classes(split.is_base)
    return {
        name: fit_model(name, recipe, base, torch.ones(len(base), dtype=torch.bool), run, device) for name in methods
    }
