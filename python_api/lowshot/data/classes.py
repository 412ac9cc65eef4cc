"""Rows grouped by class, and what a method remembers of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowshot.data.arrays import Features, tensor_of
from lowshot_ext import class_prototypes

MIN_BASE_ROWS = 10
_CHUNK_VALUES = 1 << 20
# Version 1 checkpoints of CP-AAN hold a hash of the class means, whose last bits depend on this.
_CHUNK_VALUES_FOR_MEANS = 1 << 22


@dataclass(frozen=True)
class ClassRows:
    """A selection of feature rows in class order. Selecting further never copies the features.

    Attributes:
        features: [N, D], all the rows that could be selected.
        order: the selected rows' numbers in `features`, class by class.
        counts: [classes], how many rows each class has.
        transform: what is applied to rows as they are read.
        statistics: what has been computed from these very rows, so that several methods can share it.
    """

    features: Features
    order: Tensor
    counts: Tensor
    transform: Callable[[Tensor], Tensor] | None = None
    statistics: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def group(
        cls, features: Features, classes: np.ndarray | Tensor, count: int, rows: Tensor | None = None
    ) -> "ClassRows":
        """Groups all the rows of some features by class.

        Args:
            features: [N, D].
            classes: [N], each row's class number; or that of each of `rows`.
            count: the number of classes, some of which may have no row.
            rows: the numbers of the rows to select, in the order that they keep within a class. By default all.

        Returns:
            The selection.
        """
        classes = torch.as_tensor(classes)
        order = classes.argsort(stable=True)
        return cls(features, order if rows is None else rows[order], classes.bincount(minlength=count))

    def __len__(self) -> int:
        """The number of classes."""
        return len(self.counts)

    @property
    def dimensions(self) -> int:
        """D, the length of a row."""
        return self.features.shape[1]

    @cached_property
    def labels(self) -> Tensor:
        """[rows]: each selected row's class number."""
        return torch.repeat_interleave(self.counts)

    @cached_property
    def starts(self) -> Tensor:
        """[classes]: where each class's rows start."""
        return self.counts.cumsum(0) - self.counts

    @property
    def ranks(self) -> Tensor:
        """[rows]: each row's place within its class."""
        return torch.arange(len(self.order)) - self.starts[self.labels]

    def where(self, keep: Tensor) -> "ClassRows":
        """Selects some of the rows, and keeps every class.

        Args:
            keep: bool [rows].

        Returns:
            A new selection.
        """
        return replace(self, order=self.order[keep], counts=self.labels[keep].bincount(minlength=len(self)))

    def classes(self, keep: Tensor) -> "ClassRows":
        """Selects some of the classes, with all their rows.

        Args:
            keep: bool [classes].

        Returns:
            A new selection.
        """
        return replace(self, order=self.order[keep[self.labels]], counts=self.counts[keep])

    def reordered(self, classes: Tensor) -> "ClassRows":
        """Selects some of the classes, and numbers them from 0 in the order given.

        Args:
            classes: the class numbers to keep, in their new order.

        Returns:
            A new selection.
        """
        counts = self.counts[classes]
        new_starts = counts.cumsum(0) - counts
        shifts = (self.starts[classes] - new_starts).repeat_interleave(counts)
        return replace(self, order=self.order[torch.arange(len(shifts)) + shifts], counts=counts)

    def first(self, limit: int | Tensor) -> "ClassRows":
        """Selects the first rows of each class.

        Args:
            limit: the most to keep, for all classes alike or as [classes].

        Returns:
            A new selection.
        """
        return self.where(self.ranks < (limit[self.labels] if isinstance(limit, Tensor) else limit))

    def after(self, limit: Tensor) -> "ClassRows":
        """Selects the rows that `first` leaves out.

        Args:
            limit: [classes], how many to skip.

        Returns:
            A new selection.
        """
        return self.where(self.ranks >= limit[self.labels])

    def shuffled(self, seed: int) -> "ClassRows":
        """Puts the rows of each class in a random order.

        Args:
            seed: what decides the order.

        Returns:
            A new selection.
        """
        mixed = torch.from_numpy(np.random.default_rng(seed).permutation(len(self.order)))
        by_class = self.labels[mixed].argsort(stable=True)
        return replace(self, order=self.order[mixed[by_class]])

    def _read_rows(self, part: slice | Tensor) -> Tensor:
        """Some of the selected rows, through `transform`, as float32 on the features' own device."""
        places = self.order[part]
        if isinstance(self.features, Tensor):
            rows = self.features.index_select(0, places.to(self.features.device)).float()
        else:
            rows = tensor_of(self.features[places.numpy()]).float()
        return self.transform(rows) if self.transform else rows

    def rows(self, part: slice | Tensor = slice(None)) -> Tensor:
        """Reads rows, through `transform`.

        Args:
            part: which of the selected rows; by default all.

        Returns:
            Float32 [rows, D] on the CPU.
        """
        return self._read_rows(part).cpu()

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields rows on the features' own device, with their classes on the CPU, a few megabytes at a time."""
        return self._chunks_of_size(_CHUNK_VALUES)

    def _chunks_of_size(self, values: int) -> Iterator[tuple[Tensor, Tensor]]:
        step = 1 + values // self.dimensions
        for first in range(0, len(self.order), step):
            part = slice(first, first + step)
            yield self._read_rows(part), self.labels[part]

    def mapped(self, function: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
        """Applies a function to every row, with no second copy on the way.

        Args:
            function: from [n, D] to [n, D].
            device: where to apply it, and to keep the result.

        Returns:
            [rows, D].
        """
        result = torch.empty(len(self.order), self.dimensions, device=device)
        filled = 0
        for rows, _ in self.chunks():
            result[filled : filled + len(rows)] = function(rows.to(device))
            filled += len(rows)
        return result

    @cached_property
    def means(self) -> Tensor:
        """The mean row of each class, [classes, D] on the CPU. A class with no rows has zeros."""
        sums = torch.zeros(len(self), self.dimensions, dtype=torch.float64)
        for rows, labels in self._chunks_of_size(_CHUNK_VALUES_FOR_MEANS):
            first = int(labels[0])
            counts = (labels - first).bincount()
            means = class_prototypes(rows, (labels - first).to(rows.device), len(counts)).cpu()
            sums[first : first + len(counts)] += means.double() * counts[:, None]
        return (sums / self.counts.clamp(min=1)[:, None]).float()


def find_base_classes(counts: Tensor) -> Tensor:
    """A mask of the classes with many rows: at least ten, and at least a tenth of what the larger such classes have."""
    candidates = counts[counts >= MIN_BASE_ROWS]
    typical = candidates.double().quantile(0.75, interpolation="lower").item() if len(candidates) else 0
    return counts >= max(MIN_BASE_ROWS, typical / 10)


@dataclass(frozen=True)
class ClassMemory:
    """What a method scores classes from. Its rows have been through the method's `prepare`.

    Attributes:
        means: [classes, D].
        counts: [classes], the rows behind each mean.
        is_base: bool [classes], those that the method was fitted to.
        example_rows: [examples, D], a few rows of each class, for methods that need more than its mean.
        example_counts: [classes], how many of those each class has.
    """

    means: Tensor
    counts: Tensor
    is_base: Tensor
    example_rows: Tensor
    example_counts: Tensor

    @classmethod
    def empty(cls, dimensions: int, is_base: Tensor) -> "ClassMemory":
        """Makes the memory of classes that have no rows yet.

        Args:
            dimensions: D.
            is_base: bool [classes].

        Returns:
            A memory to grow.
        """
        nothing = torch.zeros(len(is_base), dtype=torch.int64)
        return cls(torch.zeros(len(is_base), dimensions), nothing, is_base, torch.zeros(0, dimensions), nothing)

    @property
    def examples(self) -> ClassRows:
        """The `example_rows`, grouped by class."""
        return ClassRows(self.example_rows.numpy(), torch.arange(len(self.example_rows)), self.example_counts)

    @property
    def teacher(self) -> "ClassMemory":
        """The memory that holds the base classes. It is this one, except in an episode."""
        return self

    def grown(self, new: ClassRows, examples_per_class: int) -> "ClassMemory":
        """Adds rows to the classes' means, counts and examples.

        Args:
            new: prepared rows. Their classes are numbered as here, and may go on past the last.
            examples_per_class: a class's examples are filled up to so many.

        Returns:
            A new memory.
        """

        def padded(values: Tensor) -> Tensor:
            return torch.cat([values, values.new_zeros(len(new) - len(values), *values.shape[1:])])

        counts = padded(self.counts) + new.counts
        means = padded(self.means).lerp(new.means, (new.counts / counts.clamp(min=1))[:, None])
        added = new.first(examples_per_class - padded(self.example_counts))
        labels = torch.cat([self.examples.labels, added.labels])
        rows = torch.cat([self.example_rows, added.rows()])[labels.argsort(stable=True)]
        return ClassMemory(means, counts, padded(self.is_base), rows, labels.bincount(minlength=len(new)))

    def without(self, gone: ClassRows) -> "ClassMemory":
        """Takes rows out of the means and counts. The examples stay as they were.

        Args:
            gone: prepared rows that the classes had.

        Returns:
            A new memory.
        """
        counts = self.counts - gone.counts
        # Taking k rows of mean g from n rows of mean m leaves the mean m + k / (n - k) * (m - g).
        gone_per_row_left = gone.counts / counts.clamp(min=1)
        return replace(self, means=self.means + gone_per_row_left[:, None] * (self.means - gone.means), counts=counts)

    def with_examples(self, examples: ClassRows) -> "ClassMemory":
        """Replaces the examples.

        Args:
            examples: prepared rows of the same classes.

        Returns:
            A new memory.
        """
        return replace(self, example_rows=examples.rows(), example_counts=examples.counts)

    def renumbered(self, numbers: Tensor, count: int) -> "ClassMemory":
        """Reorders, merges or drops classes.

        Args:
            numbers: [classes], each one's new number, or -1 to drop it.
            count: the new number of classes. One that gets no old class is empty.

        Returns:
            A new memory.
        """
        is_kept = numbers >= 0

        def summed_by_new_class(values: Tensor) -> Tensor:
            return values.new_zeros(count, *values.shape[1:]).index_add(0, numbers[is_kept], values[is_kept])

        counts = summed_by_new_class(self.counts)
        # A merged class's mean is that of its parts' means, weighted by their counts.
        weights = self.counts / counts[numbers].clamp(min=1)
        example_classes = numbers[self.examples.labels]
        order = example_classes.argsort(stable=True)
        return ClassMemory(
            means=summed_by_new_class(self.means * weights[:, None]),
            counts=counts,
            is_base=summed_by_new_class(self.is_base.long()) > 0,
            example_rows=self.example_rows[order[example_classes[order] >= 0]],
            example_counts=summed_by_new_class(self.example_counts),
        )


@dataclass(frozen=True)
class EpisodeMemory(ClassMemory):
    """An episode's classes. They learn from the base classes, and do not compete with them."""

    base: ClassMemory

    @classmethod
    def of(cls, support: Tensor, base: ClassMemory) -> "EpisodeMemory":
        """Makes an episode's memory from its support rows.

        Args:
            support: prepared rows [ways, shots, D].
            base: the base classes' memory.
        """
        ways, shots, _ = support.shape
        counts = torch.full((ways,), shots)
        is_base = torch.zeros(ways, dtype=torch.bool)
        return cls(support.mean(1), counts, is_base, support.flatten(0, 1), counts, base)

    @property
    def teacher(self) -> ClassMemory:
        """The memory that holds the base classes, none of which is in the episode."""
        return self.base
