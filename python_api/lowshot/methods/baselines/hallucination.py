"""Feature Hallucination (Hariharan and Girshick, Low-shot Visual Recognition by Shrinking and Hallucinating, 2017)."""

import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.augmenting import Augmenting, Head
from lowshot.methods.baselines.meta_tasks import Correction, minimise
from lowshot.methods.interface import EpisodeCount, Run
from lowshot.methods.linear_head import LinearHead
from lowshot.runtime.settings import Count, Positive

_CLUSTERS, _MOST_CLASSES, _ROWS_PER_CLASS = 100, 256, 1000
_CLASS_PAIRS, _ANALOGIES = 8, 16  # in a batch, and for each pair


def mine_analogies(sources: Tensor, targets: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For steps from centroid `first` to `second` [P, n] of `sources` [P, k, D], the most parallel in `targets`."""
    pairs = torch.arange(len(sources), device=sources.device)[:, None]
    along = (sources[pairs, second] - sources[pairs, first]) @ targets.mT
    cosines = (along[..., None, :] - along[..., None]) / torch.cdist(targets, targets).clamp(min=1e-3)[:, None]
    best = cosines.flatten(2).argmax(2)
    return best // targets.shape[1], best % targets.shape[1]


class Hallucination(Augmenting):
    """Applies to a new class's row the step between two cluster centres of a base class."""

    trains = True
    centroids: Tensor  # [classes, clusters, D]

    def __init__(
        self,
        dimensions: int,
        episodes: EpisodeCount = 1000,
        learning_rate: Positive = 1e-3,
        hidden: Count = 512,
        head: Head = "linear",
    ) -> None:
        super().__init__(dimensions, head)
        self.episodes, self.rate = episodes, learning_rate
        self.correction = Correction(3 * dimensions, hidden, dimensions)
        self.register_buffer("centroids", torch.empty(0))

    def _complete(self, seeds: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return seeds + self.correction(torch.cat([seeds, first, second], -1))

    def _cluster(self, base: ClassRows, seed: int) -> Tensor:
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning

        base = base.reordered(base.counts.argsort(descending=True, stable=True)[:_MOST_CLASSES]).first(_ROWS_PER_CLASS)
        clusters = KMeans(
            max(1, min(_CLUSTERS, int(base.counts.min()) // 2)), init="random", n_init=1, random_state=seed
        )
        classes = base.mapped(self.points, self.device).cpu().split(base.counts.tolist())
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # about repeated rows
            return torch.stack([torch.from_numpy(clusters.fit(rows).cluster_centers_) for rows in classes]).float()

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        self.centroids = centroids = self._cluster(base, run.seed).to(self.device)
        (classes, clusters, _), judge = centroids.shape, LinearHead()
        judge.fit(centroids.flatten(0, 1), torch.arange(classes).repeat_interleave(clusters))
        generator = torch.Generator(self.device).manual_seed(run.seed)

        def random(limit: int, *shape: int) -> Tensor:
            return torch.randint(limit, shape, generator=generator, device=self.device)

        def loss() -> Tensor:
            source = random(classes, _CLASS_PAIRS, 1)
            target = (source + 1 + random(classes - 1, _CLASS_PAIRS, 1)) % classes
            first, second = random(clusters, 2, _CLASS_PAIRS, _ANALOGIES)
            seed, wanted = mine_analogies(centroids[source[:, 0]], centroids[target[:, 0]], first, second)
            made = self._complete(centroids[target, seed], centroids[source, first], centroids[source, second])
            recognised = F.cross_entropy(judge(made).mT, target.expand_as(seed))
            return recognised + 10 * F.mse_loss(made, centroids[target, wanted])

        self.history = minimise(loss, self.parameters(), self.episodes, self.rate, run, "hallucination")

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(0)
        source = torch.randint(len(self.centroids), (count,), generator=generator)
        first, second = self.centroids[source, torch.randint(self.centroids.shape[1], (2, count), generator=generator)]
        return (self._complete(seeds, first, second) for seeds in self.seed_rows(memory, which, count))
