"""Siamese Networks (Koch et al., Siamese Neural Networks for One-shot Image Recognition, 2015)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.baselines.meta_tasks import Correction, Tasks, minimise
from lowshot.methods.interface import EpisodeCount, Method, Run
from lowshot.runtime.settings import Count, Positive
from lowshot_ext import class_prototypes

_INITIAL_SCALE = 10.0
_INITIAL_THRESHOLD = 0.1


class Siamese(Method):
    """Embeds two rows by one network, and is trained to say whether they share a class.

    A pair's logit rises with the cosine of its embeddings, and a class's score is the mean over its kept rows.
    The paper's weighted L1 distance would need every query to meet every kept row; a mean of cosines needs only
    the class's mean embedding.

    Args:
        dimensions: the number of features.
        episodes: training steps, each on all support-query pairs of one task.
        learning_rate: Adam's.
        hidden: the width of the network.
        unit_means: whether to scale each class's mean embedding to length 1. Without that, the more rows a class has,
            the shorter its mean is, and classes of one row win queries from all others.
    """

    trains = True
    keeps_rows = True
    min_base_classes = 2

    def __init__(
        self,
        dimensions: int,
        episodes: EpisodeCount = 1000,
        learning_rate: Positive = 1e-4,
        hidden: Count = 256,
        unit_means: bool = True,
    ) -> None:
        super().__init__(dimensions, cosine=True)
        self.episodes = episodes
        self.learning_rate = learning_rate
        self.unit_means = unit_means
        self.correction = Correction(dimensions, hidden, dimensions)
        self.log_scale = nn.Parameter(torch.tensor(math.log(_INITIAL_SCALE)))
        self.threshold = nn.Parameter(torch.tensor(_INITIAL_THRESHOLD))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)

        def loss() -> Tensor:
            task = tasks.draw()
            cosines = self._embed(task.queries) @ self._embed(task.support.flatten(0, 1)).T
            logits = self.log_scale.exp() * (cosines - self.threshold)
            same_class = (task.labels[:, None] == task.support_labels).float()
            # Most pairs are of two classes, so the others are weighted up to count as much in all.
            weight = logits.new_tensor(len(task.classes) - 1)
            return F.binary_cross_entropy_with_logits(logits, same_class, pos_weight=weight)

        self.history = minimise(loss, self.parameters(), self.episodes, self.learning_rate, run, "siamese")

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        examples = memory.examples.classes(changed)
        embeddings = examples.mapped(lambda rows: self._embed(self.points(rows)), self.device)
        means = class_prototypes(embeddings, examples.labels.to(self.device), len(examples))
        self.replace_prototypes(changed, self.normalised(means) if self.unit_means else means)

    def scores(self, points: Tensor) -> Tensor:
        return self._embed(points) @ self.prototypes.T

    def _embed(self, points: Tensor) -> Tensor:
        return self.normalised(points + self.correction(points))
