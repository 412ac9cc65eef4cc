"""Reads features or images that are already in memory."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowshot.data.arrays import as_features
from lowshot.errors import InputError, about
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.pixels import as_stack, is_one_photo, read_pixels
from lowshot.io.readers.request import Request

_BYTES = (bytes, bytearray, memoryview)


def read_features(features: Any) -> Dataset:
    """Features [rows, dimensions], with the rows' numbers as their items."""
    checked = as_features(features)
    return Dataset(checked, None, range(len(checked)))


def stack_vectors(vectors: Sequence[Any]) -> Any:
    """One array, or one tensor, [rows, dimensions] from a vector for each row."""
    for row, vector in enumerate(vectors):
        if np.shape(vector) != np.shape(vectors[0]):
            raise InputError(f"feature row {row} has shape {tuple(np.shape(vector))}, unlike the first row")
    if all(isinstance(vector, torch.Tensor) for vector in vectors):
        return torch.stack(list(vectors))
    return np.stack(vectors)


def _is_pil_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # Whoever holds one has imported Pillow.
    return pillow is not None and isinstance(value, pillow.Image)


def _is_image(value: Any) -> bool:
    """Whether an item of a list is an image, and not a row of features."""
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.ndim == 3 or (value.ndim == 2 and min(value.shape) > 1)
    return isinstance(value, (str, os.PathLike, *_BYTES)) or _is_pil_image(value)


def _as_source(image: Any) -> Any:
    if not _is_image(image):
        raise InputError(f"must be a path, bytes, a PIL image or an array of pixels, got {type(image).__name__}")
    if isinstance(image, (str, os.PathLike)):
        return Path(image)
    if isinstance(image, _BYTES):
        return bytes(image)
    return image if _is_pil_image(image) else as_stack(image[None])[0]


def _read_images(images: Sequence[Any]) -> ImageSet:
    sources = []
    items = []
    for place, image in enumerate(images):
        with about(f"image {place}"):
            sources.append(_as_source(image))
        items.append(str(image) if isinstance(sources[-1], Path) else place)
    return ImageSet(sources, items, None)


def read_array(array: Any, request: Request) -> ImageSet | Dataset:
    """Features, or images if the shape and type say so. A 3-D array of floats is more likely features gone wrong."""
    shape = tuple(getattr(array, "shape", ()))
    is_unsigned = "uint" in str(getattr(array, "dtype", ""))
    if not (len(shape) == 4 or is_one_photo(shape) or (len(shape) == 3 and is_unsigned)):
        return read_features(array)
    could_be_channels_first = isinstance(array, torch.Tensor) and len(shape) == 3 and shape[0] == 3
    if could_be_channels_first and not is_one_photo(shape) and np.shape(request.labels) != (3,):
        raise InputError(
            f"a tensor of shape {shape} could be one colour image or three grey ones; give x[None] or x[:, None]"
        )
    return read_pixels(array)


def read_in_memory(source: Any, request: Request) -> ImageSet | Dataset:
    """An array or tensor; one image; or a list, Series or iterator of images or of feature vectors."""
    if isinstance(source, _BYTES) or _is_pil_image(source):
        return _read_images([source])
    holds_objects = getattr(source, "ndim", 0) == 1 and getattr(source.dtype, "kind", "") in ("O", "U", "T")
    if not (holds_objects or isinstance(source, (Sequence, Iterator))):
        return read_array(source, request)
    items = list(source)
    if items and _is_image(items[0]):
        return _read_images(items)
    if items and getattr(items[0], "ndim", 0) == 1:
        return read_features(stack_vectors(items))
    return read_features(items)
