"""Checks features and labels as users pass them. Some messages are worded as scikit-learn's own checks require."""

import warnings
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array

from lowshot.errors import InputError, InputTypeError

MOST_ROWS = 50_000_000
MOST_DIMENSIONS = 8192
MOST_CLASSES = 100_000
# Squared distances must fit in float32.
LARGEST_VALUE = 1e15


def _numpy(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def check_size(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise InputError(f"features must have shape (rows, dimensions), got {shape}. Reshape your data")
    if shape[1] == 0:
        raise InputError(f"found 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if not (0 < shape[0] <= MOST_ROWS and 0 < shape[1] <= MOST_DIMENSIONS):
        raise InputError(
            f"features must have 1 to {MOST_ROWS:,} rows of 1 to {MOST_DIMENSIONS} dimensions, got {shape}"
        )


def as_features(features: Any) -> np.ndarray:
    """A finite 2-D floating array. Native float16, float32 and float64 arrays are not copied."""
    if hasattr(features, "shape"):
        check_size(tuple(features.shape))
    try:
        array = check_array(_numpy(features), dtype=[np.float32, np.float16, np.float64], ensure_all_finite=False)
    except (ValueError, TypeError) as error:
        kind = InputTypeError if isinstance(error, TypeError) else InputError
        raise kind(f"features must be a dense table of real numbers: {str(error).splitlines()[0]}") from error
    check_size(array.shape)
    step = 1 + (1 << 20) // array.shape[1]
    for first in range(0, len(array), step):
        chunk = tensor_of(array[first : first + step])
        if not all(abs(extreme.item()) <= LARGEST_VALUE for extreme in chunk.aminmax()):
            row, column = (~(chunk.double().abs() <= LARGEST_VALUE)).nonzero()[0].tolist()
            value = chunk[row, column].item()
            problem = "NaN" if value != value else "infinite" if np.isinf(value) else f"beyond {LARGEST_VALUE:g}"
            raise InputError(f"feature row {first + row} is {problem} in column {column} (both count from 0)")
    return array


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory where torch can."""
    return torch.from_numpy(np.require(array, requirements=["C", "W", "A"]))


def as_labels(labels: Any, rows: int) -> np.ndarray:
    """One whole number or one string per row."""
    if labels is None:
        raise InputError("labels are missing: this requires y to be passed, but the target y is None")
    # numpy would turn a list's 1 and "1" into the same string.
    array = np.asarray(_numpy(labels), dtype=object if isinstance(labels, (list, tuple)) else None)
    if array.ndim == 2 and array.shape[1] == 1:
        warnings.warn("A column-vector y was passed when a 1d array was expected", DataConversionWarning, stacklevel=2)
        array = array[:, 0]
    if array.shape != (rows,):
        raise InputError(f"labels must have one entry for each of the {rows} feature rows, got shape {array.shape}")
    if array.dtype.kind in "OT":
        items = array.tolist()
        kinds = [isinstance(item, (str, bytes)) for item in items]
        for row, item in enumerate(items):
            if kinds[row] != kinds[0] or not np.isscalar(item):
                raise InputError(f"labels must be all text or all numbers, but row {row} holds {item!r}")
        array = np.array(items)
    if array.dtype.kind == "S":
        try:
            array = np.char.decode(array, "utf-8")
        except UnicodeDecodeError as error:
            raise InputError("labels are bytes, but not UTF-8") from error
    if array.dtype.kind not in "Uiubf":
        raise InputError(f"labels must be text or whole numbers, got {array.dtype}")
    if array.dtype.kind == "f" and (bad := np.flatnonzero(~np.isfinite(array) | (array != np.floor(array)))).size:
        raise InputError(f"labels must be classes, not continuous values, but row {bad[0]} holds {array[bad[0]]}")
    return array


def encode_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted class names, and each row's place among them."""
    names = np.unique(labels)
    if len(names) > MOST_CLASSES:
        raise InputError(f"labels name {len(names):,} classes; the limit is {MOST_CLASSES:,}")
    return names, np.searchsorted(names, labels)
