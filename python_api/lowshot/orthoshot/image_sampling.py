"""Draws each step's images, and puts them where the step reads them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.episodes import distinct_numbers
from lowshot.data.split import check_counts
from lowshot.errors import InputError
from lowshot.orthoshot.image_store import MEMORY_SHARE, ImageStore
from lowshot.orthoshot.recipe import Recipe


class Sampler:
    """Chooses the classes and images of a step, from that step's seed alone.

    Args:
        store: the training images.
        recipe: gives the size of a step, and any caps on what is distinct.
        seed: chooses the classes, if their number is capped.

    Attributes:
        shape: every step's number of classes, and of images of each.
    """

    def __init__(self, store: ImageStore, recipe: Recipe, seed: int) -> None:
        self.store = store
        self.recipe = recipe
        self.classes = np.random.default_rng(seed).permutation(len(store.counts))[: recipe.classes or None]
        self._starts = store.counts.cumsum() - store.counts
        ways = min(recipe.ways, len(self.classes) // recipe.classes_per_way)
        if ways < 2:
            raise InputError(f"training needs {2 * recipe.classes_per_way} classes, but has {len(self.classes)}")
        if recipe.batch:
            self.shape = (recipe.batch, 1)
            needed = recipe.query_images or 1
            purpose = "to train on"
        else:
            self.shape = (ways * recipe.classes_per_way, recipe.shots + recipe.queries)
            needed = (recipe.support_images or recipe.shots) + (recipe.query_images or recipe.queries)
            purpose = "for an episode; lower --shots or --queries"
        check_counts(store.names[self.classes], torch.from_numpy(store.counts[self.classes]), needed, purpose)

    def draw(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a step's classes [shape[0]], and its images' places in the store [*shape]."""
        rng = np.random.default_rng(seed)
        # In a batch, each image has a class drawn for it alone, so classes may repeat.
        classes = rng.choice(self.classes, self.shape[0], replace=bool(self.recipe.batch))
        ranks = self._ranks(rng, self.store.counts[classes])
        return classes, self._starts[classes][:, None] + ranks

    def _ranks(self, rng: np.random.Generator, counts: np.ndarray) -> np.ndarray:
        """Distinct images' numbers within each class."""
        recipe = self.recipe
        if recipe.batch:
            return rng.integers(recipe.query_images or counts, size=len(counts))[:, None]
        if not (recipe.support_images or recipe.query_images):
            return distinct_numbers(rng, counts, recipe.shots + recipe.queries)
        # Support images come from the start of a class and queries from its end, so they never meet.
        support_pool = np.broadcast_to(recipe.support_images or counts - recipe.query_images, counts.shape)
        query_pool = np.broadcast_to(recipe.query_images or counts - recipe.support_images, counts.shape)
        queries = counts[:, None] - 1 - distinct_numbers(rng, query_pool, recipe.queries)
        support = distinct_numbers(rng, support_pool, recipe.shots)
        return np.concatenate([support, queries], 1)


class Drawn(NamedTuple):
    """A step's inputs, on the CPU."""

    classes: Tensor  # [classes]
    places: Tensor  # [classes, images of each]
    pixels: Tensor | None  # uint8 [classes, images of each, size, size, 3], unless the device has all the images


def _has_room_for(pixels: Tensor, device: torch.device) -> bool:
    """Whether all the training images can be kept on `device`."""
    if device.type != "cuda":
        return True
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return pixels.nbytes <= MEMORY_SHARE * free_bytes


class StepInputs:
    """The tensors that every step reads. They stay in place, as a CUDA graph needs, and are filled without waiting.

    All the images are kept on the device if they fit. A step then sends it only their places.

    Args:
        sampler: chooses the images.
        device: where the step runs.

    Attributes:
        classes: [classes]
        pixels: uint8 [classes, images of each, size, size, 3]
    """

    def __init__(self, sampler: Sampler, device: torch.device) -> None:
        self.sampler = sampler
        self.device = device
        store = sampler.store
        size = store.preprocessing.size
        self.classes = torch.zeros(sampler.shape[0], dtype=torch.int64, device=device)
        self.pixels = torch.zeros(*sampler.shape, size, size, 3, dtype=torch.uint8, device=device)
        self._places = torch.zeros(sampler.shape, dtype=torch.int64, device=device)
        self._all_pixels = None
        if store.pixels is not None and _has_room_for(store.pixels, device):
            self._all_pixels = store.pixels.to(device)

    def draw(self, seed: int) -> Drawn:
        """Does the host's part for the step with this `seed`. It uses no GPU, so another thread may run it ahead."""
        classes, places = self.sampler.draw(seed)
        pixels = self.sampler.store.take(places) if self._all_pixels is None else None
        return Drawn(torch.from_numpy(classes), torch.from_numpy(places), pixels)

    def load(self, drawn: Drawn) -> None:
        """Fills `classes` and `pixels` with what `draw` returned."""
        self._send(drawn.classes, self.classes)
        if drawn.pixels is not None:
            self._send(drawn.pixels, self.pixels)
        elif self._all_pixels is not None:
            self._send(drawn.places, self._places)
            torch.index_select(self._all_pixels, 0, self._places.flatten(), out=self.pixels.flatten(0, 1))

    def _send(self, source: Tensor, target: Tensor) -> None:
        # Only a copy from pinned memory never waits. torch does not reuse the pinned block until the copy is done.
        pinned = source.pin_memory() if self.device.type == "cuda" else source
        target.copy_(pinned, non_blocking=True)
