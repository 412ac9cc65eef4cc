"""CP-AAN as a method: a generator that translates rows of nearby base classes into a new class."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.io.tensor_file import checksum
from lowshot.methods.augmenting import Augmenting
from lowshot.methods.cpaan.gan import Generator
from lowshot.methods.cpaan.hyperparameters import Recipe
from lowshot.methods.cpaan.meta_training import Trainer
from lowshot.methods.cpaan.neighbour_sampling import EpisodeSampler, neighbour_weights
from lowshot.methods.cpaan.objective import LOSS_NAMES, Objective
from lowshot.methods.interface import Method, Run
from lowshot.methods.spaces import PlainSpace, WhitenedSpace
from lowshot.runtime.torch_state import seeded


class CPAAN(Augmenting):
    trains = True
    loss_names = LOSS_NAMES

    def __init__(self, dimensions: int, **settings: Any) -> None:
        recipe = Recipe(**settings)
        super().__init__(dimensions, recipe.head, WhitenedSpace() if recipe.whitened else PlainSpace(), recipe.whitened)
        self.recipe, self.generator = recipe, Generator(dimensions, recipe)

    def trainer(self, base: ClassRows, seed: int) -> Trainer:
        with seeded(seed + 1):
            objective = Objective(self.generator, base.dimensions, self.recipe).to(self.device)
        return Trainer(objective, EpisodeSampler(base, self.space, self.recipe, self.device), seed)

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        trainer = self.trainer(base, run.seed)
        with torch.enable_grad():
            trainer.train(run, checksum("", {"means": base.means, "counts": base.counts, "rows": base.first(2).rows()}))
        self.history = trainer.history
        self.zero_grad()

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        teacher = memory.teacher
        base, sources = teacher.examples.classes(teacher.is_base), self.points(teacher.means[teacher.is_base])
        numbers = torch.arange(count)
        quantiles = ((numbers + 0.5) / count).to(self.device)
        for prototype in Method.class_centres(self, memory, which):
            weights = neighbour_weights(prototype[None], sources, self.recipe)[0]
            chosen = torch.searchsorted(weights.cumsum(0), quantiles).clamp(max=len(sources) - 1).cpu()
            drawn = self.points(base.rows(base.starts[chosen] + numbers % base.counts[chosen]))
            # The sample's chance offset from its sources' prototypes would otherwise move the new class.
            drawn -= (drawn - sources[chosen]).mean(0)
            yield self.generator(drawn, sources[chosen], prototype)
