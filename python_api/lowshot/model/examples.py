"""The rows that a model keeps, so that it can grow and be corrected without the old files."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lowshot.data.arrays import Features, tensor_of
from lowshot.data.classes import ClassRows
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import item_name, listing
from lowshot_ext import prototype_topk

# A model keeps about 32 MB of rows, shared among its classes, but never fewer of a class than the minimum.
MAX_KEPT_VALUES = 1 << 23
MAX_KEPT_ROWS = 1 << 15
MIN_KEPT_PER_CLASS = 5
NO_IMAGE = 0
_VALUES_AT_ONCE = 1 << 18
# Two embeddings of one image differ by less than this share of their length, even in half precision.
_SAME_IMAGE_DISTANCE = 0.02
_PER_EXAMPLE = ("classes", "keys", "image_keys", "is_kept", "is_copy")

Prepare = Callable[[Tensor], Tensor]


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


def warn_of_rows(problem: str, dataset: Dataset, rows: Tensor) -> None:
    """Names the rows under a mask, if there are any."""
    if rows.any():
        names = [item_name(dataset.items[row]) for row in rows.nonzero()[:, 0].tolist()]
        warnings.warn(f"{problem}: {listing(names)}", stacklevel=5)


def class_sums(rows: ClassRows, prepare: Prepare) -> Tensor:
    """[classes, D] of prepared rows. It is float64, so that even a huge row can be subtracted again."""
    sums = torch.zeros(len(rows), rows.dimensions, dtype=torch.float64)
    for chunk, labels in rows.chunks():
        sums.index_add_(0, labels, prepare(chunk).cpu().double())
    return sums


@dataclass(frozen=True)
class Examples:
    """Every row that a model has had, in order of arrival. If they are many, only some are kept whole.

    Attributes:
        classes: [examples], their class numbers. Unlabelled rows all have 0.
        keys: [examples], from `row_keys`.
        image_keys: [examples], the start of the SHA-256 of each one's image, or NO_IMAGE.
        is_kept: bool [examples].
        is_copy: bool [examples], true for a near copy of another example, which then counts for both.
        rows: [kept examples, D], as the user gave them.
        sums: float64 [classes, D], of the prepared rows under `is_summed`; or empty if there are none.
    """

    classes: Tensor
    keys: Tensor
    image_keys: Tensor
    is_kept: Tensor
    is_copy: Tensor
    rows: Features
    sums: Tensor

    @classmethod
    def of(cls, features: Features, classes: np.ndarray | None = None, digests: np.ndarray | None = None) -> "Examples":
        """All of these rows, not yet copied. `digests` is uint8 [rows, 32] if they were images."""
        zeros = torch.zeros(len(features), dtype=torch.int64)
        return cls(
            classes=zeros if classes is None else torch.from_numpy(classes).long(),
            keys=row_keys(features) if len(features) else zeros,
            image_keys=zeros if digests is None else torch.from_numpy(digests[:, :8].copy().view("<i8")[:, 0]),
            is_kept=zeros == 0,
            is_copy=zeros != 0,
            rows=features,
            sums=torch.empty(0, dtype=torch.float64),
        )

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def is_summed(self) -> Tensor:
        """bool [examples], true for those that count only through `sums`."""
        return ~self.is_kept & ~self.is_copy

    @property
    def identities(self) -> Tensor:
        """[examples]: the key of each one's image, or else of its row."""
        return self.image_keys.where(self.image_keys != NO_IMAGE, self.keys)

    def by_class(self, class_count: int) -> ClassRows:
        """The kept rows, in order of arrival."""
        return ClassRows.group(self.rows, self.classes[self.is_kept], class_count)

    def counted(self, class_count: int, seed: int) -> ClassRows:
        """The kept rows that are not copies. They are shuffled by hash, so their order of arrival plays no part."""
        rows = (~self.is_copy[self.is_kept]).nonzero()[:, 0]
        multiplier = int(np.random.default_rng(seed).integers(1 << 62)) | 1
        rows = rows[(self.identities[self.is_kept][rows] * multiplier).argsort(stable=True)]
        return ClassRows.group(self.rows, self.classes[self.is_kept][rows], class_count, rows)

    def _with_sums(self, sums: Tensor) -> "Examples":
        """Rounding leaves a trace of what was subtracted, so a class with no summed row gets zeros."""
        if not self.is_summed.any():
            return replace(self, sums=sums.new_empty(0))
        has_summed_rows = self.classes[self.is_summed].bincount(minlength=len(sums)) > 0
        return replace(self, sums=sums * has_summed_rows[:, None])

    def where(self, keep: Tensor) -> "Examples":
        """Only the examples under a mask, with a copy of their rows. `sums` stays as it is."""
        rows = copied_rows(self.rows, keep[self.is_kept].nonzero()[:, 0])
        return replace(self, rows=rows, **{name: getattr(self, name)[keep] for name in _PER_EXAMPLE})

    def without(self, given: "Examples", prepare: Prepare) -> "Examples":
        """Without the examples that are among `given`. A row that was not kept is subtracted from its class's sum."""
        sources = self.sources_among(given)
        remaining = self.where(sources < 0)
        is_subtracted = (sources >= 0) & self.is_summed
        if not is_subtracted.any():
            return remaining
        gone = ClassRows.group(given.rows, self.classes[is_subtracted], len(self.sums), sources[is_subtracted])
        return remaining._with_sums(self.sums - class_sums(gone, prepare))

    def renumbered(self, numbers: Tensor, count: int) -> "Examples":
        """`numbers` is each class's new number among `count`, or -1 to drop its examples."""
        classes = numbers[self.classes]
        renumbered = replace(self, classes=classes)
        if (classes < 0).any():
            renumbered = renumbered.where(classes >= 0)
        if not len(self.sums):
            return renumbered
        sums = self.sums.new_zeros(count, self.sums.shape[1])
        return renumbered._with_sums(sums.index_add_(0, numbers[numbers >= 0], self.sums[numbers >= 0]))

    def joined(self, later: "Examples") -> "Examples":
        """These examples, and then others that are all kept."""
        rows = torch.cat([self.rows, tensor_of(later.rows).float().cpu()])
        joined = {name: torch.cat([getattr(self, name), getattr(later, name)]) for name in _PER_EXAMPLE}
        return replace(self, rows=rows, **joined)

    def bounded(self, class_count: int, prepare: Prepare) -> "Examples":
        """Keeps a copy of as many rows as the limits allow, and the sums of the others."""
        counts = self.classes[self.is_kept].bincount(minlength=class_count)
        budget = min(MAX_KEPT_ROWS, MAX_KEPT_VALUES // self.rows.shape[1])
        if counts.sum() <= budget:
            return self.where(torch.ones_like(self.is_kept))
        # The largest cap on a class's rows that fits the budget gives the smaller classes all of theirs.
        rising = counts.sort().values
        caps = (budget - (rising.cumsum(0) - rising)) // torch.arange(class_count, 0, -1)
        cap = max(MIN_KEPT_PER_CLASS, int(caps.max()))

        # Copies go first, and then the rows with the highest keys, whatever their order of arrival.
        by_key = self.keys[self.is_kept].argsort(stable=True)
        by_key = by_key[self.is_copy[self.is_kept][by_key].int().argsort(stable=True)]
        ranked = ClassRows.group(self.rows, self.classes[self.is_kept][by_key], class_count, by_key)
        dropped = ranked.where((ranked.ranks >= cap) & ~self.is_copy[self.is_kept][ranked.order])
        sums = class_sums(dropped, prepare) + (self.sums if len(self.sums) else 0)
        staying = ranked.first(cap).order.sort().values
        is_kept = torch.zeros_like(self.is_kept).index_fill_(0, self.is_kept.nonzero()[staying, 0], True)
        return replace(self, is_kept=is_kept, rows=copied_rows(self.rows, staying))._with_sums(sums)

    def sample(self, count: int) -> "Examples":
        """At most `count` different examples, in the order of their hashes. A sample of samples is that of them all."""
        _, first_places = np.unique(self.identities.numpy(), return_index=True)
        chosen = torch.from_numpy(first_places[:count])
        per_example = {name: getattr(self, name)[chosen] for name in _PER_EXAMPLE}
        return replace(self, rows=copied_rows(self.rows, chosen), **per_example)

    def recognising(self, given: "Examples") -> "Examples":
        """Gives image keys to kept rows that came without, where `given` has the image that they were embedded from."""
        is_unknown = (self.image_keys == NO_IMAGE) & self.is_kept
        if not is_unknown.any() or (given.image_keys == NO_IMAGE).all():
            return self
        rows = tensor_of(given.rows).float().cpu()
        distances, nearest = prototype_topk(rows, self.rows[is_unknown[self.is_kept]], 1)
        is_same = distances[:, 0] <= (_SAME_IMAGE_DISTANCE * rows.norm(dim=1)).square()
        is_same &= ~given.matches(self)
        image_keys = self.image_keys.clone()
        image_keys[is_unknown.nonzero()[nearest[is_same, 0], 0]] = given.image_keys[is_same]
        return replace(self, image_keys=image_keys)

    def sources_among(self, others: "Examples", in_same_class: bool = False) -> Tensor:
        """[examples]: the place in `others` of the same image or the same row, or -1."""
        if not len(others):
            return torch.full_like(self.keys, -1)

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

    def first_places(self) -> Tensor:
        """[examples]: the place of the first example of the same class with the same identity."""
        _, firsts, groups = np.unique((self.identities + self.classes).numpy(), return_index=True, return_inverse=True)
        return torch.from_numpy(firsts[groups])

    def repeated_images(self) -> Tensor:
        """bool [examples]: whether each is an image that an earlier example of its class has too."""
        return (self.image_keys != NO_IMAGE) & (self.first_places() != torch.arange(len(self)))
