"""Prototype Matching Networks (Wang et al., Low-Shot Learning from Imaginary Data, 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.baselines.meta_tasks import Tasks, minimise
from lowshot.methods.interface import EpisodeCount, Method, Run
from lowshot.runtime.settings import Count, Positive
from lowshot_ext import prototype_logits

_READS = 2


class PrototypeMatching(Method):
    """Matching Networks' contextual embeddings on class means. Both add a correction that starts at zero."""

    trains = True
    min_base_classes = 2

    def __init__(
        self, dimensions: int, episodes: EpisodeCount = 1000, learning_rate: Positive = 1e-4, hidden: Count = 128
    ) -> None:
        super().__init__(dimensions, cosine=True)
        self.episodes, self.rate = episodes, learning_rate
        self.over_classes = nn.LSTM(dimensions, hidden, bidirectional=True)
        self.over_reads = nn.LSTMCell(2 * dimensions, hidden)
        self.to_class, self.to_query = nn.Linear(2 * hidden, dimensions, False), nn.Linear(hidden, dimensions, False)
        nn.init.zeros_(self.to_class.weight)
        nn.init.zeros_(self.to_query.weight)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def _in_context(self, means: Tensor) -> Tensor:
        means = self.normalised(means)
        return self.normalised(means + self.to_class(self.over_classes(means)[0]))

    def _match(self, points: Tensor, classes: Tensor) -> Tensor:
        points, state = self.normalised(points), None
        logits = prototype_logits(points, classes, self.log_scale.exp())
        for _ in range(_READS):
            state = self.over_reads(torch.cat([points, logits.softmax(1) @ classes], 1), state)
            logits = prototype_logits(self.normalised(points + self.to_query(state[0])), classes, self.log_scale.exp())
        return logits

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)

        def loss() -> Tensor:
            task = tasks.draw()
            return F.cross_entropy(self._match(task.queries, self._in_context(task.support.mean(1))), task.labels)

        self.history = minimise(loss, self.parameters(), self.episodes, self.rate, run, "prototype-matching")

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        self.prototypes = self._in_context(self.points(memory.means))

    def scores(self, points: Tensor) -> Tensor:
        return self._match(points, self.prototypes)
