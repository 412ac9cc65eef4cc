"""Checks labels as users pass them. Some messages are worded as scikit-learn's own checks require."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from lowshot.data.arrays import to_numpy
from lowshot.errors import InputError

MOST_CLASSES = 100_000


def as_labels(labels: Any, rows: int) -> np.ndarray:
    """One whole number or one string per row."""
    if labels is None:
        raise InputError("labels are missing: this requires y to be passed, but the target y is None")
    # numpy would turn a list's 1 and "1" into the same string.
    array = np.asarray(to_numpy(labels), dtype=object if isinstance(labels, (list, tuple)) else None)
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
