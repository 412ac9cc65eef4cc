"""Feature Imagination (Wang et al., Low-Shot Learning from Imaginary Data, 2018)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.augmenting import Augmenting, Head
from lowshot.methods.baselines.meta_tasks import Correction, Tasks, minimise
from lowshot.methods.interface import EpisodeCount, Run
from lowshot.runtime.settings import Count, Positive
from lowshot_ext import prototype_cross_entropy

_NOISE_DIMENSIONS = 100
_GENERATED_IN_TRAINING = 10
# The temperature's parameter is multiplied by this, so that it learns faster than the weights.
_SCALE_SPEED = 30


class Imagination(Augmenting):
    """A network of a row and noise, trained only so that prototypes of its outputs classify queries well.

    Args:
        dimensions: the number of features.
        episodes: training steps, each on one task.
        learning_rate: Adam's.
        hidden: the width of the network.
        head: the final classifier.
    """

    trains = True

    def __init__(
        self,
        dimensions: int,
        episodes: EpisodeCount = 1000,
        learning_rate: Positive = 1e-4,
        hidden: Count = 512,
        head: Head = "prototype",
    ) -> None:
        super().__init__(dimensions, head)
        self.episodes = episodes
        self.learning_rate = learning_rate
        self.correction = Correction(dimensions + _NOISE_DIMENSIONS, hidden, dimensions)
        self.log_scale = nn.Parameter(torch.tensor(0.0))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)
        generator = torch.Generator(self.device).manual_seed(run.seed)

        def loss() -> Tensor:
            task = tasks.draw()
            shots = task.support.shape[1]
            seeds = task.support[:, torch.arange(_GENERATED_IN_TRAINING) % shots]
            prototypes = self._imagine(seeds, generator).mean(1)
            scale = (_SCALE_SPEED * self.log_scale).exp() / base.dimensions**0.5
            return prototype_cross_entropy(task.queries, prototypes, task.labels, scale)

        self.history = minimise(loss, self.parameters(), self.episodes, self.learning_rate, run, "imagination")

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        for seeds in self.seed_rows(memory, which, count):
            yield self._imagine(seeds, torch.Generator().manual_seed(0))

    def _imagine(self, seeds: Tensor, generator: torch.Generator) -> Tensor:
        """One generated point for each seed: the seed plus the network's output for it and fresh noise."""
        noise = torch.randn(*seeds.shape[:-1], _NOISE_DIMENSIONS, generator=generator, device=generator.device)
        return seeds + self.correction(torch.cat([seeds, noise.to(self.device)], -1))
