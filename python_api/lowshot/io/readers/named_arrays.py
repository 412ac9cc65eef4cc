"""Finds features or images, and their labels, among the arrays of a file. The binary formats share this."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors

from lowshot.data.arrays import check_size
from lowshot.data.labels import as_labels
from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.readers.in_memory import read_features
from lowshot.io.readers.pixels import check_stack_shape, read_pixels
from lowshot.io.readers.request import Request
from lowshot.io.text_files import LABEL_NAMES, plain_name

# Each in order of preference. An array with one of the image names may hold features too.
_IMAGE_NAMES = ("images", "image_data", "data", "x")
VALUE_NAMES = ("features", "all_feats", "all_features", "feats", "embeddings", *_IMAGE_NAMES)
_LABEL_NAMES = (*LABEL_NAMES, "all_labels", "targets", "fine_labels", "y")
_CIFAR_SHAPE = (3, 32, 32)

# An array past both limits is refused before it is inflated. Real images and labels do not compress so well.
_MAX_UNCHECKED_BYTES = 1 << 28
_MAX_INFLATION = 200

Data = TypeVar("Data", bound=ImageSet | Dataset)


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    """Around a library's reading of `path`: turn whatever it raises at a damaged file into an InputError."""
    path.open("rb").close()  # A missing or forbidden file gets the system's message.
    try:
        yield
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:100]
        raise InputError(f"is damaged, or holds no features in {path.suffix.lower()} format ({cause})") from error


def check_before_inflating(name: str, shape: tuple[int, ...], dtype: np.dtype, stored_bytes: int) -> None:
    """Refuse an array that may be compressed, by its header, if it has the wrong shape or is huge once inflated."""
    if plain_name(name) in _IMAGE_NAMES and len(shape) > 2:
        check_stack_shape(shape)
    elif plain_name(name) in VALUE_NAMES:
        check_size(shape)
    size = math.prod(shape) * dtype.itemsize
    could_be_features = len(shape) == 2 and dtype.kind in "biuf"  # Sparse features do compress that well.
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


def _best_matches(names: Sequence[Any], wanted_names: Sequence[str]) -> list[Any]:
    """Those of `names` that spell the first of `wanted_names` to occur among them."""
    for wanted in wanted_names:
        if found := [name for name in names if plain_name(name) == wanted]:
            return found
    return []


def _read_images_or_features(values: Any) -> ImageSet | Dataset:
    """Images if the array has more than two dimensions or holds CIFAR's flat rows of bytes, and otherwise features."""
    shape = np.shape(values)
    if shape[1:] == (math.prod(_CIFAR_SHAPE),) and str(getattr(values, "dtype", "")).endswith("uint8"):
        return read_pixels(values.reshape(-1, *_CIFAR_SHAPE))
    return read_pixels(values) if len(shape) > 2 else read_features(values)


def read_named(names: Sequence[Any], load: Callable[[Any], Any], request: Request) -> ImageSet | Dataset:
    """Read a file whose arrays have these `names`. `load` gives the array of one name, and is asked for two at most."""
    values = _best_matches(names, VALUE_NAMES)
    labels = _best_matches(names, _LABEL_NAMES)
    if len(values) != 1 or len(labels) > 1:
        wanted = "labels" if len(values) == 1 else "features"
        raise InputError(f"needs one array called {wanted!r}, but holds {listing(names) or 'nothing'}")
    read_values = _read_images_or_features if plain_name(values[0]) in _IMAGE_NAMES else read_features
    data = read_values(load(values[0]))
    return with_own_labels(data, lambda: load(labels[0]), request) if labels else data


def read_safetensors(path: Path, request: Request) -> ImageSet | Dataset:
    """Read the named tensors of a .safetensors file."""
    with explaining_damage(path), safetensors.safe_open(path, "pt") as file:
        return read_named(file.keys(), file.get_tensor, request)
