"""Logistic regression on unit vectors, in which every class has the same weight."""

from torch import Tensor

from lowshot.data.classes import ClassMemory
from lowshot.methods.interface import Method, inherits_steps
from lowshot.methods.linear_head import MAX_LINEAR_CLASSES, LinearHead
from lowshot.runtime.settings import Positive


class Logistic(Method):
    """Logistic regression on the kept rows of every class. It is fitted again whenever the classes change.

    Args:
        dimensions: the number of features.
        strength: scikit-learn's C. Higher values regularise less.
    """

    keeps_rows = True
    unit_length = True
    max_classes = MAX_LINEAR_CLASSES

    def __init__(self, dimensions: int, strength: Positive = 1.0) -> None:
        super().__init__(dimensions)
        self.linear = LinearHead(strength)

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        self.linear.fit(self.points(memory.example_rows), memory.examples.labels)

    def scores(self, points: Tensor) -> Tensor:
        return self.linear(points)

    def linear_form(self) -> tuple[Tensor, Tensor] | None:
        if not inherits_steps(type(self), Logistic, "scores"):
            return None
        return self.linear.weight.double(), self.linear.bias.double()
