"""What a pickle or a .pt file gets when it names one of numpy's or Python's constructors.

numpy's own constructors can be made to read any memory, so these take their place.
"""

from typing import Any

import numpy as np

from lowshot.errors import InputError


def _plain_dtype(code: str, *_: Any) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufSU":
        raise InputError(f"holds an array of type {dtype}, which is not loaded; save numbers or text")
    return dtype


def _empty_array(*_: Any) -> np.ndarray:
    """The pickle then fills it."""
    return np.empty(0)


def _scalar(dtype: np.dtype, data: bytes | str) -> Any:
    return np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype)[0]


def _from_buffer(buffer: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


def _only_named(*_: Any) -> None:
    """For a class that pickles pass as an argument, and have no reason to call."""
    raise InputError("calls a class that plain data only names, and is not loaded")


STAND_INS: dict[str, Any] = {
    "collections.defaultdict": lambda *_: {},
    "builtins.list": _only_named,
    "builtins.bytes": lambda: b"",
    "numpy.dtype": _plain_dtype,
    "numpy.ndarray": _only_named,
}
for _core in ("numpy.core", "numpy._core"):
    STAND_INS[f"{_core}.multiarray._reconstruct"] = _empty_array
    STAND_INS[f"{_core}.multiarray.scalar"] = _scalar
    STAND_INS[f"{_core}.numeric._frombuffer"] = _from_buffer


def refuse_name(name: str) -> InputError:
    """The error for a file that names any other class or function."""
    return InputError(f"is a pickle that names {name}; only arrays, tensors, lists and dictionaries are loaded")
