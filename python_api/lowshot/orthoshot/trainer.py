"""The training loop, with validation and checkpoints."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowshot.errors import InputError
from lowshot.images.backbone import normalised
from lowshot.io.atomic import PathLike
from lowshot.io.tensor_file import TensorFormat, check_same_run, under
from lowshot.orthoshot.augmentation import Episode, augment
from lowshot.orthoshot.image_sampling import Drawn, Sampler
from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.processes import Process
from lowshot.runtime.progress import note

TRAINING_FILE = TensorFormat("training", 1)
SECONDS_BETWEEN_CHECKPOINTS = 30.0
DIVERGED = "training diverged; lower --learning-rate"
_VALIDATIONS, _WARM_UP = 10, 0.03


@dataclass
class History:
    losses: list[list[float]] = field(default_factory=list)  # the task's loss and the weighted penalty, by step
    validations: list[list[float]] = field(default_factory=list)  # step, and percent at one and at five shots
    seconds: float = 0.0

    @property
    def best(self) -> list[float]:
        return max(self.validations, key=lambda entry: sum(entry[1:]))


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever comes first."""

    steps: float = math.inf
    seconds: float = math.inf


class Trainer:
    def __init__(self, learner: Learner, sampler: Sampler, process: Process, seed: int) -> None:
        self.learner, self.sampler, self.process, self.seed, self.recipe = (
            learner,
            sampler,
            process,
            seed,
            learner.recipe,
        )
        self.history, self.best_weights = History(), dict[str, Tensor]()
        learner.to(process.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.shared = DistributedDataParallel(learner) if process.count > 1 else learner
        groups = [
            {
                "params": [p for p in learner.parameters() if (p.ndim > 1) == decays],
                "weight_decay": self.recipe.weight_decay * decays,
            }
            for decays in (True, False)
        ]
        is_sgd = self.recipe.optimiser == "sgd"
        self.optimiser = (
            torch.optim.SGD(groups, momentum=0.9, nesterov=True) if is_sgd else torch.optim.AdamW(groups, fused=True)
        )

    def step_seed(self, step: int) -> int:
        return int(np.random.SeedSequence([self.seed, self.process.rank, step]).generate_state(1)[0])

    def episodes(self, drawn: Drawn) -> list[Episode]:
        pixels = drawn.pixels.to(self.process.device, non_blocking=True)
        images = normalised(pixels.flatten(0, 1), self.sampler.store.preprocessing).unflatten(0, pixels.shape[:2])
        return [augment(images, drawn.classes, self.sampler.ways, self.recipe) for _ in range(self.recipe.maxup)]

    def step(self, drawn: Drawn, done: float) -> Tensor:
        """`done` is the share of the budget that is spent."""
        rate = self.recipe.learning_rate * min(1, 0.1 + done / _WARM_UP) * (1 + math.cos(math.pi * done)) / 2
        for group in self.optimiser.param_groups:
            group["lr"] = rate
        episodes, worst = self.episodes(drawn), 0
        if len(episodes) > 1:
            with torch.no_grad():
                worst = int(torch.stack(list(map(self.learner.task_loss, episodes))).argmax())
        losses = self.shared(episodes[worst])
        self.optimiser.zero_grad()
        losses.sum().backward()
        self.optimiser.step()
        return losses.detach()

    def train(
        self,
        budget: Budget,
        validate: Callable[[nn.Module], list[float]],
        checkpoint: PathLike | None,
        identity: str,
        verbose: bool,
    ) -> None:
        """Seeds torch's global generators at each step. Only the first process validates and saves."""
        if checkpoint:
            self._resume(checkpoint, identity, verbose)
        history, recent, step = self.history, list[Tensor](), len(self.history.losses)
        saved_at = time.monotonic()
        started, validation_seconds = saved_at - history.seconds, 0.0

        def spent() -> float:
            history.seconds = time.monotonic() - started
            if budget.seconds == math.inf:
                return step / budget.steps
            share = max(step / budget.steps, (history.seconds + validation_seconds) / budget.seconds)
            return self.process.agreed(min(share, 1.0 if step else 0.0))

        with ThreadPoolExecutor(1) as loader:
            done, upcoming = spent(), loader.submit(self.sampler.draw, self.step_seed(step))
            while done < 1 or not history.validations:
                drawn, upcoming = upcoming.result(), loader.submit(self.sampler.draw, self.step_seed(step + 1))
                torch.manual_seed(self.step_seed(step))
                recent.append(self.step(drawn, done))
                step, before = step + 1, done
                done, now = spent(), time.monotonic()
                validating = int(done * _VALIDATIONS) > int(before * _VALIDATIONS) or done == 1
                if not validating and now - saved_at < SECONDS_BETWEEN_CHECKPOINTS:
                    continue
                history.losses += torch.stack(recent).tolist()
                recent.clear()
                if not math.isfinite(sum(history.losses[-1])):
                    raise InputError(DIVERGED)
                if validating:
                    self._validate(validate)
                    validation_seconds = time.monotonic() - now
                left, loss = history.seconds * (1 / done - 1), np.mean(history.losses[-50:], 0)[0]
                scores = ", validation {1:.1f} / {2:.1f}".format(*history.validations[-1]) if validating else ""
                note(f"Step {step}: loss {loss:.3f}{scores}, {left:.0f} s left", verbose)
                if checkpoint and self.process.rank == 0:
                    TRAINING_FILE.write(checkpoint, {"identity": identity, "history": asdict(history)}, self._state())
                saved_at = time.monotonic()

    def _validate(self, validate: Callable[[nn.Module], list[float]]) -> None:
        network = self.learner.network
        scores = self.process.agreed(validate(network.eval()) if self.process.rank == 0 else [])
        network.train()
        self.history.validations.append([len(self.history.losses), *scores])
        if self.history.best is self.history.validations[-1]:
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}

    def _state(self) -> dict[str, Tensor]:
        state = self.learner.state_dict(prefix="last/") | {f"best/{k}": v for k, v in self.best_weights.items()}
        for name, parameter in self.learner.named_parameters():
            state |= {f"optimiser/{name}/{key}": value for key, value in self.optimiser.state[parameter].items()}
        return state

    def _resume(self, path: PathLike, identity: str, verbose: bool) -> None:
        found = self.process.agreed(
            TRAINING_FILE.read(path) if self.process.rank == 0 and Path(path).exists() else None
        )
        if found is None:
            return
        description, saved = found
        check_same_run(path, description, identity)
        self.learner.load_state_dict(under("last/", saved))
        self.history, self.best_weights = History(**description["history"]), under("best/", saved)
        for name, parameter in self.learner.named_parameters():
            # A fused optimiser reads its state in the parameter's own memory order.
            self.optimiser.state[parameter] = {
                key: torch.empty_like(parameter).copy_(value)
                if value.shape == parameter.shape
                else value.to(parameter.device)
                for key, value in under(f"optimiser/{name}/", saved).items()
            }
        note(f"Resuming from {path} at step {len(self.history.losses)}", verbose)
