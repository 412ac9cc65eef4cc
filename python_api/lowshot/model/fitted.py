"""A fitted model, whose classes are numbers."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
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
from lowshot.model.novelty import DEFAULT_ACCEPT, Thresholds


@dataclass(frozen=True)
class Model:
    """Scores features. It never changes, so threads may share it.

    Attributes:
        name: the method's.
        reason: why that method and its settings were chosen.
        method: fitted, and updated to the classes.
        memory: the classes.
        calibration: from scores to logits.
        thresholds: for telling strangers.
    """

    name: str
    reason: str
    method: Method
    memory: ClassMemory
    calibration: Calibration = field(default_factory=Calibration)
    thresholds: Thresholds = field(default_factory=Thresholds)

    def with_memory(self, memory: ClassMemory, changed: Tensor | None = None) -> "Model":
        """A model of these classes. `changed` masks those that differ from its own; by default all."""
        self.method.check_class_count(len(memory.counts))
        method = self.method.copy()
        with torch.no_grad():
            method.update(memory, torch.ones_like(memory.is_base) if changed is None else changed)
        return replace(self, method=method, memory=memory)

    def grown_memory(self, new: ClassRows) -> ClassMemory:
        """Its memory with more rows, whose classes are numbered as here and may go on past the last."""
        return self.memory.grown(self.method.prepared(new), self.method.examples_per_class(self.memory))

    def grown(self, new: ClassRows) -> "Model":
        """A model that has these rows too, with nothing fitted again."""
        return self.with_memory(self.grown_memory(new), new.counts > 0)

    def to(self, device: torch.device) -> "Model":
        """The same model on another device."""
        if self.method.device == device:
            return self
        # Moving a module changes its parameters in place, and copies share those.
        return replace(self, method=deepcopy(self.method).to(device))

    def _on_device(self, features: Tensor) -> Tensor:
        return features.to(self.method.device, torch.float32)

    @cached_property
    def _line(self) -> Tensor:
        return self.calibration.line(self.memory).to(self.method.device)

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        """[rows, classes]"""
        gains, offsets = self._line
        scores = self.method(self._on_device(features))
        return torch.addcmul(offsets, scores, gains, out=scores)

    @cached_property
    def _folded_prototypes(self) -> Tensor | None:
        method = self.method
        classes_share_a_line = bool((self._line == self._line[:, :1]).all())
        if classes_share_a_line and method.cosine and method.means_suffice and isinstance(method.space, WhitenedSpace):
            return method.space.folded(method.prototypes)
        return None

    @torch.no_grad()
    def ranking(self, features: Tensor) -> Tensor:
        """Scores that rank as the logits do. For cosines, whitening folds into the prototypes and lengths drop out."""
        if self._folded_prototypes is None:
            return self.logits(features)
        prepared = self.method.prepare(self._on_device(features))
        return (prepared - self.method.space.centre) @ self._folded_prototypes.T

    @cached_property
    def _anchors(self) -> Tensor:
        return novelty.anchors(self.method, self.memory.means)

    @cached_property
    def _thresholds_by_class(self) -> Tensor:
        return self.thresholds.by_class(self.memory.counts).to(self.method.device)

    @property
    def has_novelty_scores(self) -> bool:
        """False for a version 1 model, which has just one threshold."""
        return len(self.thresholds.levels) > 1

    @torch.no_grad()
    def novelty(self, features: Tensor) -> Tensor:
        """[rows], from 0 to 1: the least `accept` at which each row is known."""
        if not self.has_novelty_scores:
            raise InputError("a version 1 model has one fixed threshold for 'unknown'; fit it again to choose another")
        similarities = novelty.similarity(self.method, self._on_device(features), self._anchors)
        return novelty.novelty_scores(similarities, self._thresholds_by_class, self.thresholds.levels)

    @torch.no_grad()
    def is_known(self, features: Tensor, accept: float = DEFAULT_ACCEPT) -> Tensor:
        """bool [rows], true for the share `accept` of known classes' rows."""
        if self.has_novelty_scores or accept != DEFAULT_ACCEPT:
            return self.novelty(features) <= accept
        similarities = novelty.similarity(self.method, self._on_device(features), self._anchors)
        return (similarities >= self._thresholds_by_class[:, 0]).any(1)

    @torch.no_grad()
    def generate(self, which: Tensor, count: int) -> Tensor:
        """Synthetic features [classes under the mask, count, D]."""
        if not isinstance(self.method, Augmenting):
            raise InputError(f"method {self.name!r} does not generate features; 'cpaan' does")
        points = torch.stack(list(self.method.generate(self.memory, which, count)))
        return self.method.features(points.flatten(0, 1)).view_as(points).cpu()
