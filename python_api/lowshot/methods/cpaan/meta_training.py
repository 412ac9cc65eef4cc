"""Episodic meta-training."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lowshot.errors import InputError
from lowshot.io.checkpoint import (
    OPTIMISER_PREFIX,
    WEIGHTS_PREFIX,
    Checkpoint,
    SavedRun,
    load_training_state,
    training_state,
)
from lowshot.methods.cpaan.neighbour_sampling import EpisodeSampler
from lowshot.methods.cpaan.objective import LOSS_NAMES, Objective
from lowshot.runtime.devices import GraphedStep
from lowshot.runtime.progress import progress
from lowshot_ext import default_backend

SPACE_PREFIX = "space/"
_ADAM_BETAS = (0.5, 0.999)
_ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")
# Steps before a capture, so that libraries have loaded and made their workspaces.
_EAGER_STEPS = 3


def _current_tensor_name(name: str) -> str:
    """A saved tensor's name in today's format. Format 1 had `<parameter>` and `<parameter>.<key>`, with no prefix."""
    if "/" in name or name == "history":
        return name
    parameter, _, key = name.rpartition(".")
    return f"{OPTIMISER_PREFIX}{parameter}/{key}" if key in _ADAM_KEYS else WEIGHTS_PREFIX + name


class CPAANTrainer:
    """Trains the generators and the discriminators together. On a GPU, a step replays as one CUDA graph.

    Args:
        objective: the networks, on the sampler's device.
        sampler: the episodes.
        seed: with an episode's number, it decides that episode.

    Attributes:
        episodes_done: how far training has come.
        history: [episodes, terms], the terms in `LOSS_NAMES`.
    """

    def __init__(self, objective: Objective, sampler: EpisodeSampler, seed: int) -> None:
        self.objective = objective
        self.sampler = sampler
        self.seed = seed
        self.recipe = objective.recipe
        device = sampler.rows.device
        self.episodes_done = 0
        self.history = torch.zeros(self.recipe.episodes, len(LOSS_NAMES), device=device)

        self.discriminator_parameters = list(objective.discriminators.parameters())
        self.generator_parameters = [
            parameter for name, parameter in objective.named_parameters() if not name.startswith("discriminators")
        ]
        on_gpu = device.type == "cuda"
        # The rate is a tensor, so that a captured step sees it change.
        self.learning_rate = torch.tensor(self.recipe.learning_rate, device=device)
        self.optimiser = torch.optim.Adam(
            objective.parameters(), self.learning_rate, _ADAM_BETAS, fused=True, capturable=on_gpu
        )
        # torch's own eigensolver waits for the device, which a graph cannot hold.
        can_capture = on_gpu and default_backend("covariance_distance", "cuda", device.index) == "native"
        self.step: Callable[[], Tensor] = GraphedStep(self._step, device, _EAGER_STEPS) if can_capture else self._step

    def prepare(self, episode: int) -> None:
        """Sets the learning rate and draws the rows for the `step` of this `episode` number."""
        halvings = episode * self.recipe.halvings // self.recipe.episodes
        self.learning_rate.fill_(self.recipe.learning_rate * 0.5**halvings)
        self.sampler.draw(int(np.random.SeedSequence([self.seed, episode]).generate_state(1)[0]))

    def train(self, verbose: bool = False, checkpoint: Checkpoint | None = None) -> None:
        """Runs the episodes that are left.

        Args:
            verbose: whether to show progress.
            checkpoint: where to save training, when that is due and at the end.
        """
        for episode in progress(range(self.episodes_done, self.recipe.episodes), "Training CP-AAN", verbose):
            self.prepare(episode)
            self.history[episode] = self.step()
            self.episodes_done = episode + 1
            # Reading a loss waits for the device, so it is done only now and then.
            if self.episodes_done == self.recipe.episodes or (checkpoint and checkpoint.is_due()):
                if not self.history[episode].isfinite().all():
                    raise InputError(
                        f"CP-AAN training diverged by episode {self.episodes_done}; try method 'covariance-prior'"
                    )
                if checkpoint:
                    checkpoint.save({"episodes_done": self.episodes_done}, self._checkpoint_tensors())

    def resume(self, saved: SavedRun) -> None:
        """Takes up a `saved` run, before the first step."""
        tensors = {_current_tensor_name(name): tensor for name, tensor in saved.tensors.items()}
        load_training_state(self.objective, self.optimiser, tensors)
        self.history.copy_(saved.tensors["history"])
        self.episodes_done = saved.progress["episodes_done"]

    def _step(self) -> Tensor:
        """Updates both sides at once, from one forward pass over the episode last drawn. Returns the loss's terms."""
        losses = self.objective(self.sampler.episode())
        self.optimiser.zero_grad()
        losses.discriminator.backward(inputs=self.discriminator_parameters, retain_graph=True)
        losses.generator.backward(inputs=self.generator_parameters)
        self.optimiser.step()
        return losses.terms

    def _checkpoint_tensors(self) -> dict[str, Tensor]:
        # The space is saved because another machine may find its axes with other signs.
        space = self.sampler.space.state_dict(prefix=SPACE_PREFIX)
        return training_state(self.objective, self.optimiser) | space | {"history": self.history}
