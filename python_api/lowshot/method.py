"""What a low-shot method is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.data.atomic import PathLike
from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.data.spaces import PlainSpace
from lowshot_ext import prototype_logits


@dataclass(frozen=True)
class Run:
    """How to train. Only the seed changes the result."""

    seed: int = 0
    verbose: bool = False
    checkpoint: PathLike | None = None


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For building networks: their weights come from `seed`, and the global random state is put back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Method(nn.Module):
    """Learns what carries over from the base classes, then scores features against any set of classes.

    Its whole state is `settings` and its state dict. As it stands it is the nearest class mean.
    A subclass's keywords are its settings, which users give as `name:keyword=value`.
    """

    least_base_classes: ClassVar[int] = 0
    prototypes: Tensor
    history: Tensor  # [episodes, terms]
    loss_names: tuple[str, ...] = ("loss",)

    def __init__(self, dimensions: int, space: PlainSpace | None = None, cosine: bool = False) -> None:
        super().__init__()
        self.space, self.cosine = space or PlainSpace(), cosine
        self.settings: dict[str, Any] = {}  # the keywords that build this method again
        self.register_buffer("prototypes", torch.empty(0, dimensions))
        self.register_buffer("history", torch.empty(0))

    @property
    def device(self) -> torch.device:
        return self.prototypes.device

    @property
    def means_suffice(self) -> bool:
        """Whether a class's score depends on nothing but its own mean and count, so that episodes can be batched."""
        return all(getattr(type(self), name) is getattr(Method, name) for name in ("class_centres", "update", "scores"))

    def examples_per_class(self, memory: ClassMemory) -> int:
        """How many rows of each class the model must keep for `update`."""
        return 0

    def fit(self, base: ClassRows, run: Run) -> None:
        """`base` is all classes if none has many rows. Each class's rows come shuffled."""
        self.space.fit(base)

    def points(self, features: Tensor) -> Tensor:
        """Prepared features in the method's space, on its device."""
        return self.space(features.to(self.device))

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        return self.space.prototypes(self.points(memory.means[which]), memory.counts[which].to(self.device))

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        """Take in the classes under the mask `changed`, which are new or have more rows."""
        prototypes = F.pad(self.prototypes, (0, 0, 0, len(changed) - len(self.prototypes)))
        prototypes[changed] = self.normalised(self.class_centres(memory, changed))
        self.prototypes = prototypes

    def normalised(self, points: Tensor) -> Tensor:
        return F.normalize(points, dim=-1) if self.cosine else points

    def scores(self, points: Tensor) -> Tensor:
        """[rows, classes]: logits, up to a temperature."""
        return prototype_logits(self.normalised(points), self.prototypes)

    def forward(self, features: Tensor) -> Tensor:
        return self.scores(self.points(features))
