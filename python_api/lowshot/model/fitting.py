"""From labelled rows to a model."""

import torch
from torch import Tensor

from lowshot.data.classes import LEAST_BASE_ROWS, ClassMemory, ClassRows
from lowshot.errors import InputError
from lowshot.methods.interface import Run
from lowshot.methods.registry import METHODS, Choice, build_method
from lowshot.model.auto import Decision, decide
from lowshot.model.calibration import Calibration, fit_calibration
from lowshot.model.fitted import Model
from lowshot.model.held_out_classes import calibrate
from lowshot.model.held_out_rows import HeldOutRows, hold_out_rows


def check_base_count(name: str, count: int) -> None:
    least = 0 if name == "auto" else METHODS[name].least_base_classes
    if count < least:
        raise InputError(
            f"method {name!r} learns from base classes and needs {least} with {LEAST_BASE_ROWS} or more rows each, "
            f"but there {'is' if count == 1 else 'are'} {count}; method 'auto' works without"
        )


@torch.no_grad()
def fit_model(
    choice: Choice, data: ClassRows, is_base: Tensor, run: Run, device: torch.device, calibrated: bool = True
) -> tuple[Model, HeldOutRows | None]:
    """Also returns the rows that calibrated it. Without them its ranking is the same, but its probabilities are not."""
    check_base_count(choice.name, int(is_base.sum()))
    data = data.shuffled(run.seed)
    decision = (
        decide(data, is_base, run.seed, device) if choice.name == "auto" else Decision(choice, "it was asked for", [])
    )
    name, settings = decision.choice
    method, base = build_method(name, data.dimensions, settings, run.seed).to(device), data.classes(is_base)
    method.check_class_count(len(data))
    method.fit(method.prepared(base if len(base) >= 2 else data), run)

    held = hold_out_rows(method, data, is_base) if calibrated else None
    calibration = fit_calibration(method, data, is_base, held) if calibrated else Calibration()
    calibration = calibrate(decision.rehearsals, calibration) if decision.rehearsals else calibration
    model = Model(name, decision.reason, method, ClassMemory.empty(data.dimensions, is_base), calibration).grown(data)
    return model, held
