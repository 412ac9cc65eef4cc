"""Training images, and the episodes drawn from them."""

import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.episodes import distinct_numbers
from lowshot.data.labels import encode_labels
from lowshot.data.split import check_counts
from lowshot.errors import InputError, about
from lowshot.images.cache import digest
from lowshot.images.decoding import Preprocessing, content, decode
from lowshot.images.embedding import attempt_each
from lowshot.io.image_sets import ImageSet
from lowshot.orthoshot.recipe import Recipe

_GROUP = 2048


def memory_for_images() -> int:
    """A quarter of the machine's, shared among its training processes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (4 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class ImageStore:
    """Images class by class. They are decoded once if they fit in memory, and otherwise when they are drawn."""

    def __init__(
        self, images: ImageSet, preprocessing: Preprocessing, seed: int, most_per_class: int | None = None
    ) -> None:
        self.images, self.preprocessing, self.unreadable = images, preprocessing, list[str]()
        self.names, numbers = encode_labels(np.asarray(images.labels))
        order = np.random.default_rng(seed).permutation(len(images))
        order = order[numbers[order].argsort(stable=True)]
        order = order[
            np.arange(len(order)) - np.searchsorted(numbers[order], numbers[order]) < (most_per_class or len(order))
        ]
        shape = (len(order), preprocessing.size, preprocessing.size, 3)
        self.pixels = np.empty(shape, np.uint8) if np.prod(shape) <= memory_for_images() else None
        kept, self.fingerprint = list[int](), b""
        for first in range(0, len(order), _GROUP):
            group = order[first : first + _GROUP]
            for place, pixels in zip(group, attempt_each(self._decode, group), strict=True):
                if isinstance(pixels, InputError):
                    self.unreadable.append(f"Unreadable: {pixels}")
                    continue
                if self.pixels is not None:
                    self.pixels[len(kept)] = pixels
                kept.append(place)
                self.fingerprint = digest(self.fingerprint + pixels.tobytes())
        self.order, self.counts = np.array(kept, int), np.bincount(numbers[kept], minlength=len(self.names))

    def _decode(self, place: int) -> np.ndarray:
        with about(self.images.items[place]):
            return decode(content(self.images.sources[place]), self.preprocessing)

    def take(self, places: np.ndarray) -> Tensor:
        """uint8 [*places.shape, size, size, 3]"""
        if self.pixels is not None:
            return torch.from_numpy(self.pixels[places])
        decoded = list(attempt_each(self._decode, self.order[places.ravel()]))
        for error in (result for result in decoded if isinstance(result, InputError)):
            raise error
        return torch.from_numpy(np.stack(decoded)).unflatten(0, places.shape)


class Drawn(NamedTuple):
    """Classes past `ways` are partners for the task augmentations that join two classes."""

    classes: Tensor
    pixels: Tensor  # uint8 [classes, shots + queries, size, size, 3]


class Sampler:
    """An episode depends on its seed alone."""

    def __init__(self, store: ImageStore, recipe: Recipe, seed: int) -> None:
        self.store, self.recipe = store, recipe
        self.classes = np.random.default_rng(seed).permutation(len(store.counts))[: recipe.classes or None]
        self.sets = 2 if {"blend", "union"} & set(recipe.task) else 1
        self.ways = min(recipe.ways, len(self.classes) // self.sets)
        if self.ways < 2:
            raise InputError(f"training needs {2 * self.sets} classes, but has {len(self.classes)}")
        for name, cap, drawn in (
            ("support", recipe.support_images, recipe.shots),
            ("query", recipe.query_images, recipe.queries),
        ):
            if 0 < cap < drawn:
                raise InputError(f"{name}_images is {cap}, but an episode takes {drawn} from each class")
        needed = (recipe.support_images or recipe.shots) + (recipe.query_images or recipe.queries)
        counts = torch.from_numpy(store.counts[self.classes])
        check_counts(store.names[self.classes], counts, needed, "for an episode; lower --shots or --queries")
        self.starts = store.counts.cumsum() - store.counts

    def places(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        recipe, rng = self.recipe, np.random.default_rng(seed)
        classes = rng.choice(self.classes, self.sets * self.ways, replace=False)
        counts = self.store.counts[classes]
        if recipe.support_images or recipe.query_images:
            # Support images come from the start of a class and queries from its end, so they never meet.
            for_support = np.broadcast_to(recipe.support_images or counts - recipe.query_images, counts.shape)
            for_queries = np.broadcast_to(recipe.query_images or counts - recipe.support_images, counts.shape)
            from_end = counts[:, None] - 1 - distinct_numbers(rng, for_queries, recipe.queries)
            ranks = np.concatenate([distinct_numbers(rng, for_support, recipe.shots), from_end], 1)
        else:
            ranks = distinct_numbers(rng, counts, recipe.shots + recipe.queries)
        return classes, self.starts[classes][:, None] + ranks

    def draw(self, seed: int) -> Drawn:
        classes, places = self.places(seed)
        return Drawn(torch.from_numpy(classes), self.store.take(places))
