"""Reads pickles, and files from `torch.save`, which are pickles too. Nothing that they name is ever run.

numpy's own constructors can be made to read any memory, so a file that names one gets a stand-in.
"""

import io
import pickle
import re
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from lowshot.data.arrays import to_numpy
from lowshot.data.labels import as_labels
from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.in_memory import read_array, read_features, stack_vectors
from lowshot.io.readers.named_arrays import VALUE_NAMES, explaining_damage, read_named, with_own_labels
from lowshot.io.readers.pixels import read_pixels
from lowshot.io.readers.request import Request
from lowshot.io.text_files import plain_name

_REFUSED_NAME = "is a pickle that names {}; only arrays, tensors, lists and dictionaries are loaded"


def _number_or_text_dtype(code: str, *_: Any) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufSU":
        raise InputError(f"holds an array of type {dtype}, which is not loaded; save numbers or text")
    return dtype


def _scalar_from_bytes(dtype: np.dtype, data: bytes | str) -> Any:
    return np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype)[0]


def _array_from_bytes(buffer: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


def _tensor_from_bytes(saved_storage: bytes) -> torch.Tensor:
    """A flat tensor over a pickled tensor's storage, which is itself a small file from `torch.save`."""
    storage = load_torch(io.BytesIO(saved_storage))
    return torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage)


def _tensor_view(flat: torch.Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> torch.Tensor:
    return torch.as_strided(flat, shape, strides, offset)


def _refuse_call(*_: Any) -> None:
    """Stands in for a class that pickles pass as an argument, and have no reason to call."""
    raise InputError("calls a class that plain data only names, and is not loaded")


_STAND_INS: dict[str, Any] = {
    "collections.defaultdict": lambda *_: {},
    "builtins.list": _refuse_call,
    "builtins.bytes": lambda: b"",
    "numpy.dtype": _number_or_text_dtype,
    "numpy.ndarray": _refuse_call,
}
for _core in ("numpy.core", "numpy._core"):
    _STAND_INS[f"{_core}.multiarray._reconstruct"] = lambda *_: np.empty(0)  # The pickle then fills it.
    _STAND_INS[f"{_core}.multiarray.scalar"] = _scalar_from_bytes
    _STAND_INS[f"{_core}.numeric._frombuffer"] = _array_from_bytes

_ALLOWED_IN_PICKLES: dict[str, Any] = {
    **_STAND_INS,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "torch.storage._load_from_bytes": _tensor_from_bytes,
    "torch._utils._rebuild_tensor_v2": _tensor_view,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}

# torch fills in an object only if its type is allowed. No pickle can spell these names, so none can call the types.
_FILLED_TYPES: set[type] = {np.ndarray, *(type(np.dtype(code)) for code in "?bhilqBHILQefdSU")}
_ALLOWED_IN_TORCH_FILES: list[Any] = [
    *((stand_in, name) for name, stand_in in _STAND_INS.items()),
    *((kind, f"\n{kind.__name__}") for kind in _FILLED_TYPES),
]
# torch has one list of allowed names for all threads.
_TORCH_LOCK = threading.Lock()


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("__builtin__.", "builtins.")
        if full_name not in _ALLOWED_IN_PICKLES:
            raise InputError(_REFUSED_NAME.format(full_name))
        return _ALLOWED_IN_PICKLES[full_name]


def load_torch(file: Path | BinaryIO) -> Any:
    """The tensors, numpy arrays, lists and dictionaries in a file from `torch.save`, on the CPU."""
    try:
        with _TORCH_LOCK, torch.serialization.safe_globals(_ALLOWED_IN_TORCH_FILES):
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(_REFUSED_NAME.format(named[1])) from error
        raise InputError(
            "is damaged, or was not written by torch.save with its default pickle protocol, and is not loaded"
        ) from error


def _stacked(values: Any) -> Any:
    """A list of arrays or tensors as one. Anything else is returned as it is."""
    holds_arrays = isinstance(values, (list, tuple)) and len(values) > 0 and getattr(values[0], "ndim", 0) > 0
    return stack_vectors(values) if holds_arrays else values


def _labels_of_groups(groups: Mapping[Any, Any]) -> np.ndarray:
    """Each key of `groups`, repeated for each of its members."""
    return as_labels(list(groups), len(groups)).repeat([len(members) for members in groups.values()])


def _read_mapping(content: Mapping[Any, Any], request: Request) -> ImageSet | Dataset:
    if "class_dict" in content:  # As miniImageNet's pickles have it: each class's places in one array.
        places = content["class_dict"]
        images = read_pixels(content["image_data"][np.concatenate(list(places.values()))])
        return replace(images, labels=_labels_of_groups(places))
    names = {plain_name(key) for key in content}
    # Alone, "x" may be one of an alphabet's classes.
    if not names or names == {"x", "y"} or names & (set(VALUE_NAMES) - {"x"}):
        return read_named(list(content), lambda name: _stacked(content[name]), request)
    groups = [to_numpy(_stacked(vectors)) for vectors in content.values() if len(vectors)]
    return replace(read_features(np.concatenate(groups)), labels=_labels_of_groups(content))


def _read_content(content: Any, request: Request) -> ImageSet | Dataset:
    """Read what a file held: named arrays, vectors by label, (features, labels), or features alone."""
    if isinstance(content, Mapping):
        return _read_mapping(content, request)
    if isinstance(content, (tuple, list)) and len(content) == 2 and np.ndim(values := _stacked(content[0])) >= 2:
        return with_own_labels(read_array(values, request), lambda: content[1], request)
    return read_array(_stacked(content), request)


def read_pickle(path: Path, request: Request) -> ImageSet | Dataset:
    """Read the features or images in a pickle."""
    with explaining_damage(path), path.open("rb") as stream:
        return _read_content(_DataUnpickler(stream, encoding="latin-1").load(), request)


def read_torch(path: Path, request: Request) -> ImageSet | Dataset:
    """Read the features or images in a file from `torch.save`."""
    with explaining_damage(path):
        return _read_content(load_torch(path), request)
