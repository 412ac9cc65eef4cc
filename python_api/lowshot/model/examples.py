"""The labelled rows that a model keeps, so that it can grow and be corrected without the old files."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lowshot.data.arrays import Features, tensor_of
from lowshot.data.classes import ClassRows

# A model keeps about 32 MB of rows, shared among its classes, but never fewer of a class than the minimum.
MAX_KEPT_VALUES = 1 << 23
MIN_KEPT_PER_CLASS = 5
MAX_KEPT_PER_CLASS = 256
NO_IMAGE = 0
_VALUES_AT_ONCE = 1 << 18


def _column_multipliers(count: int) -> Tensor:
    """Odd numbers that look random, by SplitMix64. Saved models depend on them, so they must never change."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)).view(np.int64))


def row_keys(features: Features) -> Tensor:
    """int64 [rows]: a hash of each row's float32 values."""
    multipliers = _column_multipliers(features.shape[1])
    step = 1 + _VALUES_AT_ONCE // features.shape[1]
    keys = []
    for first in range(0, len(features), step):
        # Adding zero turns -0.0 into 0.0.
        bits = (tensor_of(features[first : first + step]).float() + 0.0).view(torch.int32)
        keys.append((bits * multipliers.to(bits.device)).sum(1))
    return torch.cat(keys).cpu()


def copied_rows(features: Features, chosen: Tensor) -> Tensor:
    """The rows with these numbers, as float32 on the CPU."""
    return ClassRows(features, chosen, torch.tensor([len(chosen)])).rows()


def sample_rows(features: Features, count: int) -> Tensor:
    """At most `count` different rows, chosen by their hash. So a sample of samples is the sample of them all."""
    _, first_places = np.unique(row_keys(features).numpy(), return_index=True)
    return copied_rows(features, torch.from_numpy(first_places[:count]))


@dataclass(frozen=True)
class Examples:
    """Every labelled row that a model has had, in order of arrival. Only some are kept whole.

    Attributes:
        classes: [examples], their class numbers.
        keys: [examples], from `row_keys`.
        image_keys: [examples], the start of the SHA-256 of each one's image, or NO_IMAGE.
        is_kept: bool [examples].
        rows: [kept examples, D], as the user gave them.
    """

    classes: Tensor
    keys: Tensor
    image_keys: Tensor
    is_kept: Tensor
    rows: Features

    @classmethod
    def of(cls, features: Features, classes: np.ndarray, digests: np.ndarray | None = None) -> "Examples":
        """All of these rows, not yet copied. `digests` is uint8 [rows, 32] if they were images."""
        if digests is None:
            image_keys = torch.full((len(classes),), NO_IMAGE)
        else:
            image_keys = torch.from_numpy(digests[:, :8].copy().view("<i8")[:, 0])
        everything = torch.ones(len(classes), dtype=torch.bool)
        return cls(torch.from_numpy(classes).long(), row_keys(features), image_keys, everything, features)

    def __len__(self) -> int:
        return len(self.classes)

    def by_class(self, class_count: int) -> ClassRows:
        """The kept rows."""
        return ClassRows.group(self.rows, self.classes[self.is_kept], class_count)

    def _with_rows(self, is_kept: Tensor) -> "Examples":
        return replace(self, is_kept=is_kept, rows=copied_rows(self.rows, is_kept[self.is_kept].nonzero()[:, 0]))

    def where(self, keep: Tensor) -> "Examples":
        """Only the examples under a mask."""
        if keep.all():
            return self
        rows = self._with_rows(self.is_kept & keep).rows
        return Examples(self.classes[keep], self.keys[keep], self.image_keys[keep], self.is_kept[keep], rows)

    def renumbered(self, numbers: Tensor) -> "Examples":
        """`numbers` is each class's new number, or -1 to drop its examples."""
        classes = numbers[self.classes]
        return replace(self, classes=classes).where(classes >= 0)

    def joined(self, later: "Examples") -> "Examples":
        """These examples, and then others."""
        return Examples(
            classes=torch.cat([self.classes, later.classes]),
            keys=torch.cat([self.keys, later.keys]),
            image_keys=torch.cat([self.image_keys, later.image_keys]),
            is_kept=torch.cat([self.is_kept, later.is_kept]),
            rows=torch.cat([self.rows, tensor_of(later.rows).float().cpu()]),
        )

    def bounded(self) -> "Examples":
        """Keeps a copy of as many rows as the limits allow. Those with the lowest keys stay, whatever their order."""
        counts = self.classes[self.is_kept].bincount()
        caps = torch.arange(MIN_KEPT_PER_CLASS, MAX_KEPT_PER_CLASS + 1)
        distinct, class_counts = counts.unique(return_counts=True)
        totals = (torch.minimum(distinct, caps[:, None]) * class_counts).sum(1)
        affordable = caps[totals * self.rows.shape[1] <= MAX_KEPT_VALUES]
        cap = int(affordable[-1]) if len(affordable) else MIN_KEPT_PER_CLASS

        kept = self.is_kept.nonzero()[:, 0]
        by_key = kept[self.keys[kept].argsort(stable=True)]
        lowest = ClassRows.group(self.rows, self.classes[by_key], len(counts)).first(cap).order
        return self._with_rows(torch.zeros_like(self.is_kept).index_fill_(0, by_key[lowest], True))

    def sources_among(self, others: "Examples", in_same_class: bool = False) -> Tensor:
        """[examples]: the place in `others` of the same image or the same row, or -1."""

        def places(ours: Tensor, theirs: Tensor) -> Tensor:
            if in_same_class:  # Keys are hashes, so a sum is as good as a pair.
                ours, theirs = ours + self.classes, theirs + others.classes
            theirs, order = theirs.sort()
            nearest = torch.searchsorted(theirs, ours).clamp(max=len(theirs) - 1)
            return torch.where(theirs[nearest] == ours, order[nearest], -1)

        by_image = places(self.image_keys, others.image_keys).masked_fill(self.image_keys == NO_IMAGE, -1)
        return by_image.where(by_image >= 0, places(self.keys, others.keys))

    def matches(self, others: "Examples", in_same_class: bool = False) -> Tensor:
        """bool [examples]: whether each is among `others`."""
        return self.sources_among(others, in_same_class) >= 0

    def repeated_images(self) -> Tensor:
        """bool [examples]: whether each is an image that an earlier example of its class has too."""
        _, first_places = np.unique((self.image_keys + self.classes).numpy(), return_index=True)
        is_repeat = self.image_keys != NO_IMAGE
        is_repeat[torch.from_numpy(first_places)] = False
        return is_repeat
