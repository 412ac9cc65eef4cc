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

_MAX_CLUSTERS = 100
_MAX_CLASSES = 256
_MAX_ROWS_PER_CLASS = 1000
_CLASS_PAIRS_PER_BATCH = 8
_ANALOGIES_PER_PAIR = 16
_SQUARED_ERROR_WEIGHT = 10


def mine_analogies(sources: Tensor, targets: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For steps between two centroids of one class, finds the most nearly parallel steps in another.

    Args:
        sources: the centroids [pairs, clusters, D] of each pair's first class.
        targets: those of its second class.
        first: [pairs, n], the centroid in `sources` at which each step starts.
        second: [pairs, n], the one at which it ends.

    Returns:
        The centroids in `targets` at which the parallel steps start and end, each [pairs, n].
    """
    pairs = torch.arange(len(sources), device=sources.device)[:, None]
    steps = sources[pairs, second] - sources[pairs, first]
    along_step = steps @ targets.mT
    lengths = torch.cdist(targets, targets).clamp(min=1e-3)
    # Entry (i, j) is the cosine with the step from target i to target j, times the source step's length.
    alignment = (along_step[..., None, :] - along_step[..., None]) / lengths[:, None]
    best = alignment.flatten(2).argmax(2)
    clusters = targets.shape[1]
    return best // clusters, best % clusters


class Hallucination(Augmenting):
    """Applies to a new class's row the step between two cluster centres of a base class.

    Args:
        dimensions: the number of features.
        episodes: training steps.
        learning_rate: Adam's.
        hidden: the width of the network.
        head: the final classifier.
    """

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
        self.episodes = episodes
        self.learning_rate = learning_rate
        self.correction = Correction(3 * dimensions, hidden, dimensions)
        self.register_buffer("centroids", torch.empty(0))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        self.centroids = centroids = self._class_centroids(base, run.seed).to(self.device)
        classes, clusters, _ = centroids.shape
        classifier = LinearHead()
        classifier.fit(centroids.flatten(0, 1), torch.arange(classes).repeat_interleave(clusters))
        generator = torch.Generator(self.device).manual_seed(run.seed)

        def draw(limit: int, *shape: int) -> Tensor:
            return torch.randint(limit, shape, generator=generator, device=self.device)

        def loss() -> Tensor:
            source = draw(classes, _CLASS_PAIRS_PER_BATCH, 1)
            # An offset of 1 to classes - 1 gives any class but the source.
            target = (source + 1 + draw(classes - 1, _CLASS_PAIRS_PER_BATCH, 1)) % classes
            first, second = draw(clusters, 2, _CLASS_PAIRS_PER_BATCH, _ANALOGIES_PER_PAIR)
            seed, wanted = mine_analogies(centroids[source[:, 0]], centroids[target[:, 0]], first, second)
            generated = self._apply_analogy(
                centroids[target, seed], centroids[source, first], centroids[source, second]
            )
            class_loss = F.cross_entropy(classifier(generated).mT, target.expand_as(seed))
            return class_loss + _SQUARED_ERROR_WEIGHT * F.mse_loss(generated, centroids[target, wanted])

        self.history = minimise(loss, self.parameters(), self.episodes, self.learning_rate, run, "hallucination")

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        classes, clusters, _ = self.centroids.shape
        generator = torch.Generator().manual_seed(0)
        source = torch.randint(classes, (count,), generator=generator)
        first, second = self.centroids[source, torch.randint(clusters, (2, count), generator=generator)]
        for seeds in self.seed_rows(memory, which, count):
            yield self._apply_analogy(seeds, first, second)

    def _apply_analogy(self, seeds: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """The points that are to `seeds` as `second` is to `first`."""
        return seeds + self.correction(torch.cat([seeds, first, second], -1))

    def _class_centroids(self, base: ClassRows, seed: int) -> Tensor:
        """The k-means centroids of each of the largest classes."""
        # Imported here because it takes a second, and a saved model predicts without it.
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning

        largest = base.counts.argsort(descending=True, stable=True)[:_MAX_CLASSES]
        base = base.reordered(largest).first(_MAX_ROWS_PER_CLASS)
        clusters = max(1, min(_MAX_CLUSTERS, int(base.counts.min()) // 2))
        solver = KMeans(clusters, init="random", n_init=1, random_state=seed)
        classes = base.mapped(self.points, self.device).cpu().split(base.counts.tolist())
        # It warns of repeated rows, which only give repeated centroids.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return torch.stack([torch.from_numpy(solver.fit(rows).cluster_centers_) for rows in classes]).float()
