"""The images of backbone training, decoded to one size."""

import math
import os

import numpy as np
import torch
from torch import Tensor

from lowshot.data.labels import encode_labels
from lowshot.errors import InputError, about
from lowshot.images.cache import digest
from lowshot.images.decoding import content, decode
from lowshot.images.preprocessing import Preprocessing
from lowshot.images.workers import attempt_each
from lowshot.io.image_sets import ImageSet

# The share of a machine's memory, or of a GPU's, that decoded images may take.
MEMORY_SHARE = 0.25
_IMAGES_DECODED_TOGETHER = 2048


def host_memory_for_images() -> float:
    """The bytes that this process may fill with images. The machine's training processes share alike."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return MEMORY_SHARE * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _class_by_class(class_numbers: np.ndarray, seed: int, max_per_class: int | None) -> np.ndarray:
    """Image numbers sorted by class, in random order within each."""
    order = np.random.default_rng(seed).permutation(len(class_numbers))
    order = order[class_numbers[order].argsort(stable=True)]
    if max_per_class is None:
        return order
    sorted_classes = class_numbers[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_classes, sorted_classes)
    return order[ranks < max_per_class]


class ImageStore:
    """Images class by class. They are decoded once if they fit in memory, and otherwise whenever they are taken.

    An image's place is its number in this order.

    Args:
        images: labelled images.
        preprocessing: how to decode them.
        seed: decides the order within each class.
        max_per_class: how many of each class to keep, if not all.

    Attributes:
        names: the classes' labels.
        counts: each class's number of readable images.
        pixels: uint8 [images, size, size, 3], or None if they do not fit.
        unreadable: a message for each image that was left out.
        fingerprint: a digest of all the pixels, by which a checkpoint knows its data.
    """

    def __init__(
        self, images: ImageSet, preprocessing: Preprocessing, seed: int, max_per_class: int | None = None
    ) -> None:
        self.images = images
        self.preprocessing = preprocessing
        self.unreadable: list[str] = []
        self.fingerprint = b""
        self.names, class_numbers = encode_labels(np.asarray(images.labels))
        candidates = _class_by_class(class_numbers, seed, max_per_class)
        shape = (len(candidates), preprocessing.size, preprocessing.size, 3)
        pixels = np.empty(shape, np.uint8) if math.prod(shape) <= host_memory_for_images() else None

        readable: list[int] = []
        for first in range(0, len(candidates), _IMAGES_DECODED_TOGETHER):
            group = candidates[first : first + _IMAGES_DECODED_TOGETHER]
            for number, decoded in zip(group, attempt_each(self._decode, group), strict=True):
                if isinstance(decoded, InputError):
                    self.unreadable.append(f"Unreadable: {decoded}")
                    continue
                if pixels is not None:
                    pixels[len(readable)] = decoded
                readable.append(number)
                self.fingerprint = digest(self.fingerprint + decoded.tobytes())
        self.pixels = None if pixels is None else torch.from_numpy(pixels[: len(readable)])
        self.counts = np.bincount(class_numbers[readable], minlength=len(self.names))
        self._image_numbers = np.array(readable, int)

    def __len__(self) -> int:
        return len(self._image_numbers)

    def _decode(self, number: int) -> np.ndarray:
        with about(self.images.items[number]):
            return decode(content(self.images.sources[number]), self.preprocessing)

    def take(self, places: np.ndarray) -> Tensor:
        """Returns the images at `places`, as uint8 [*places.shape, size, size, 3] on the CPU."""
        if self.pixels is not None:
            return torch.from_numpy(self.pixels.numpy()[places])
        images = []
        for decoded in attempt_each(self._decode, self._image_numbers[places.ravel()]):
            if isinstance(decoded, InputError):
                raise decoded
            images.append(decoded)
        return torch.from_numpy(np.stack(images)).unflatten(0, places.shape)
