"""Distribution Calibration (Yang et al., Free Lunch for Few-shot Learning, 2021)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory
from lowshot.methods.augmenting import Augmenting, Head
from lowshot.runtime.settings import Count
from lowshot_ext import prototype_topk


class DistributionCalibration(Augmenting):
    """On square roots of the features, samples around each shot with its nearest base classes' mean and covariance."""

    power = 0.5

    def __init__(self, dimensions: int, neighbours: Count = 2, draws: Count = 150, head: Head = "linear") -> None:
        super().__init__(dimensions, head)
        self.neighbours, self.draws = neighbours, draws

    def filled_size(self, memory: ClassMemory) -> int:
        return self.draws

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        teacher = memory.teacher
        base, means = teacher.examples.classes(teacher.is_base), self.points(teacher.means[teacher.is_base])
        neighbours = min(self.neighbours, len(means))
        for seeds in self.seed_rows(memory, which, count):
            nearest, generator = prototype_topk(seeds, means, neighbours)[1], torch.Generator().manual_seed(0)
            points = (seeds + means[nearest].sum(1)) / (neighbours + 1)
            for source in nearest.unique().tolist():
                # A Gaussian mix of a class's centred rows has their covariance, with no D x D matrix.
                start, size, users = int(base.starts[source]), int(base.counts[source]), (nearest == source).any(1)
                rows = self.points(base.rows(slice(start, start + size))) - means[source]
                mix = torch.randn(int(users.sum()), size, generator=generator).to(self.device)
                points[users] += mix @ rows / (size * neighbours) ** 0.5
            yield points
