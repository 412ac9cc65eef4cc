"""Prototype Matching Networks (Wang et al., Low-Shot Learning from Imaginary Data, 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.baselines.meta_tasks import Tasks, minimise
from lowshot.methods.interface import EpisodeCount, Method, Run
from lowshot.runtime.settings import Count, Positive
from lowshot_ext import prototype_logits

# How many times a query attends to the classes before it is scored.
_READS = 2
_INITIAL_LOG_SCALE = 2.0


class PrototypeMatching(Method):
    """Matching Networks' contextual embeddings on class means. Both add a correction that starts at zero.

    Args:
        dimensions: the number of features.
        episodes: training steps, each on one task.
        learning_rate: Adam's.
        hidden: the width of the LSTMs.
    """

    trains = True
    min_base_classes = 2

    def __init__(
        self, dimensions: int, episodes: EpisodeCount = 1000, learning_rate: Positive = 1e-4, hidden: Count = 128
    ) -> None:
        super().__init__(dimensions, cosine=True)
        self.episodes = episodes
        self.learning_rate = learning_rate
        self.over_classes = nn.LSTM(dimensions, hidden, bidirectional=True)
        self.over_reads = nn.LSTMCell(2 * dimensions, hidden)
        self.to_class = nn.Linear(2 * hidden, dimensions, bias=False)
        self.to_query = nn.Linear(hidden, dimensions, bias=False)
        nn.init.zeros_(self.to_class.weight)
        nn.init.zeros_(self.to_query.weight)
        self.log_scale = nn.Parameter(torch.tensor(_INITIAL_LOG_SCALE))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)

        def loss() -> Tensor:
            task = tasks.draw()
            prototypes = self._contextual_prototypes(task.support.mean(1))
            return F.cross_entropy(self._attend_and_score(task.queries, prototypes), task.labels)

        self.history = minimise(loss, self.parameters(), self.episodes, self.learning_rate, run, "prototype-matching")

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        self.prototypes = self._contextual_prototypes(self.points(memory.means))

    def scores(self, points: Tensor) -> Tensor:
        return self._attend_and_score(points, self.prototypes)

    def _contextual_prototypes(self, means: Tensor) -> Tensor:
        """Each class's mean, corrected by an LSTM that reads all the classes' means, at length 1."""
        means = self.normalised(means)
        context, _ = self.over_classes(means)
        return self.normalised(means + self.to_class(context))

    def _attend_and_score(self, points: Tensor, prototypes: Tensor) -> Tensor:
        """Logits [rows, classes], after each query has been corrected by attending to the prototypes."""
        points = self.normalised(points)
        scale = self.log_scale.exp()
        logits = prototype_logits(points, prototypes, scale)
        state = None
        for _ in range(_READS):
            read = logits.softmax(1) @ prototypes
            state = self.over_reads(torch.cat([points, read], 1), state)
            queries = self.normalised(points + self.to_query(state[0]))
            logits = prototype_logits(queries, prototypes, scale)
        return logits
