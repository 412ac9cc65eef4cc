"""Distribution Calibration (Yang et al., Free Lunch for Few-shot Learning, 2021)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory
from lowshot.methods.augmenting import Augmenting, Head
from lowshot.runtime.settings import Count
from lowshot_ext import prototype_topk


class DistributionCalibration(Augmenting):
    """On square roots of the features, samples around each shot with its nearest base classes' mean and covariance.

    Args:
        dimensions: the number of features.
        neighbours: how many base classes each shot borrows from.
        draws: the rows generated for a class.
        head: the final classifier.
    """

    power = 0.5

    def __init__(self, dimensions: int, neighbours: Count = 2, draws: Count = 150, head: Head = "linear") -> None:
        super().__init__(dimensions, head)
        self.neighbours = neighbours
        self.draws = draws

    def filled_size(self, memory: ClassMemory) -> int:
        return self.draws

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        base_rows, base_means = self.base_classes(memory)
        neighbours = min(self.neighbours, len(base_means))
        for seeds in self.seed_rows(memory, which, count):
            generator = torch.Generator().manual_seed(0)
            _, nearest = prototype_topk(seeds, base_means, neighbours)
            points = (seeds + base_means[nearest].sum(1)) / (neighbours + 1)
            for source in nearest.unique().tolist():
                start = int(base_rows.starts[source])
                size = int(base_rows.counts[source])
                centred = self.points(base_rows.rows(slice(start, start + size))) - base_means[source]
                # A Gaussian mix of a class's centred rows has their covariance, with no D x D matrix.
                borrowers = (nearest == source).any(1)
                mix = torch.randn(int(borrowers.sum()), size, generator=generator).to(self.device)
                points[borrowers] += mix @ centred / (size * neighbours) ** 0.5
            yield points
