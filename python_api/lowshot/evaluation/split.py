"""Divides labelled rows into base and novel classes, and into training rows and queries."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowshot.data.arrays import encode_labels
from lowshot.data.classes import ClassRows, find_base_classes
from lowshot.errors import InputError


@dataclass(frozen=True)
class Split:
    """Base classes come first in every part."""

    names: np.ndarray
    base_count: int
    pool: ClassRows  # what base classes train on, and what shots are drawn from
    queries: ClassRows

    @property
    def is_base(self) -> Tensor:
        return torch.arange(len(self.names)) < self.base_count

    def shots(self, count: int, seed: int) -> ClassRows:
        """Rows of the novel classes only. One seed's draw of fewer shots is part of its draw of more."""
        return self.pool.first(self.pool.counts * ~self.is_base).shuffled(seed).first(count)


def make_split(
    features: np.ndarray, labels: np.ndarray, base_classes: np.ndarray | None, shots: int, seed: int
) -> Split:
    """A third of each class is its queries. With no list, and no small classes, a third of the classes are novel."""
    names, numbers = encode_labels(labels)
    if base_classes is None:
        is_base = find_base_classes(torch.from_numpy(np.bincount(numbers))).numpy()
        if is_base.all():
            is_base[np.random.default_rng(seed).permutation(len(names))[: max(2, len(names) // 3)]] = False
    else:
        if len(unknown := np.setdiff1d(base_classes, names)):
            raise InputError(f"base class {unknown[0].item()!r} is not in the data")
        is_base = np.isin(names, base_classes)
    if (~is_base).sum() < 2:
        raise InputError(f"evaluation needs 2 novel classes, but {is_base.sum()} of the {len(names)} are base classes")

    order = np.argsort(~is_base, stable=True)
    data = ClassRows.group(features, np.argsort(order)[numbers], len(names)).shuffled(seed)
    needed = torch.from_numpy(np.where(is_base[order], 1, shots))
    if len(short := (data.counts <= needed).nonzero()[:, 0]):
        first, others = int(short[0]), f" ({len(short) - 1} more classes are short too)" if len(short) > 1 else ""
        raise InputError(
            f"class {names[order][first].item()!r} has {int(data.counts[first])} rows, "
            f"but needs {int(needed[first])} to learn from and 1 to test on{others}"
        )
    training = (data.counts * 2 // 3).maximum(needed)
    return Split(names[order], int(is_base.sum()), data.first(training), data.after(training))
