"""Rows grouped by class, and what a model remembers of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowshot.data.arrays import tensor_of
from lowshot_ext import class_prototypes

LEAST_BASE_ROWS = 10
_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class ClassRows:
    """A selection of feature rows in class order. Selecting further never copies the features."""

    features: np.ndarray
    order: Tensor  # row numbers, class by class
    counts: Tensor
    transform: Callable[[Tensor], Tensor] | None = None  # applied to rows as they are read

    @classmethod
    def group(cls, features: np.ndarray, classes: np.ndarray | Tensor, count: int) -> "ClassRows":
        classes = torch.as_tensor(classes)
        return cls(features, classes.argsort(stable=True), classes.bincount(minlength=count))

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def dimensions(self) -> int:
        return self.features.shape[1]

    @cached_property
    def labels(self) -> Tensor:
        return torch.repeat_interleave(self.counts)

    @cached_property
    def starts(self) -> Tensor:
        return self.counts.cumsum(0) - self.counts

    @property
    def ranks(self) -> Tensor:
        """Each row's place within its class."""
        return torch.arange(len(self.order)) - self.starts[self.labels]

    def where(self, keep: Tensor) -> "ClassRows":
        """The same classes with fewer rows."""
        return replace(self, order=self.order[keep], counts=self.labels[keep].bincount(minlength=len(self)))

    def classes(self, keep: Tensor) -> "ClassRows":
        """Fewer classes, chosen by a mask."""
        return replace(self, order=self.order[keep[self.labels]], counts=self.counts[keep])

    def reordered(self, classes: Tensor) -> "ClassRows":
        """The given classes, numbered in that order."""
        counts = self.counts[classes]
        shifts = (self.starts[classes] - counts.cumsum(0) + counts).repeat_interleave(counts)
        return replace(self, order=self.order[torch.arange(len(shifts)) + shifts], counts=counts)

    def first(self, limit: int | Tensor) -> "ClassRows":
        """At most `limit` rows of each class."""
        return self.where(self.ranks < (limit[self.labels] if isinstance(limit, Tensor) else limit))

    def after(self, limit: Tensor) -> "ClassRows":
        return self.where(self.ranks >= limit[self.labels])

    def shuffled(self, seed: int) -> "ClassRows":
        """A random order within each class."""
        mixed = torch.from_numpy(np.random.default_rng(seed).permutation(len(self.order)))
        return replace(self, order=self.order[mixed[self.labels[mixed].argsort(stable=True)]])

    def rows(self, part: slice | Tensor = slice(None)) -> Tensor:
        rows = tensor_of(self.features[self.order[part].numpy()]).float()
        return self.transform(rows) if self.transform else rows

    def mapped(self, function: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
        """`function` of every row, as [rows, D], with no second copy on the way."""
        result, filled = torch.empty(len(self.order), self.dimensions, device=device), 0
        for rows, _ in self.chunks():
            result[filled : filled + len(rows)] = function(rows.to(device))
            filled += len(rows)
        return result

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows and their classes, a few megabytes at a time."""
        step = 1 + _CHUNK_VALUES // self.dimensions
        for first in range(0, len(self.order), step):
            yield self.rows(slice(first, first + step)), self.labels[first : first + step]

    @cached_property
    def means(self) -> Tensor:
        sums = torch.zeros(len(self), self.dimensions, dtype=torch.float64)
        for rows, labels in self.chunks():
            first, counts = int(labels[0]), (labels - labels[0]).bincount()
            means = class_prototypes(rows, labels - first, len(counts))
            sums[first : first + len(counts)] += means.double() * counts[:, None]
        return (sums / self.counts.clamp(min=1)[:, None]).float()


def find_base_classes(counts: Tensor) -> Tensor:
    """Those with many rows: at least ten, and at least a tenth of what the larger such classes have."""
    candidates = counts[counts >= LEAST_BASE_ROWS]
    typical = candidates.double().quantile(0.75, interpolation="lower").item() if len(candidates) else 0
    return counts >= max(LEAST_BASE_ROWS, typical / 10)


@dataclass(frozen=True)
class ClassMemory:
    """All that a model keeps of its training data. Classes stay in the order of their arrival."""

    means: Tensor
    counts: Tensor
    is_base: Tensor
    example_rows: Tensor  # a few rows of each class, for methods that need more than its mean
    example_counts: Tensor

    @classmethod
    def empty(cls, dimensions: int, is_base: Tensor) -> "ClassMemory":
        nothing = torch.zeros(len(is_base), dtype=torch.int64)
        return cls(torch.zeros(len(is_base), dimensions), nothing, is_base, torch.zeros(0, dimensions), nothing)

    @property
    def examples(self) -> ClassRows:
        return ClassRows(self.example_rows.numpy(), torch.arange(len(self.example_rows)), self.example_counts)

    @property
    def teacher(self) -> "ClassMemory":
        """The memory in which to look for base classes."""
        return self

    def grown(self, new: ClassRows, examples_per_class: int) -> "ClassMemory":
        """With more rows. `new` numbers its classes as this memory does, and may go on past them."""

        def padded(values: Tensor) -> Tensor:
            return torch.cat([values, values.new_zeros(len(new) - len(values), *values.shape[1:])])

        counts = padded(self.counts) + new.counts
        means = padded(self.means).lerp(new.means, (new.counts / counts.clamp(min=1))[:, None])
        added = new.first(examples_per_class - padded(self.example_counts))
        labels = torch.cat([self.examples.labels, added.labels])
        rows = torch.cat([self.example_rows, added.rows()])[labels.argsort(stable=True)]
        return ClassMemory(means, counts, padded(self.is_base), rows, labels.bincount(minlength=len(new)))


@dataclass(frozen=True)
class EpisodeMemory(ClassMemory):
    """An episode's classes. They learn from the base classes, and do not compete with them."""

    base: ClassMemory

    @classmethod
    def of(cls, support: Tensor, base: ClassMemory) -> "EpisodeMemory":
        """From rows [ways, shots, D]."""
        counts = torch.full((len(support),), support.shape[1])
        return cls(support.mean(1), counts, counts < 0, support.flatten(0, 1), counts, base)

    @property
    def teacher(self) -> ClassMemory:
        return self.base
