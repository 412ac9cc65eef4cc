"""What the generating methods share: fill up the small classes, then classify."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory
from lowshot.methods.interface import Method, signed_power
from lowshot.methods.linear_head import MOST_LINEAR_CLASSES, LinearHead
from lowshot.methods.spaces import PlainSpace

Head = Literal["prototype", "linear"]

_MOST_GENERATED = 2000


class Augmenting(Method):
    """A subclass writes `generate`. The head is "prototype" or "linear"."""

    min_base_classes = 2
    keeps_rows = True

    def __init__(
        self, dimensions: int, head: Head = "prototype", space: PlainSpace | None = None, cosine: bool = False
    ) -> None:
        super().__init__(dimensions, space, cosine)
        self.linear = LinearHead() if head == "linear" else None
        if self.linear:
            self.max_classes = MOST_LINEAR_CLASSES

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        """Points [count, D] in the method's space for each class under the mask.

        A class gets the same points whenever, and with whatever others, it is added.
        """
        raise NotImplementedError

    def features(self, points: Tensor) -> Tensor:
        return signed_power(self.space.inverse(points), 1 / self.power)

    def seed_rows(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        """For each class under the mask, its own rows as points, repeated to make `count`."""
        examples = memory.examples.classes(which)
        for points in self.points(examples.rows()).split(examples.counts.tolist()):
            yield points[torch.arange(count) % len(points)]

    def filled_size(self, memory: ClassMemory) -> int:
        """The mean base class size; for a linear head, of the rows that it gets."""
        base = memory.teacher
        sizes = (base.example_counts if self.linear else base.counts)[base.is_base]
        return min(_MOST_GENERATED, round(sizes.double().mean().item()))

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        """The mean of real and generated rows."""
        centres, size = super().class_centres(memory, which), self.filled_size(memory)
        small = which & ~memory.is_base & (memory.counts < size)
        if small.any():
            generated = torch.stack([points.mean(0) for points in self.generate(memory, small, size)])
            real_share = (memory.counts[small] / size)[:, None].to(self.device)
            centres[small[which]] = generated.lerp(self.points(memory.means[small]), real_share)
        return centres

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        if self.linear is None:
            super().update(memory, changed)
            return
        size, real = self.filled_size(memory), memory.examples
        small = ~memory.is_base & (real.counts < size)
        points = torch.cat([self.points(real.rows()), *(self.generate(memory, small, size) if small.any() else ())])
        labels = torch.cat([real.labels, small.nonzero()[:, 0].repeat_interleave(size)])
        self.linear.fit(self.normalised(points), labels)

    def scores(self, points: Tensor) -> Tensor:
        return self.linear(self.normalised(points)) if self.linear else super().scores(points)
