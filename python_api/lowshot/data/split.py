"""Divides labelled rows into base and novel classes, and into training rows and queries."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassRows, find_base_classes
from lowshot.data.labels import encode_labels
from lowshot.errors import InputError

Labelled = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Split:
    """Base classes come first in every part."""

    names: np.ndarray
    base_count: int
    pool: ClassRows  # what base classes train on, and what shots are drawn from
    queries: ClassRows
    fixed_shots: tuple[ClassRows, ...] = ()  # a benchmark's own draws, one for each trial

    @property
    def is_base(self) -> Tensor:
        return torch.arange(len(self.names)) < self.base_count

    @property
    def description(self) -> dict[str, Any]:
        return {"base_classes": self.base_count, "novel_classes": self.names[self.base_count :].tolist()}

    @cached_property
    def novel_rows(self) -> ClassRows:
        """What N-way episodes draw from: all the novel classes' rows, or those in the test data if that is apart."""
        pool, queries = self.pool.classes(~self.is_base), self.queries.classes(~self.is_base)
        if pool.features is not queries.features:
            return queries
        order = torch.cat([pool.labels, queries.labels]).argsort(stable=True)
        return ClassRows(pool.features, torch.cat([pool.order, queries.order])[order], pool.counts + queries.counts)

    def shots(self, count: int, seed: int, trial: int = 0) -> ClassRows:
        """Rows of the novel classes only. One trial's draw of fewer shots is part of its draw of more."""
        if self.fixed_shots:
            return self.fixed_shots[trial].first(count)
        return self.pool.first(self.pool.counts * ~self.is_base).shuffled(seed + 1 + trial).first(count)


def rows_of(data: Labelled, classes: np.ndarray) -> ClassRows:
    """The rows of the given classes, numbered in that order. A class that the data lacks is empty."""
    names, numbers = encode_labels(data[1])
    place = {name: number for number, name in enumerate(names.tolist())}
    wanted = torch.tensor([place.get(name, len(names)) for name in classes.tolist()])
    return ClassRows.group(data[0], numbers, len(names) + 1).reordered(wanted)


def check_counts(names: np.ndarray, counts: Tensor, needed: Tensor | int, purpose: str) -> None:
    needed = torch.as_tensor(needed).expand_as(counts)
    if len(short := (counts < needed).nonzero()[:, 0]):
        first, others = int(short[0]), f" ({len(short) - 1} more classes are short too)" if len(short) > 1 else ""
        raise InputError(
            f"class {names[first].item()!r} has {int(counts[first])} rows, "
            f"but needs {int(needed[first])} {purpose}{others}"
        )


def _base_mask(labels: np.ndarray, base_classes: np.ndarray | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    names, numbers = encode_labels(labels)
    if base_classes is None:
        is_base = find_base_classes(torch.from_numpy(np.bincount(numbers))).numpy()
        if is_base.all():
            is_base[np.random.default_rng(seed).permutation(len(names))[: max(2, len(names) // 3)]] = False
    else:
        base = set(base_classes.tolist())
        if unknown := base - set(names.tolist()):
            raise InputError(f"base class {min(unknown)!r} is not in the data")
        is_base = np.array([name in base for name in names.tolist()])
    if (~is_base).sum() < 2:
        raise InputError(f"evaluation needs 2 novel classes, but {is_base.sum()} of the {len(names)} are base classes")
    return names, is_base


def check_same_width(data: Labelled, test: Labelled) -> None:
    if data[0].shape[1] != test[0].shape[1]:
        raise InputError(f"the data has {data[0].shape[1]} dimensions, but the test data has {test[0].shape[1]}")


def make_split(
    data: Labelled, base_classes: np.ndarray | None, shots: int, seed: int, test: Labelled | None = None
) -> Split:
    """With no `base_classes`, and no small classes, a third of the classes are novel.

    The queries are a third of each class, or `test` if it has the same classes. If it has other ones, they are novel.
    """
    if test is not None:
        check_same_width(data, test)
        if (data[1].dtype.kind == "U") != (test[1].dtype.kind == "U"):
            raise InputError(
                f"the data's labels are like {data[1][0].item()!r}, but the test data's are like {test[1][0].item()!r}"
            )
        if not np.isin(np.unique(test[1]), np.unique(data[1])).any():
            joined = np.concatenate([data[0], test[0]]), np.concatenate([data[1], test[1]])
            return make_split(joined, np.unique(data[1]) if base_classes is None else base_classes, shots, seed)
    names, is_base = _base_mask(data[1], base_classes, seed)
    order = np.argsort(~is_base, stable=True)
    names, needed = names[order], torch.from_numpy(np.where(is_base[order], 1, shots))
    rows = rows_of(data, names).shuffled(seed)
    if test is None:
        check_counts(names, rows.counts, needed + 1, "to learn from and to test on")
        training = (rows.counts * 2 // 3).maximum(needed)
        return Split(names, int(is_base.sum()), rows.first(training), rows.after(training))
    check_counts(names, rows.counts, needed, "to learn from")
    queries = rows_of(test, names)
    check_counts(names, queries.counts, 1, "in the test data")
    return Split(names, int(is_base.sum()), rows, queries)
