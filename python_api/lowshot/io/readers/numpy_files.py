"""Reads .npy and .npz files, and never the pickled objects that they may hold."""

import json
import math
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from lowshot.errors import InputError
from lowshot.io.dataset import DIGEST_BYTES, Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.in_memory import read_array
from lowshot.io.readers.named_arrays import check_before_inflating, explaining_damage, read_named
from lowshot.io.readers.request import Request


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of the array in an .npy stream, which is left at its start."""
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    stream.seek(0)
    return shape, dtype


def _check_header(name: str, shape: tuple[int, ...], dtype: np.dtype, file_bytes: int) -> None:
    if dtype.hasobject:
        raise InputError(
            f"'{name}' holds pickled objects, which are not loaded; save labels.astype(str) or np.stack(features)"
        )
    if math.prod(shape) * dtype.itemsize > file_bytes:
        raise InputError(f"is damaged: '{name}' is too short for its shape, {shape}")


def _load_member(archive: zipfile.ZipFile, name: str, only_shape: tuple[int, ...] | None = None) -> Any:
    """An array of an .npz file. It is None, and is not loaded, if its shape differs from a given `only_shape`."""
    member = archive.getinfo(f"{name}.npy")
    with archive.open(member) as stream:
        shape, dtype = _read_header(stream)
        if only_shape not in (None, shape):
            return None
        _check_header(name, shape, dtype, member.file_size)
        check_before_inflating(name, shape, dtype, member.compress_size)
        return np.lib.format.read_array(stream, allow_pickle=False)


def load_npy(path: Path) -> np.ndarray:
    """The array in an .npy file."""
    with path.open("rb") as stream:
        _check_header(path.stem, *_read_header(stream), path.stat().st_size)
        return np.lib.format.read_array(stream, allow_pickle=False)


def read_npy(path: Path, request: Request) -> ImageSet | Dataset:
    """Read the features or images in an .npy file, which has no labels."""
    with explaining_damage(path):
        return read_array(load_npy(path), request)


def _add_origin_and_items(data: Dataset, archive: zipfile.ZipFile, names: list[str]) -> Dataset:
    """Add what `Dataset.save` writes. Other programs' arrays of these names are passed over, by their shapes."""
    rows = len(data.items)

    def load(name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        return _load_member(archive, name, shape) if name in names else None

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
    """Read the named arrays of an .npz file, with the file names and origin that `embed` keeps."""
    with explaining_damage(path), zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist()]
        data = read_named(names, partial(_load_member, archive), request)
        return _add_origin_and_items(data, archive, names) if isinstance(data, Dataset) else data
