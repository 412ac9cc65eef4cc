"""The attention-based weight generator (Gidaris and Komodakis, Dynamic Few-Shot Visual Learning, 2018)."""

import math

import torch
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.baselines.meta_tasks import Tasks, minimise
from lowshot.methods.interface import EpisodeCount, Method, Run
from lowshot.runtime.settings import Positive
from lowshot_ext import prototype_cross_entropy, prototype_logits

_INITIAL_SCALE = 5
# The places in `log_scales`.
_ATTENTION = 0
_CLASSIFIER = 1


class Attentive(Method):
    """A cosine classifier. A new class's weight mixes its mean with the base weights that the mean attends to.

    Args:
        dimensions: the number of features.
        episodes: training steps, each on one task.
        learning_rate: Adam's.
    """

    trains = True
    min_base_classes = 2
    base_class_buffers = ("corrections", "keys")
    corrections: Tensor  # A base class's weight is the direction of its mean, plus this.
    keys: Tensor

    def __init__(self, dimensions: int, episodes: EpisodeCount = 1000, learning_rate: Positive = 1e-3) -> None:
        super().__init__(dimensions, cosine=True)
        self.episodes = episodes
        self.learning_rate = learning_rate
        self.query = nn.Parameter(torch.eye(dimensions))
        # These two scale each dimension of the two terms of a new class's weight.
        self.mean_share = nn.Parameter(torch.ones(dimensions))
        self.attention_share = nn.Parameter(torch.zeros(dimensions))
        self.log_scales = nn.Parameter(torch.full((2,), math.log(_INITIAL_SCALE)))
        self.register_buffer("corrections", torch.empty(0))
        self.register_buffer("keys", torch.empty(0))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)
        means = self.points(base.means)
        self.corrections = torch.zeros_like(means).requires_grad_()
        self.keys = self.normalised(means).requires_grad_()

        def loss() -> Tensor:
            """Half of a task's classes play new ones, and compete with all the other base classes."""
            task = tasks.draw()
            new_classes = task.classes[: len(task.classes) // 2]
            base_weights = self._base_weights(means)
            new_means = task.support[: len(new_classes)].mean(1)
            new_weights = self._new_weights(new_means, base_weights, excluded=new_classes)
            weights = base_weights.index_copy(0, new_classes, self.normalised(new_weights))
            scale = self.log_scales[_CLASSIFIER].exp()
            return prototype_cross_entropy(self.normalised(task.queries), weights, task.classes[task.labels], scale)

        learned = [*self.parameters(), self.corrections, self.keys]
        self.history = minimise(loss, learned, self.episodes, self.learning_rate, run, "attentive")
        self.corrections = self.corrections.detach()
        self.keys = self.keys.detach()

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        teacher = memory.teacher
        means = self.points(memory.means[which])
        if not teacher.is_base.any():  # They have all been removed, so there is nothing to attend to.
            return self.mean_share * self.normalised(means)
        base_weights = self._base_weights(self.points(teacher.means[teacher.is_base]))
        weights = self._new_weights(means, base_weights)
        if memory.is_base.any():
            weights[memory.is_base[which]] = base_weights[which[memory.is_base]]
        return weights

    def _base_weights(self, means: Tensor) -> Tensor:
        """Each base class's weight: the direction of its mean plus its learned correction, at length 1."""
        return self.normalised(self.normalised(means) + self.corrections)

    def _new_weights(self, means: Tensor, base_weights: Tensor, excluded: Tensor | None = None) -> Tensor:
        """Each new class's weight: mean_share * its mean + attention_share * the base weights that it attends to."""
        means = self.normalised(means)
        queries = self.normalised(means @ self.query)
        attention = prototype_logits(queries, self.normalised(self.keys), self.log_scales[_ATTENTION].exp())
        if excluded is not None:
            attention = attention.index_fill(1, excluded, -math.inf)
        return self.mean_share * means + self.attention_share * (attention.softmax(1) @ base_weights)
