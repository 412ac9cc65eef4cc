"""The attention-based weight generator (Gidaris and Komodakis, Dynamic Few-Shot Visual Learning, 2018)."""

import math

import torch
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.baselines.meta_tasks import Tasks, minimise
from lowshot.methods.interface import EpisodeCount, Method, Run
from lowshot.runtime.settings import Positive
from lowshot_ext import prototype_cross_entropy, prototype_logits


class Attentive(Method):
    """A cosine classifier. A new class's weight mixes its mean with the base weights that the mean attends to."""

    trains = True
    min_base_classes = 2
    base_class_buffers = ("corrections", "keys")
    corrections: Tensor  # a base class's weight is the direction of its mean, plus this
    keys: Tensor

    def __init__(self, dimensions: int, episodes: EpisodeCount = 1000, learning_rate: Positive = 1e-3) -> None:
        super().__init__(dimensions, cosine=True)
        self.episodes, self.rate = episodes, learning_rate
        self.query = nn.Parameter(torch.eye(dimensions))
        self.mean_share = nn.Parameter(torch.ones(dimensions))
        self.attention_share = nn.Parameter(torch.zeros(dimensions))
        self.log_scales = nn.Parameter(torch.full((2,), math.log(5)))  # of the attention and the classifier
        self.register_buffer("corrections", torch.empty(0))
        self.register_buffer("keys", torch.empty(0))

    def _base_weights(self, means: Tensor) -> Tensor:
        return self.normalised(self.normalised(means) + self.corrections)

    def _new_weights(self, means: Tensor, base_weights: Tensor, hidden: Tensor | None = None) -> Tensor:
        means = self.normalised(means)
        asked = self.normalised(means @ self.query)
        attention = prototype_logits(asked, self.normalised(self.keys), self.log_scales[0].exp())
        if hidden is not None:
            attention = attention.index_fill(1, hidden, -math.inf)
        return self.mean_share * means + self.attention_share * (attention.softmax(1) @ base_weights)

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks, means = Tasks(self, base, run.seed), self.points(base.means)
        self.corrections, self.keys = torch.zeros_like(means).requires_grad_(), self.normalised(means).requires_grad_()

        def loss() -> Tensor:
            """Half of a task's classes play new ones, and compete with all the other base classes."""
            task, weights = tasks.draw(), self._base_weights(means)
            new = task.classes[: len(task.classes) // 2]
            made = self._new_weights(task.support[: len(new)].mean(1), weights, new)
            weights, scale = weights.index_copy(0, new, self.normalised(made)), self.log_scales[1].exp()
            return prototype_cross_entropy(self.normalised(task.queries), weights, task.classes[task.labels], scale)

        learned = [*self.parameters(), self.corrections, self.keys]
        self.history = minimise(loss, learned, self.episodes, self.rate, run, "attentive")
        self.corrections, self.keys = self.corrections.detach(), self.keys.detach()

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        base_weights = self._base_weights(self.points(memory.teacher.means[memory.teacher.is_base]))
        weights = self._new_weights(self.points(memory.means[which]), base_weights)
        if memory.is_base.any():
            weights[memory.is_base[which]] = base_weights[which[memory.is_base]]
        return weights
