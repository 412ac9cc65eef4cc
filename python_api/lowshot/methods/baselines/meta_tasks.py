"""What the baselines that learn have in common."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowshot.data.classes import ClassRows
from lowshot.data.episodes import draw_episodes
from lowshot.errors import InputError
from lowshot.methods.interface import Method, Run
from lowshot.runtime.progress import progress

_WAYS, _MOST_SHOTS, _QUERIES, _ROWS_PER_CLASS = 20, 5, 5, 256


class Correction(nn.Sequential):
    """Three layers whose output starts at zero."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        last = nn.Linear(hidden, outputs)
        super().__init__(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), last)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)


class Task(NamedTuple):
    classes: Tensor  # [ways]
    support: Tensor  # points [ways, shots, D]
    queries: Tensor  # points [ways * queries, D]
    labels: Tensor  # each query's place in `classes`


class Tasks:
    """Few-shot tasks of 1 to 5 shots among the base classes."""

    def __init__(self, method: Method, base: ClassRows, seed: int) -> None:
        base = base.first(_ROWS_PER_CLASS)
        self.points, self.counts = base.mapped(method.points, method.device), base.counts
        self.rng, self.generator = np.random.default_rng(seed), torch.Generator(method.device).manual_seed(seed)

    def draw(self) -> Task:
        ways, rows = min(_WAYS, len(self.counts)), min(_MOST_SHOTS + _QUERIES, int(self.counts.min()))
        classes, places = draw_episodes(self.counts, 1, ways, rows, self.rng)
        support, queries = self.points[places[0]].tensor_split(2, 1) if rows > 1 else [self.points[places[0]]] * 2
        shots = int(self.rng.integers(support.shape[1])) + 1
        labels = torch.arange(ways, device=support.device).repeat_interleave(queries.shape[1])
        return Task(classes[0].to(support.device), support[:, :shots], queries.flatten(0, 1), labels)


def minimise(
    loss: Callable[[], Tensor], parameters: Iterable[Tensor], steps: int, rate: float, run: Run, name: str
) -> Tensor:
    """Adam, with a rate that falls to zero. Returns the losses, [steps, 1]."""
    optimiser, history = torch.optim.Adam(parameters, rate, fused=True), torch.zeros(steps, 1)
    for step in progress(range(steps), f"Training {name}", run.verbose):
        optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
        with torch.enable_grad():
            value = loss()
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
        history[step] = value.detach()
    if not history.isfinite().all():
        raise InputError(f"{name} diverged in training; lower its learning_rate")
    return history
