"""The training loop, with its schedule, validation and checkpoints."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from lowshot.errors import InputError
from lowshot.io.checkpoint import Checkpoint, SavedRun, load_training_state, training_state
from lowshot.io.tensor_file import under
from lowshot.orthoshot.step import TrainingStep
from lowshot.orthoshot.validation import DIVERGED
from lowshot.runtime.progress import note

_VALIDATIONS = 10
# The rate climbs from a tenth of its peak, over about this share of the run.
_WARM_UP_SHARE = 0.03
_WARM_UP_START = 0.1
_STEPS_IN_REPORTED_LOSS = 50
# Enough to keep a GPU busy while the host prepares the next step.
_MAX_QUEUED_STEPS = 2
_BEST = "best/"


@dataclass
class History:
    """How training went.

    Attributes:
        losses: for each step, the task's loss and the weighted penalty.
        validations: for each validation, the step, and the accuracy in percent at one shot and at five.
        seconds: the time spent on both.
    """

    losses: list[list[float]] = field(default_factory=list)
    validations: list[list[float]] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def best(self) -> list[float]:
        """The entry of `validations` whose two accuracies have the highest sum."""
        return max(self.validations, key=lambda entry: sum(entry[1:]))


@dataclass(frozen=True)
class Budget:
    """Training ends after so many `steps` or `seconds`, whichever comes first."""

    steps: float = math.inf
    seconds: float = math.inf


def learning_rate(peak: float, done: float) -> float:
    """Returns the rate once the share `done` of the budget is spent: a short climb to `peak`, and a cosine to 0."""
    warm_up = min(1, _WARM_UP_START + done / _WARM_UP_SHARE)
    return peak * warm_up * (1 + math.cos(math.pi * done)) / 2


class Trainer:
    """Takes steps until the budget is spent. Only the first process validates and saves.

    Args:
        step: the step, with its learner and its process.
        validate: gives a network's accuracies at one shot and at five.
        checkpoint: where training is saved.
        seed: with the process and the step's number, it decides all that a step draws.

    Attributes:
        history: the run so far.
        best_weights: the network's weights at the best validation, on the CPU.
    """

    def __init__(
        self, step: TrainingStep, validate: Callable[[nn.Module], list[float]], checkpoint: Checkpoint, seed: int
    ) -> None:
        self.step = step
        self.validate = validate
        self.checkpoint = checkpoint
        self.seed = seed
        self.process = step.process
        self.history = History()
        self.best_weights: dict[str, Tensor] = {}
        # Losses stay on the device until a report, because reading one would wait for its step.
        self._unread_losses: list[Tensor] = []
        self._queued_steps: deque[torch.cuda.Event] = deque()
        self._validation_seconds = 0.0

    @property
    def steps_done(self) -> int:
        """How many steps have been taken, before a resumption too."""
        return len(self.history.losses) + len(self._unread_losses)

    def restore(self, saved: SavedRun) -> None:
        """Takes up the run where `saved` left it."""
        load_training_state(self.step.learner, self.step.optimiser, saved.tensors)
        self.history = History(**saved.progress["history"])
        self.best_weights = under(_BEST, saved.tensors)

    def train(self, budget: Budget, verbose: bool) -> None:
        """Trains until `budget` is spent, with a line on standard error at each report if `verbose`."""
        started = time.monotonic() - self.history.seconds
        done = self._share_done(budget)
        with ThreadPoolExecutor(1) as loader:
            upcoming = loader.submit(self.step.inputs.draw, self._step_seed(self.steps_done))
            while done < 1 or not self.history.validations:
                drawn = upcoming.result()
                upcoming = loader.submit(self.step.inputs.draw, self._step_seed(self.steps_done + 1))
                rate = learning_rate(self.step.learner.recipe.learning_rate, done)
                self._unread_losses.append(self.step(drawn, self._step_seed(self.steps_done), rate))
                self._wait_for_older_steps()

                self.history.seconds = time.monotonic() - started
                done_before = done
                done = self._share_done(budget)
                is_validation_due = int(done * _VALIDATIONS) > int(done_before * _VALIDATIONS) or done == 1
                if is_validation_due or self.checkpoint.is_due():
                    self._report(done, is_validation_due, verbose)

    def _wait_for_older_steps(self) -> None:
        """Keeps the host near the GPU, so that the schedule's clock follows the steps that have run."""
        if self.process.device.type != "cuda":
            return
        end_of_step = torch.cuda.Event()
        end_of_step.record()
        self._queued_steps.append(end_of_step)
        if len(self._queued_steps) > _MAX_QUEUED_STEPS:
            self._queued_steps.popleft().synchronize()

    def _step_seed(self, number: int) -> int:
        return int(np.random.SeedSequence([self.seed, self.process.rank, number]).generate_state(1)[0])

    def _share_done(self, budget: Budget) -> float:
        """The share of `budget` that is spent, from 0 to 1. It is the same in every process."""
        if self.steps_done == 0:
            return 0.0
        share_of_steps = self.steps_done / budget.steps
        if budget.seconds == math.inf:
            return share_of_steps
        # Time is kept back for the last validation.
        share_of_time = (self.history.seconds + self._validation_seconds) / budget.seconds
        return self.process.agreed(min(1.0, max(share_of_steps, share_of_time)))

    def _report(self, done: float, with_validation: bool, verbose: bool) -> None:
        """Reads the losses, and validates and saves as due. Nothing else in the loop leaves the device idle."""
        history = self.history
        history.losses += torch.stack(self._unread_losses).tolist()
        self._unread_losses.clear()
        if not math.isfinite(sum(history.losses[-1])):
            raise InputError(DIVERGED)
        task_loss, _ = np.mean(history.losses[-_STEPS_IN_REPORTED_LOSS:], 0)
        line = f"Step {self.steps_done}: loss {task_loss:.3f}"
        if with_validation:
            one_shot, five_shots = self._run_validation()
            line += f", validation {one_shot:.1f} / {five_shots:.1f}"
        note(f"{line}, {history.seconds * (1 / done - 1):.0f} s left", verbose)
        if done == 1 or self.checkpoint.is_due():
            state = training_state(self.step.learner, self.step.optimiser)
            best = {_BEST + name: weight for name, weight in self.best_weights.items()}
            self.checkpoint.save({"history": asdict(history)}, state | best)

    def _run_validation(self) -> list[float]:
        started = time.monotonic()
        network = self.step.learner.network
        accuracies = self.process.agreed(self.validate(network.eval()) if self.process.is_first else [])
        network.train()
        self.history.validations.append([self.steps_done, *accuracies])
        if self.history.best is self.history.validations[-1]:
            self.best_weights = {name: weight.to("cpu", copy=True) for name, weight in network.state_dict().items()}
        self._validation_seconds = time.monotonic() - started
        return accuracies
