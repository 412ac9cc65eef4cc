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

_NOISE, _TRAINING_SIZE = 100, 10


class Imagination(Augmenting):
    """A network of a row and noise, trained only so that prototypes of its outputs classify queries well."""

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
        self.episodes, self.rate = episodes, learning_rate
        self.correction = Correction(dimensions + _NOISE, hidden, dimensions)
        self.log_scale = nn.Parameter(torch.tensor(0.0))

    def _imagine(self, seeds: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(*seeds.shape[:-1], _NOISE, generator=generator, device=generator.device)
        return seeds + self.correction(torch.cat([seeds, noise.to(self.device)], -1))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)

        def loss() -> Tensor:
            task = tasks.draw()
            seeds = task.support[:, torch.arange(_TRAINING_SIZE) % task.support.shape[1]]
            scale = (30 * self.log_scale).exp() / base.dimensions**0.5  # 30, so that it learns faster than the weights
            return prototype_cross_entropy(
                task.queries, self._imagine(seeds, tasks.generator).mean(1), task.labels, scale
            )

        self.history = minimise(loss, self.parameters(), self.episodes, self.rate, run, "imagination")

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        return (
            self._imagine(seeds, torch.Generator().manual_seed(0)) for seeds in self.seed_rows(memory, which, count)
        )
