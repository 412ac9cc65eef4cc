"""What a low-shot method is."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.data.labels import MOST_CLASSES
from lowshot.errors import InputError
from lowshot.io.atomic import PathLike
from lowshot.methods.spaces import PlainSpace
from lowshot_ext import prototype_logits

_KEPT_ROWS = 16_384


@dataclass(frozen=True)
class Run:
    """How to train. Only the seed changes the result."""

    seed: int = 0
    verbose: bool = False
    checkpoint: PathLike | None = None


def signed_power(values: Tensor, power: float) -> Tensor:
    """Tukey's transform, extended to negative values. torch's `pow` is several times slower."""
    if power == 1:
        return values
    # Features after a ReLU are full of zeros, whose logarithm takes a path ten times as slow.
    sizes = values.abs().clamp_min_(torch.finfo(values.dtype).tiny)
    return sizes.log_().mul_(power - 1).exp_().mul_(values)


class Method(nn.Module):
    """Learns what carries over from the base classes, then scores features against any set of classes.

    Its whole state is `settings` and its state dict. As it stands it is the nearest class mean.
    A subclass's keywords are its settings, which users give as `name:keyword=value`.
    """

    least_base_classes: ClassVar[int] = 0
    most_classes = MOST_CLASSES
    base_class_buffers: ClassVar[tuple[str, ...]] = ()  # those that have a row for each base class, in order
    keeps_rows = False  # whether `update` needs more of a class than its mean
    power, unit_length = 1.0, False  # how features are prepared, before anything is computed from them
    prototypes: Tensor
    history: Tensor  # [episodes, terms]
    loss_names: tuple[str, ...] = ("loss",)

    def __init__(self, dimensions: int, space: PlainSpace | None = None, cosine: bool = False) -> None:
        super().__init__()
        self.space, self.cosine = space or PlainSpace(), cosine
        self.settings: dict[str, Any] = {}  # the keywords that build this method again, set by `build_method`
        self.register_buffer("prototypes", torch.empty(0, dimensions))
        self.register_buffer("history", torch.empty(0))

    @property
    def device(self) -> torch.device:
        return self.prototypes.device

    @property
    def means_suffice(self) -> bool:
        """Whether a class's score depends on nothing but its own mean and count, so that episodes can be batched."""
        return all(getattr(type(self), name) is getattr(Method, name) for name in ("class_centres", "update", "scores"))

    def copy(self) -> Self:
        """`update` replaces buffers and never writes into them, so a copy can share their contents."""
        return copy.deepcopy(self, {id(tensor): tensor for tensor in (*self.buffers(), *self.parameters())})

    def check_class_count(self, count: int) -> None:
        if count > self.most_classes:
            raise InputError(f"this method takes up to {self.most_classes:,} classes, not {count:,}; use method 'auto'")

    def examples_per_class(self, memory: ClassMemory) -> int:
        return min(256, max(32, _KEPT_ROWS // max(1, int(memory.is_base.sum())))) if self.keeps_rows else 0

    def prepare(self, features: Tensor) -> Tensor:
        features = signed_power(features, self.power)
        return F.normalize(features, dim=-1, eps=1e-20) if self.unit_length else features

    def prepared(self, data: ClassRows) -> ClassRows:
        return data if self.power == 1 and not self.unit_length else replace(data, transform=self.prepare)

    def fit(self, base: ClassRows, run: Run) -> None:
        """`base` is prepared, and is all classes if none has many rows. Each class's rows come shuffled."""
        self.space.fit(base)

    def points(self, prepared: Tensor) -> Tensor:
        """Prepared features in the method's space, on its device."""
        return self.space(prepared.to(self.device))

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        return self.space.prototypes(self.points(memory.means[which]), memory.counts[which].to(self.device))

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        """Take in the classes under the mask `changed`, which are new or have more rows."""
        prototypes = F.pad(self.prototypes, (0, 0, 0, len(changed) - len(self.prototypes)))
        prototypes[changed] = self.normalised(self.class_centres(memory, changed))
        self.prototypes = prototypes

    def normalised(self, points: Tensor) -> Tensor:
        return F.normalize(points, dim=-1) if self.cosine else points

    def prototypes_of(self, support: Tensor) -> Tensor:
        """Where `means_suffice`: prototypes [..., D] from points [..., shots, D]."""
        shots = torch.tensor(support.shape[-2], device=support.device)
        return self.normalised(self.space.prototypes(support.mean(-2), shots))

    def scores(self, points: Tensor) -> Tensor:
        """[rows, classes]: logits, up to a temperature."""
        return prototype_logits(self.normalised(points), self.prototypes)

    def forward(self, features: Tensor) -> Tensor:
        return self.scores(self.points(self.prepare(features)))
