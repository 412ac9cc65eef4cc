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


class Matching(Method):
    """A softmax over the cosine to each kept row, at a learned temperature. Each class's rows share one vote."""

    trains = True
    keeps_rows = True
    owners: Tensor  # the class of each row in `prototypes`

    def __init__(self, dimensions: int, episodes: EpisodeCount = 300, learning_rate: Positive = 0.03) -> None:
        super().__init__(dimensions, cosine=True)
        self.episodes, self.rate = episodes, learning_rate
        self.log_scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("owners", torch.empty(0, dtype=torch.int64))

    def _vote(self, points: Tensor, rows: Tensor, owners: Tensor) -> Tensor:
        # Squared distances between unit vectors are at most 4, so this bound keeps every weight above zero.
        weights = prototype_logits(self.normalised(points), rows, self.log_scale.exp().clamp(max=20)).exp()
        counts = owners.bincount()
        return (weights.new_zeros(len(points), len(counts)).index_add(1, owners, weights) / counts).log()

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)

        def loss() -> Tensor:
            task = tasks.draw()
            owners = torch.arange(len(task.support), device=self.device).repeat_interleave(task.support.shape[1])
            votes = self._vote(task.queries, self.normalised(task.support.flatten(0, 1)), owners)
            return F.cross_entropy(votes, task.labels)

        self.history = minimise(loss, self.parameters(), self.episodes, self.rate, run, "matching")

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        self.prototypes = self.normalised(self.points(memory.example_rows))
        self.owners = memory.examples.labels.to(self.device)

    def scores(self, points: Tensor) -> Tensor:
        parts = points.split(1 + _SCORES_AT_ONCE // len(self.owners))
        return torch.cat([self._vote(part, self.prototypes, self.owners) for part in parts])
