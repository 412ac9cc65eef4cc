"""Reads pickles of arrays, lists and dictionaries, and runs nothing that they name."""

import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.errors import InputError


def _plain_dtype(*arguments: Any) -> np.dtype:
    dtype = np.dtype(arguments[0], copy=True)
    if dtype.kind not in "biufSU":
        raise InputError(f"holds an array of type {dtype}, which is not loaded; save numbers or text")
    return dtype


def _from_buffer(buffer: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


# numpy's own constructors can be made to read any memory, so stand-ins take their place.
_ALLOWED: dict[str, Any] = {
    "collections.defaultdict": defaultdict,
    "collections.OrderedDict": OrderedDict,
    "builtins.list": list,
    "__builtin__.list": list,
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
    "numpy.dtype": _plain_dtype,
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": lambda *arguments: np.empty(0),
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(
        data.encode("latin-1") if isinstance(data, str) else data, dtype
    )[0],
    "numpy.core.numeric._frombuffer": _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if full_name not in _ALLOWED:
            raise InputError(f"is a pickle that names {module}.{name}; only arrays, lists and dictionaries are loaded")
        return _ALLOWED[full_name]


def read_pickle(path: Path) -> Any:
    with path.open("rb") as stream:
        return _Unpickler(stream, encoding="latin-1").load()
