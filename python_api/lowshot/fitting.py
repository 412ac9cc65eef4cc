"""From labelled rows to a model."""

from dataclasses import asdict

import torch
from torch import Tensor

from lowshot.calibration import fit_scale
from lowshot.cpaan.recipe import Recipe
from lowshot.data.classes import LEAST_BASE_ROWS, ClassMemory, ClassRows
from lowshot.errors import InputError
from lowshot.method import Run
from lowshot.methods import METHODS, build_method
from lowshot.model import Model


def check_base_count(name: str, count: int) -> None:
    least = 0 if name == "auto" else METHODS[name].least_base_classes
    if count < least:
        raise InputError(
            f"method {name!r} learns from base classes and needs {least} with {LEAST_BASE_ROWS} or more rows each, "
            f"but there {'is' if count == 1 else 'are'} {count}; method 'auto' works without"
        )


@torch.no_grad()
def fit_model(name: str, recipe: Recipe, data: ClassRows, is_base: Tensor, run: Run, device: torch.device) -> Model:
    count, reason = int(is_base.sum()), "it was asked for"
    check_base_count(name, count)
    if name == "auto":
        name = "covariance-prior" if count >= 2 else "prototypes"
        reason = f"{count} of the {len(data)} classes have many rows, and a covariance prior needs 2"
    data = data.shuffled(run.seed)
    method = build_method(name, data.dimensions, asdict(recipe) if name == "cpaan" else {}, run.seed).to(device)
    method.fit(data.classes(is_base) if count >= 2 else data, run)
    scale = fit_scale(method, data, is_base)
    return Model(name, reason, method, ClassMemory.empty(data.dimensions, is_base), scale).grown(data)
