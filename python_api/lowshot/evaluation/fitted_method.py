"""A method that has learned from the base classes, ready for the novel ones."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.augmenting import generate_features
from lowshot.methods.interface import Method, Run
from lowshot.methods.registry import Choice
from lowshot.model.fitting import build_method


@dataclass(frozen=True)
class FittedMethod:
    """A method and its classes. The protocols need only its ranking, so it has no probabilities or labels.

    Attributes:
        name: the method's.
        reason: why that method and its settings were chosen.
        method: fitted, and updated to the classes.
        memory: the classes.
    """

    name: str
    reason: str
    method: Method
    memory: ClassMemory

    @classmethod
    @torch.no_grad()
    def fit(cls, choice: Choice, data: ClassRows, as_base: bool, run: Run, device: torch.device) -> "FittedMethod":
        """Fits a method to all the classes of `data`, which count as base classes if `as_base`."""
        data = data.shuffled(run.seed)
        chosen, reason, method = build_method(choice, data, run.seed, device)
        method.fit(method.prepared(data), run)
        memory = ClassMemory.empty(data.dimensions, torch.full((len(data),), as_base))
        return cls(chosen.name, reason, method, memory).grown(data)

    def grown(self, new: ClassRows) -> "FittedMethod":
        """A copy that has these rows too, with nothing fitted again. Their classes are numbered as here, or are new."""
        memory = self.memory.grown(self.method.prepared(new), self.method.examples_per_class(self.memory))
        return replace(self, method=self.method.updated(memory, new.counts > 0), memory=memory)

    @torch.no_grad()
    def scores(self, features: Tensor) -> Tensor:
        """Scores [rows, classes] for features [rows, D], higher for likelier classes."""
        return self.method(features.to(self.method.device, torch.float32))

    def generate(self, which: Tensor, count: int) -> Tensor:
        """Generates features [classes, count, D] for the classes that the mask `which` marks."""
        return generate_features(self.name, self.method, self.memory, which, count)
