"""Finds features or images, and their labels, among the arrays of a file. The binary formats share this."""

import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors

from lowshot.data.arrays import check_size, to_numpy
from lowshot.data.labels import as_labels
from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.readers.in_memory import read_array, read_features, stack_vectors
from lowshot.io.readers.pixels import CIFAR_SHAPE, check_stack_shape, read_pixels
from lowshot.io.readers.request import Request
from lowshot.io.text_files import LABEL_NAMES, plain_name

# Each in order of preference. An array with one of the image names may hold features too.
_FEATURE_NAMES = ("features", "all_feats", "all_features", "feats", "embeddings")
_IMAGE_NAMES = ("images", "image_data", "data", "x")
_LABEL_NAMES = (*LABEL_NAMES, "all_labels", "targets", "fine_labels", "y")

# An array past both limits is refused before it is inflated. Real images and labels do not compress so well.
_MAX_UNCHECKED_BYTES = 1 << 28
_MAX_INFLATION = 200

_DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, safetensors.SafetensorError, struct.error, EOFError)
_WRONG_CONTENT = (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError)

Data = TypeVar("Data", bound=ImageSet | Dataset)


@dataclass(frozen=True)
class StoredArray:
    """An array whose shape is known before it is loaded."""

    shape: tuple[int, ...]
    load: Callable[[], Any]


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    """Around a library's reading of `path`: turn whatever it raises at a damaged file into an InputError."""
    path.open("rb").close()  # A missing or forbidden file gets the system's message.
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, *_WRONG_CONTENT) as error:
        cause = str(error).partition("\n")[0][:100]
        raise InputError(f"is damaged, or holds no features in {path.suffix.lower()} format ({cause})") from error


def check_inflation(name: str, shape: tuple[int, ...], dtype: np.dtype, stored_bytes: int) -> None:
    """Refuse an array that is huge only once inflated. Features are exempt, since sparse ones compress that well."""
    size = math.prod(shape) * dtype.itemsize
    could_be_features = len(shape) == 2 and dtype.kind in "biuf"
    if not could_be_features and size > max(_MAX_UNCHECKED_BYTES, _MAX_INFLATION * stored_bytes):
        raise InputError(
            f"{name!r}, of shape {shape}, would inflate from {stored_bytes:,} bytes to {size:,}; "
            "save it without compression if that is meant"
        )


def with_own_labels(data: Data, load: Callable[[], Any], request: Request) -> Data:
    """The data with the labels that `load` gives. A fault in them counts only if they are needed."""
    try:
        return replace(data, labels=as_labels(load(), len(data.items)))
    except InputError:
        if request.needs_own_labels:
            raise
        return data


def _find(names: Sequence[Any], wanted_names: Sequence[str]) -> list[Any]:
    for wanted in wanted_names:
        if found := [name for name in names if plain_name(name) == wanted]:
            return found
    return []


def _read_values(array: StoredArray, may_be_images: bool) -> ImageSet | Dataset:
    if may_be_images and len(array.shape) > 2:
        check_stack_shape(array.shape)
        return read_pixels(array.load())
    check_size(array.shape)
    values = array.load()
    is_cifar = array.shape[1] == math.prod(CIFAR_SHAPE) and str(getattr(values, "dtype", "")).endswith("uint8")
    return read_pixels(values.reshape(-1, *CIFAR_SHAPE)) if may_be_images and is_cifar else read_features(values)


def read_named(names: Sequence[Any], open_array: Callable[[Any], StoredArray], request: Request) -> ImageSet | Dataset:
    """Read a file of named arrays.

    Args:
        names: the names of all its arrays.
        open_array: gives the array with one of those names.
        request: what the caller wants.
    """
    values = _find(names, (*_FEATURE_NAMES, *_IMAGE_NAMES))
    labels = _find(names, _LABEL_NAMES)
    if len(values) != 1 or len(labels) > 1:
        wanted = "labels" if len(values) == 1 else "features"
        raise InputError(f"needs one array called {wanted!r}, but holds {listing(names) or 'nothing'}")
    data = _read_values(open_array(values[0]), plain_name(values[0]) in _IMAGE_NAMES)
    return with_own_labels(data, lambda: open_array(labels[0]).load(), request) if labels else data


def loaded(values: Any) -> StoredArray:
    """An array, tensor or list that is already in memory."""
    is_tensor_list = isinstance(values, (list, tuple)) and len(values) > 0 and getattr(values[0], "ndim", 0) > 0
    array = stack_vectors(values) if is_tensor_list else values
    return StoredArray(tuple(np.shape(array)), lambda: array)


def _labels_of_groups(groups: Mapping[Any, Any]) -> np.ndarray:
    return as_labels(list(groups), len(groups)).repeat([len(members) for members in groups.values()])


def _read_mapping(content: Mapping[Any, Any], request: Request) -> ImageSet | Dataset:
    if "class_dict" in content:  # As miniImageNet's pickles have it: each class's places in one array.
        places = content["class_dict"]
        images = read_pixels(content["image_data"][np.concatenate(list(places.values()))])
        return replace(images, labels=_labels_of_groups(places))
    names = {plain_name(key) for key in content}
    # Alone, "x" may be one of an alphabet's classes.
    if not names or names == {"x", "y"} or names & ({*_FEATURE_NAMES, *_IMAGE_NAMES} - {"x"}):
        return read_named(list(content), lambda name: loaded(content[name]), request)
    groups = [to_numpy(loaded(vectors).load()) for vectors in content.values() if len(vectors)]
    return replace(read_features(np.concatenate(groups)), labels=_labels_of_groups(content))


def read_object(content: Any, request: Request) -> ImageSet | Dataset:
    """Read what a pickle or a .pt file held: named arrays, vectors by label, (features, labels), or features alone."""
    if isinstance(content, Mapping):
        return _read_mapping(content, request)
    if isinstance(content, (tuple, list)) and len(content) == 2 and len(loaded(content[0]).shape) >= 2:
        return with_own_labels(read_array(loaded(content[0]).load(), request), lambda: content[1], request)
    return read_array(loaded(content).load(), request)
