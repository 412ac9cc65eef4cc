"""Episodic meta-training, with checkpoints."""

import json
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowshot.errors import InputError
from lowshot.io.atomic import PathLike, check_writable
from lowshot.io.tensor_file import TensorFormat, check_same_run, checksum
from lowshot.methods.cpaan.neighbour_sampling import EpisodeSampler
from lowshot.methods.cpaan.objective import LOSS_NAMES, Objective
from lowshot.methods.interface import Run
from lowshot.runtime.devices import GraphedStep
from lowshot.runtime.progress import note, progress
from lowshot_ext import default_backend

CHECKPOINT = TensorFormat("checkpoint", 1)
SECONDS_BETWEEN_CHECKPOINTS = 10.0
_EAGER_STEPS = 3  # before a capture, so that libraries have loaded and made their workspaces


class Trainer:
    def __init__(self, objective: Objective, sampler: EpisodeSampler, seed: int) -> None:
        self.objective, self.sampler, self.seed, self.recipe = objective, sampler, seed, objective.recipe
        device = sampler.rows.device
        self.judges = list(objective.discriminators.parameters())
        self.forgers = [p for name, p in objective.named_parameters() if not name.startswith("discriminators")]
        self.rate = torch.tensor(self.recipe.learning_rate, device=device)
        self.optimiser = torch.optim.Adam(
            objective.parameters(), self.rate, (0.5, 0.999), fused=True, capturable=device.type == "cuda"
        )
        for parameter in objective.parameters():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimiser.state[parameter] = {"step": torch.zeros((), device=device), **moments}
        self.history = torch.zeros(self.recipe.episodes, len(LOSS_NAMES), device=device)
        # torch's own eigensolver waits for the device, which a graph cannot hold.
        graphable = device.type == "cuda" and default_backend("covariance_distance", "cuda", device.index) == "native"
        self.step = GraphedStep(self._step, device, _EAGER_STEPS) if graphable else self._step

    def _step(self) -> Tensor:
        """Update both sides at once from one forward pass over the episode last drawn."""
        discriminator_loss, generator_loss, terms = self.objective(self.sampler.episode())
        self.optimiser.zero_grad()
        discriminator_loss.backward(inputs=self.judges, retain_graph=True)
        generator_loss.backward(inputs=self.forgers)
        self.optimiser.step()
        return terms

    def prepare(self, episode: int) -> None:
        self.rate.fill_(self.recipe.learning_rate / 2 ** (episode * self.recipe.halvings // self.recipe.episodes))
        self.sampler.draw(int(np.random.SeedSequence([self.seed, episode]).generate_state(1)[0]))

    def train(self, run: Run, fingerprint: str) -> None:
        """`fingerprint` identifies the data, so that a checkpoint is never resumed on other data."""
        identity = checksum(json.dumps([fingerprint, asdict(self.recipe), self.seed]), {})
        first = self._resume(run.checkpoint, identity) if run.checkpoint else 0
        note(f"Resuming from {run.checkpoint} at episode {first}", run.verbose and first > 0)
        saved_at = time.monotonic()
        for episode in progress(range(first, self.recipe.episodes), "Training CP-AAN", run.verbose):
            self.prepare(episode)
            self.history[episode] = self.step()
            done = episode + 1
            if done == self.recipe.episodes or time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS:
                if not self.history[episode].isfinite().all():
                    raise InputError(f"CP-AAN training diverged by episode {done}; try method 'covariance-prior'")
                if run.checkpoint:
                    CHECKPOINT.write(run.checkpoint, {"identity": identity, "episodes_done": done}, self._state())
                saved_at = time.monotonic()

    def _state(self) -> dict[str, Tensor]:
        state = {"history": self.history}
        for name, parameter in self.objective.named_parameters():
            state[name] = parameter.detach()
            state |= {f"{name}.{key}": value for key, value in self.optimiser.state[parameter].items()}
        return state

    def _resume(self, path: PathLike, identity: str) -> int:
        check_writable(path)
        if not Path(path).exists():
            return 0
        description, saved = CHECKPOINT.read(path)
        check_same_run(path, description, identity)
        for name, tensor in self._state().items():
            tensor.copy_(saved[name])
        return description["episodes_done"]
