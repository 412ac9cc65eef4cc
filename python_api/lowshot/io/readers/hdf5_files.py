"""Reads HDF5 files."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.named_arrays import StoredArray, check_inflation, explaining_damage, read_named
from lowshot.io.readers.request import Request


def _stored_here(file: Any, name: str) -> Any:
    """An array of the file. Links and external storage would read other files than the one that was named."""
    import h5py

    if not isinstance(file.get(name, getlink=True), h5py.HardLink) or file[name].external or file[name].is_virtual:
        raise InputError(f"{name!r} is kept in another file; copy it into this one")
    return file[name]


def _open_array(file: Any, name: str) -> StoredArray:
    array = _stored_here(file, name)
    rows = int(np.ravel(_stored_here(file, "count"))[0]) if "count" in file else len(array)
    if not 0 <= rows <= len(array):
        raise InputError(f"'count' is {rows}, but {name!r} has {len(array)} rows")
    shape = (rows, *array.shape[1:])

    def load() -> np.ndarray:
        check_inflation(name, shape, array.dtype, array.id.get_storage_size())
        return array[:rows]

    return StoredArray(shape, load)


def read_hdf5(path: Path, request: Request) -> ImageSet | Dataset:
    """Named arrays. If there is one called `count`, the rows past it are padding."""
    import h5py

    with explaining_damage(path), h5py.File(path, "r") as file:
        return read_named(list(file), partial(_open_array, file), request)
