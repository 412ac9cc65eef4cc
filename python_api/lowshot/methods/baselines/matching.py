"""Matching Networks (Vinyals et al., 2016), without full-context embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.baselines.meta_tasks import Tasks, minimise
from lowshot.methods.interface import EpisodeCount, Method, Run
from lowshot.runtime.settings import Positive
from lowshot_ext import prototype_logits

_SCORES_AT_ONCE = 1 << 22
_INITIAL_LOG_SCALE = 1.5
# Squared distances between unit vectors are at most 4, so this bound keeps every vote above zero in float32.
_MAX_SCALE = 20


class Matching(Method):
    """A softmax over the cosine to each kept row, at a learned temperature. A class gets the mean of its rows' votes.

    Args:
        dimensions: the number of features.
        episodes: training steps, each on one task.
        learning_rate: Adam's.
    """

    trains = True
    keeps_rows = True
    owners: Tensor  # `prototypes` holds every kept row, and this is the class of each.

    def __init__(self, dimensions: int, episodes: EpisodeCount = 300, learning_rate: Positive = 0.03) -> None:
        super().__init__(dimensions, cosine=True)
        self.episodes = episodes
        self.learning_rate = learning_rate
        self.log_scale = nn.Parameter(torch.tensor(_INITIAL_LOG_SCALE))
        self.register_buffer("owners", torch.empty(0, dtype=torch.int64))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)

        def loss() -> Tensor:
            task = tasks.draw()
            support = self.normalised(task.support.flatten(0, 1))
            return F.cross_entropy(self._log_votes(task.queries, support, task.support_labels), task.labels)

        self.history = minimise(loss, self.parameters(), self.episodes, self.learning_rate, run, "matching")

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        self.prototypes = self.normalised(self.points(memory.example_rows))
        self.owners = memory.examples.labels.to(self.device)

    def scores(self, points: Tensor) -> Tensor:
        batches = points.split(1 + _SCORES_AT_ONCE // len(self.owners))
        return torch.cat([self._log_votes(batch, self.prototypes, self.owners) for batch in batches])

    def _log_votes(self, points: Tensor, support: Tensor, labels: Tensor) -> Tensor:
        """[rows, classes]: the log of the mean of exp(-scale * squared distance) over each class's support rows."""
        scale = self.log_scale.exp().clamp(max=_MAX_SCALE)
        votes = prototype_logits(self.normalised(points), support, scale).exp()
        counts = labels.bincount()
        totals = votes.new_zeros(len(points), len(counts)).index_add(1, labels, votes)
        return (totals / counts).log()
