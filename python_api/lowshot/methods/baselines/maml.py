"""MAML (Finn et al., Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks, 2017)."""

from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.errors import InputError
from lowshot.methods.baselines.meta_tasks import Tasks, minimise
from lowshot.methods.interface import EpisodeCount, Method, Run
from lowshot.methods.linear_head import MAX_LINEAR_CLASSES
from lowshot.runtime.settings import Bounds, Count, Positive

# Each inner step's graph is kept in training, so their number bounds the memory.
InnerSteps = Annotated[int, Bounds(at_least=1, at_most=100)]

_SCORES_AT_ONCE = 1 << 22
_HEAD_RATE = 10.0


class ClassifierWeights(NamedTuple):
    """The classifier: a residual network with one hidden layer, then a linear head on its unit-length output."""

    hidden: Tensor  # [hidden, D]
    hidden_bias: Tensor  # [hidden]
    output: Tensor  # [D, hidden]
    head: Tensor  # [classes, D]

    def logits(self, points: Tensor) -> Tensor:
        """Scores [rows, classes] for points [rows, D]."""
        activations = F.linear(points, self.hidden, self.hidden_bias).relu()
        embeddings = F.normalize(points + F.linear(activations, self.output), dim=-1)
        return F.linear(embeddings, self.head)


class MAML(Method):
    """Learns the weights from which a few gradient steps on a task's shots give a good classifier.

    Every weight is adapted, and training differentiates through the steps, to second order. The head starts at zero,
    so that one start serves any number of classes in any order. Classes count equally, however many rows they have.

    Args:
        dimensions: the number of features.
        episodes: training steps, each on one task.
        learning_rate: Adam's, in training.
        hidden: the width of the network.
        inner_steps: gradient steps on the shots.
        inner_rate: their size.
    """

    trains = True
    keeps_rows = True
    min_base_classes = 2
    max_classes = MAX_LINEAR_CLASSES

    def __init__(
        self,
        dimensions: int,
        episodes: EpisodeCount = 500,
        learning_rate: Positive = 3e-4,
        hidden: Count = 128,
        inner_steps: InnerSteps = 5,
        inner_rate: Positive = 0.5,
    ) -> None:
        super().__init__(dimensions, cosine=True)
        self.episodes = episodes
        self.learning_rate = learning_rate
        self.inner_steps = inner_steps
        self.inner_rate = inner_rate
        self.hidden = nn.Linear(dimensions, hidden)
        self.output = nn.Parameter(torch.zeros(dimensions, hidden))
        for name in ClassifierWeights._fields:
            self.register_buffer(f"adapted_{name}", torch.empty(0))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        tasks = Tasks(self, base, run.seed)

        def loss() -> Tensor:
            task = tasks.draw()
            adapted = self._adapt(task.support.flatten(0, 1), task.support_labels, second_order=True)
            return F.cross_entropy(adapted.logits(task.queries), task.labels)

        self.history = minimise(loss, self.parameters(), self.episodes, self.learning_rate, run, "maml")

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        points = self.points(memory.example_rows)
        adapted = self._adapt(points, memory.examples.labels.to(self.device), second_order=False)
        if not all(weight.isfinite().all() for weight in adapted):
            raise InputError("maml diverged on these classes; lower its inner_rate")
        for name, weight in adapted._asdict().items():
            setattr(self, f"adapted_{name}", weight.detach())

    def scores(self, points: Tensor) -> Tensor:
        adapted = ClassifierWeights(*(self.get_buffer(f"adapted_{name}") for name in ClassifierWeights._fields))
        return adapted.logits(points)

    @torch.enable_grad()
    def _adapt(self, points: Tensor, labels: Tensor, second_order: bool) -> ClassifierWeights:
        """Takes the inner steps on points [rows, D]. With `second_order` they can be differentiated."""
        counts = labels.bincount()
        classes = len(counts)
        # A row's weight is 1 / (classes * rows of its class), so that every class counts equally.
        row_weights = 1 / (classes * counts[labels].to(points.dtype))
        head = points.new_zeros(classes, self.dimensions, requires_grad=True)
        weights = ClassifierWeights(self.hidden.weight, self.hidden.bias, self.output, head)
        # A class's weight in the loss is 1 / classes, so the head's rate grows with their number.
        rates = (self.inner_rate, self.inner_rate, self.inner_rate, _HEAD_RATE * classes)
        batch_size = 1 + _SCORES_AT_ONCE // max(classes, self.dimensions)

        for _ in range(self.inner_steps):
            if not second_order:
                weights = ClassifierWeights(*(weight.detach().requires_grad_() for weight in weights))
            stepped = list(weights)
            for batch in torch.arange(len(points), device=points.device).split(batch_size):
                losses = F.cross_entropy(weights.logits(points[batch]), labels[batch], reduction="none")
                gradients = torch.autograd.grad(losses @ row_weights[batch], weights, create_graph=second_order)
                for place, gradient in enumerate(gradients):
                    stepped[place] = stepped[place].sub(gradient, alpha=rates[place])
            weights = ClassifierWeights(*stepped)
        return weights
