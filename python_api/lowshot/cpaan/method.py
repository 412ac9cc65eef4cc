"""CP-AAN as a method: train the generator, fill up the small classes, classify by prototype."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from lowshot.cpaan.episodes import EpisodeSampler, neighbour_logits
from lowshot.cpaan.networks import Generator
from lowshot.cpaan.objective import Objective
from lowshot.cpaan.recipe import Recipe
from lowshot.cpaan.trainer import Trainer
from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.data.spaces import PlainSpace, WhitenedSpace
from lowshot.data.tensor_file import checksum
from lowshot.method import Method, Run, seeded

_KEPT_ROWS = 16_384
_MOST_GENERATED = 2000


class CPAAN(Method):
    least_base_classes = 2
    history: Tensor  # [episodes, loss terms]

    def __init__(self, dimensions: int, **settings: Any) -> None:
        recipe = Recipe(**settings)
        super().__init__(dimensions, WhitenedSpace() if recipe.whitened else PlainSpace(), cosine=recipe.whitened)
        self.recipe, self.settings = recipe, asdict(recipe)
        self.generator = Generator(dimensions, recipe)
        self.register_buffer("history", torch.empty(0))

    def examples_per_class(self, memory: ClassMemory) -> int:
        return min(256, max(16, _KEPT_ROWS // int(memory.is_base.sum())))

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
        """`count` points [count, D] in the method's space for each chosen class.

        Nothing is random, so a class gets the same points whenever, and with whatever others, it is added.
        """
        base, prototypes = memory.examples.classes(memory.is_base), super().class_centres(memory, which)
        sources = self.space(memory.means[memory.is_base].to(self.device))
        rows, counts, starts = (
            self.space(base.rows().to(self.device)),
            base.counts.to(self.device),
            base.starts.to(self.device),
        )
        numbers = torch.arange(count, device=self.device)
        for prototype in prototypes:
            weights = neighbour_logits(prototype[None], sources, self.recipe.neighbours)[0].softmax(0)
            chosen = torch.searchsorted(weights.cumsum(0), (numbers + 0.5) / count).clamp(max=len(sources) - 1)
            drawn = rows[starts[chosen] + numbers % counts[chosen]]
            # The sample's chance offset from its sources' prototypes would otherwise move the new class.
            drawn -= (drawn - sources[chosen]).mean(0)
            yield self.generator(drawn, sources[chosen], prototype)

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        """The mean of real and generated rows, once each class is filled to the mean base class size."""
        centres = super().class_centres(memory, which)
        size = min(_MOST_GENERATED, round(memory.counts[memory.is_base].double().mean().item()))
        small = which & ~memory.is_base & (memory.counts < size)
        if small.any():
            generated = torch.stack([points.mean(0) for points in self.generate(memory, small, size)])
            real_share = (memory.counts[small] / size)[:, None].to(self.device)
            centres[small[which]] = generated.lerp(self.space(memory.means[small].to(self.device)), real_share)
        return centres
