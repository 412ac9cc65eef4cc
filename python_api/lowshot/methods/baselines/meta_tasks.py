"""What the baselines that train have in common: few-shot tasks, a small network and the training loop."""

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

_WAYS = 20
_MAX_SHOTS = 5
_QUERIES = 5
_MAX_ROWS_PER_CLASS = 256


class Correction(nn.Sequential):
    """A network of three layers whose output starts at zero, to be added to its input as a correction.

    Args:
        inputs: the width of the input.
        hidden: the width of the two hidden layers.
        outputs: the width of the output.
    """

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        last = nn.Linear(hidden, outputs)
        super().__init__(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), last)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)


class Task(NamedTuple):
    """One few-shot task, on the method's device.

    Attributes:
        classes: [ways], the base classes' numbers.
        support: points [ways, shots, D].
        queries: points [ways * queries, D].
        labels: [ways * queries], each query's place in `classes`.
    """

    classes: Tensor
    support: Tensor
    queries: Tensor
    labels: Tensor

    @property
    def support_labels(self) -> Tensor:
        """[ways * shots], the place in `classes` of each row of `support.flatten(0, 1)`."""
        ways, shots, _ = self.support.shape
        return torch.arange(ways, device=self.support.device).repeat_interleave(shots)


class Tasks:
    """Draws tasks of up to 20 ways, 1 to 5 shots and 5 queries from the base classes.

    Args:
        method: a method whose `points` is ready, as it is after `Method.fit`.
        base: the prepared rows of the base classes. The first 256 of each are used.
        seed: for the draws.
    """

    def __init__(self, method: Method, base: ClassRows, seed: int) -> None:
        base = base.first(_MAX_ROWS_PER_CLASS)
        self.points = base.mapped(method.points, method.device)
        self.counts = base.counts
        self.rng = np.random.default_rng(seed)

    def draw(self) -> Task:
        """Returns the next task."""
        ways = min(_WAYS, len(self.counts))
        rows_per_class = min(_MAX_SHOTS + _QUERIES, int(self.counts.min()))
        classes, places = draw_episodes(self.counts, 1, ways, rows_per_class, self.rng)
        rows = self.points[places[0]]
        # A class's only row has to serve as both.
        support, queries = rows.tensor_split(2, 1) if rows_per_class > 1 else (rows, rows)
        shots = int(self.rng.integers(support.shape[1])) + 1
        labels = torch.arange(ways, device=rows.device).repeat_interleave(queries.shape[1])
        return Task(classes[0].to(rows.device), support[:, :shots], queries.flatten(0, 1), labels)


def minimise(
    loss: Callable[[], Tensor], parameters: Iterable[Tensor], steps: int, learning_rate: float, run: Run, name: str
) -> Tensor:
    """Trains with Adam, at a rate that falls to zero in a straight line.

    Args:
        loss: computes one step's loss, a scalar. It is called with gradients on.
        parameters: the tensors to change.
        steps: how many steps to take.
        learning_rate: the first step's.
        run: says whether to show progress.
        name: what progress and errors call the method.

    Returns:
        The losses [steps, 1], for `Method.history`.
    """
    optimiser = torch.optim.Adam(parameters, learning_rate, fused=True)
    history = torch.zeros(steps, 1)
    for step in progress(range(steps), f"Training {name}", run.verbose):
        optimiser.param_groups[0]["lr"] = learning_rate * (1 - step / steps)
        with torch.enable_grad():
            value = loss()
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
        history[step] = value.detach()
    if not history.isfinite().all():
        raise InputError(f"{name} diverged in training; lower its learning_rate")
    return history
