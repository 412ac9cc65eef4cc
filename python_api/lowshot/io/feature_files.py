"""Reads features and labels from the files that users hold. None of the readers can execute a file."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors
import torch

from lowshot.data.arrays import check_size
from lowshot.data.labels import as_labels
from lowshot.errors import InputError
from lowshot.io.pickles import read_pickle
from lowshot.io.text_files import LABEL_NAMES, plain_name, read_label_lines

_FEATURE_NAMES = ("features", "all_feats", "all_features", "feats", "embeddings", "images", "image_data", "data", "x")
_LABEL_NAMES = (*LABEL_NAMES, "all_labels", "targets", "fine_labels", "y")
_DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, safetensors.SafetensorError, EOFError, OSError)
_WRONG_CONTENT = (ValueError, TypeError, KeyError, IndexError, AttributeError, RuntimeError, OverflowError)

Contents = tuple[Any, Any]  # features, and labels or None


class Pixels(NamedTuple):
    """Images, where features might have been."""

    array: np.ndarray


def _by_name(names: Iterable[Any], read: Callable[[Any], Any]) -> Contents:
    names = list(names)
    features, labels = (
        next((found for wanted in known if (found := [name for name in names if plain_name(name) == wanted])), [])
        for known in (_FEATURE_NAMES, _LABEL_NAMES)
    )
    if len(features) != 1 or len(labels) > 1:
        held = ", ".join(map(str, names[:10])) or "nothing"
        raise InputError(f"needs one array called '{'labels' if len(features) == 1 else 'features'}', but holds {held}")
    values = read(features[0])
    if plain_name(features[0]) in _FEATURE_NAMES[-4:] and hasattr(values, "shape"):
        is_cifar = values.shape[1:] == (3072,) and values.dtype == np.uint8
        values = Pixels(np.asarray(values)) if len(values.shape) > 2 or is_cifar else values
    return values, read(labels[0]) if labels else None


def _from_object(content: Any) -> Contents:
    """Named arrays, a dictionary from label to vectors, a pair of features and labels, or features alone."""
    if isinstance(content, Mapping):
        if "class_dict" in content:
            rows = content["class_dict"]
            labels = as_labels(list(rows), len(rows)).repeat([len(places) for places in rows.values()])
            return Pixels(content["image_data"][np.concatenate(list(rows.values()))]), labels
        if (
            not content
            or any(plain_name(key) in _FEATURE_NAMES[:-1] for key in content)
            or set(content) in ({"x", "y"}, {"X", "y"})
        ):
            return _by_name(content, content.__getitem__)
        counts = [len(vectors) for vectors in content.values()]
        rows = np.concatenate([np.stack(list(vectors)) for vectors in content.values() if len(vectors)])
        return rows, as_labels(list(content), len(content)).repeat(counts)
    is_pair = isinstance(content, (tuple, list)) and len(content) == 2 and np.ndim(content[0]) == 2
    return tuple(content) if is_pair else (content, None)


def _read_array(stream: BinaryIO | Any, name: str) -> np.ndarray:
    old = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise InputError(
            f"'{name}' holds pickled objects, which are not loaded; save labels.astype(str) or np.stack(features)"
        )
    if len(shape) == 2:
        check_size(shape)
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def _read_npy(path: Path) -> Contents:
    with path.open("rb") as stream:
        return _read_array(stream, path.stem), None


def _read_npz(path: Path) -> Contents:
    with zipfile.ZipFile(path) as archive:
        names = (member.removesuffix(".npy") for member in archive.namelist())
        return _by_name(names, lambda name: _read_array(archive.open(f"{name}.npy"), name))


def _read_torch(path: Path) -> Contents:
    try:
        return _from_object(torch.load(path, "cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise InputError("is damaged, or holds more than tensors, lists and dictionaries, and is not loaded") from error


def _read_safetensors(path: Path) -> Contents:
    with safetensors.safe_open(path, "pt") as file:
        return _by_name(file.keys(), file.get_tensor)


def _read_hdf5(path: Path) -> Contents:
    import h5py

    def dataset(name: str) -> Any:
        # Links and external storage would read other files than the one named.
        if not isinstance(file.get(name, getlink=True), h5py.HardLink) or file[name].external or file[name].is_virtual:
            raise InputError(f"{name!r} is kept in another file; copy it into this one")
        return file[name]

    def read(name: str) -> np.ndarray:
        rows = int(np.ravel(dataset("count"))[0]) if "count" in file else len(dataset(name))  # the rest is padding
        if not 0 <= rows <= len(dataset(name)):
            raise InputError(f"'count' is {rows}, but {name!r} has {len(file[name])} rows")
        check_size((rows, file[name].shape[-1] if file[name].ndim > 1 else 1))
        return file[name][:rows]

    with h5py.File(path, "r") as file:
        return _by_name(file, read)


def _read_table(path: Path) -> Contents:
    from lowshot.io import tables  # pandas is slow to load

    return (tables.read_parquet if path.suffix.lower() == ".parquet" else tables.read_csv)(path)


_READERS: dict[str, Callable[[Path], Contents]] = {
    ".npz": _read_npz,
    ".npy": _read_npy,
    ".safetensors": _read_safetensors,
    **dict.fromkeys((".pt", ".pth"), _read_torch),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".parquet"), _read_table),
    **dict.fromkeys((".hdf5", ".h5"), _read_hdf5),
    **dict.fromkeys((".plk", ".pkl", ".pickle"), lambda path: _from_object(read_pickle(path))),
}


def read_contents(path: Path) -> Contents:
    path.open("rb").close()  # a missing or forbidden file gets the system's message
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise InputError(f"is not an image, and its name ends in none of .json, {', '.join(_READERS)}")
    try:
        return _READERS[suffix](path)
    except InputError:
        raise
    except (*_DAMAGE, *_WRONG_CONTENT) as error:
        cause = str(error).partition("\n")[0][:100]
        raise InputError(f"is damaged, or holds no features in {suffix} format ({cause})") from error


def read_labels(path: Path) -> Any:
    """An array file, or text with a label on each line."""
    return read_contents(path)[0] if path.suffix.lower() in (".npy", ".pt", ".pth") else read_label_lines(path)
