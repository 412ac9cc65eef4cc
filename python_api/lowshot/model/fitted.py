"""A fitted model, and how it grows."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.errors import InputError
from lowshot.methods.augmenting import Augmenting
from lowshot.methods.interface import Method
from lowshot.methods.spaces import WhitenedSpace
from lowshot.model import novelty
from lowshot.model.calibration import Calibration


@dataclass(frozen=True)
class Model:
    """Works on class numbers in order of arrival. `LowShotClassifier` adds names and checks."""

    name: str
    reason: str
    method: Method
    memory: ClassMemory
    calibration: Calibration

    @torch.no_grad()
    def grown(self, new: ClassRows) -> "Model":
        """A model that has these rows too. This one is unchanged, even if that fails."""
        self.method.check_class_count(len(new))
        memory = self.memory.grown(self.method.prepared(new), self.method.examples_per_class(self.memory))
        method = self.method.copy()
        method.update(memory, new.counts > 0)
        return replace(self, method=method, memory=memory)

    @cached_property
    def _line(self) -> Tensor:
        return self.calibration.line(self.memory).to(self.method.device)

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        scores = self.method(features.to(self.method.device, torch.float32))
        return torch.addcmul(self._line[1], scores, self._line[0], out=scores)

    @cached_property
    def _anchors(self) -> tuple[Tensor, Tensor]:
        anchors = novelty.anchors(self.method, self.memory.means)
        return anchors, self.calibration.least_likeness(self.memory).to(anchors)

    @torch.no_grad()
    def is_known(self, features: Tensor) -> Tensor:
        anchors, least = self._anchors
        return (novelty.likeness(self.method, features.to(anchors), anchors) >= least).any(1)

    @cached_property
    def _folded_prototypes(self) -> Tensor | None:
        space, is_level = self.method.space, bool((self._line == self._line[:, :1]).all())
        if is_level and self.method.cosine and self.method.means_suffice and isinstance(space, WhitenedSpace):
            return space.basis @ self.method.prototypes.T
        return None

    @torch.no_grad()
    def ranking(self, features: Tensor) -> Tensor:
        """Scores that rank as the logits do. For cosines, whitening folds into the prototypes and lengths drop out."""
        if self._folded_prototypes is None:
            return self.logits(features)
        prepared = self.method.prepare(features.to(self.method.device, torch.float32))
        return (prepared - self.method.space.centre) @ self._folded_prototypes

    @torch.no_grad()
    def generate(self, which: Tensor, count: int) -> Tensor:
        """Synthetic features [classes under the mask, count, D]."""
        if not isinstance(self.method, Augmenting):
            raise InputError(f"method {self.name!r} does not generate features; 'cpaan' does")
        points = torch.stack(list(self.method.generate(self.memory, which, count)))
        return self.method.features(points.flatten(0, 1)).view_as(points).cpu()
