"""Reads HDF5 files."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.named_arrays import check_before_inflating, explaining_damage, read_named
from lowshot.io.readers.request import Request


def _local_array(file: Any, name: str) -> Any:
    """The array of this name. A link or external storage is refused, since it would read another file."""
    import h5py

    if not isinstance(file.get(name, getlink=True), h5py.HardLink) or file[name].external or file[name].is_virtual:
        raise InputError(f"{name!r} is kept in another file; copy it into this one")
    return file[name]


def _load_array(file: Any, name: str) -> np.ndarray:
    array = _local_array(file, name)
    rows = int(np.ravel(_local_array(file, "count"))[0]) if "count" in file else len(array)
    if not 0 <= rows <= len(array):
        raise InputError(f"'count' is {rows}, but {name!r} has {len(array)} rows")
    check_before_inflating(name, (rows, *array.shape[1:]), array.dtype, array.id.get_storage_size())
    return array[:rows]


def read_hdf5(path: Path, request: Request) -> ImageSet | Dataset:
    """Read the named arrays of an HDF5 file. If there is one called `count`, the rows past it are padding."""
    import h5py

    with explaining_damage(path), h5py.File(path, "r") as file:
        return read_named(list(file), partial(_load_array, file), request)
