"""Reads .npy and .npz files, and never the pickled objects that they may hold."""

import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from lowshot.errors import InputError
from lowshot.io.dataset import DIGEST_BYTES, Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.in_memory import read_array
from lowshot.io.readers.named_arrays import StoredArray, check_inflation, explaining_damage, read_named
from lowshot.io.readers.request import Request


def _open_array(name: str, open_stream: Callable[[], IO[bytes]], size: int, stored_size: int) -> StoredArray:
    with open_stream() as stream:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)

    def load() -> np.ndarray:
        if dtype.hasobject:
            raise InputError(
                f"'{name}' holds pickled objects, which are not loaded; save labels.astype(str) or np.stack(features)"
            )
        if math.prod(shape) * dtype.itemsize > size:
            raise InputError(f"is damaged: '{name}' is too short for its shape, {shape}")
        check_inflation(name, shape, dtype, stored_size)
        with open_stream() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    return StoredArray(shape, load)


def _open_member(archive: zipfile.ZipFile, name: str) -> StoredArray:
    member = archive.getinfo(f"{name}.npy")
    return _open_array(name, partial(archive.open, member), member.file_size, member.compress_size)


def load_npy(path: Path) -> np.ndarray:
    """The array in an .npy file."""
    size = path.stat().st_size
    return _open_array(path.stem, lambda: path.open("rb"), size, size).load()


def read_npy(path: Path, request: Request) -> ImageSet | Dataset:
    """Features or images, with no labels."""
    with explaining_damage(path):
        return read_array(load_npy(path), request)


def _with_origin(data: Dataset, archive: zipfile.ZipFile, names: list[str]) -> Dataset:
    """Add what `Dataset.save` writes. Other programs' arrays of these names are passed over, by their shapes."""
    rows = len(data.items)

    def load(name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        array = _open_member(archive, name) if name in names else None
        return array.load() if array is not None and array.shape == shape else None

    origin_text = load("origin", ())
    if origin_text is not None and str(origin_text).startswith("{"):
        data = replace(data, origin=json.loads(str(origin_text)), digests=load("digests", (rows, DIGEST_BYTES)))
    try:
        items = load("items", (rows,))
    except InputError:
        return data
    if items is None or items.dtype.kind not in "Uiu":
        return data
    # Embedded files got their labels from folder names or from a list.
    has_text_labels = items.dtype.kind == "U" and data.labels is not None and data.labels.dtype.kind == "U"
    return replace(data, items=items.tolist(), labels_are_text=has_text_labels)


def read_npz(path: Path, request: Request) -> ImageSet | Dataset:
    """Named arrays, with the file names and origin that `embed` keeps."""
    with explaining_damage(path), zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist()]
        data = read_named(names, partial(_open_member, archive), request)
        return _with_origin(data, archive, names) if isinstance(data, Dataset) else data
