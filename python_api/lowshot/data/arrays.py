"""Checks features as users pass them. Some messages are worded as scikit-learn's own checks require."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowshot.errors import InputError, InputTypeError

MAX_ROWS = 50_000_000
MAX_DIMENSIONS = 8192
# Squared distances must fit in float32.
LARGEST_VALUE = 1e15
_FLOAT_TYPES = (np.float32, np.float16, np.float64)
_VALUES_CHECKED_AT_ONCE = 1 << 20

# Features [rows, D] are a numpy array, unless they came as a tensor on a GPU, where they stay.
Features = Any


def to_numpy(values: Any) -> Any:
    """A tensor as a numpy array. Anything else is returned as it is."""
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def tensor_of(array: Features) -> Tensor:
    """Features as a tensor, which shares their memory where torch can."""
    if isinstance(array, Tensor):
        return array
    return torch.from_numpy(np.require(array, requirements=["C", "W", "A"]))


def join_features(first: Features, second: Features) -> Features:
    """The rows of `first` and then those of `second`, on the device of `first`."""
    if isinstance(first, Tensor):
        return torch.cat([first, tensor_of(second).to(first.device)])
    return np.concatenate([first, to_numpy(second)])


def ceil_div(value: Any, divisor: Any) -> Any:
    """Division of whole numbers, or of arrays of them, that rounds up."""
    return (value + divisor - 1) // divisor


def check_size(shape: tuple[int, ...]) -> None:
    """Refuses a shape that is not that of features, or is past the limits."""
    if len(shape) != 2:
        raise InputError(f"features must have shape (rows, dimensions), got {shape}. Reshape your data")
    if shape[1] == 0:
        raise InputError(f"found 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if not (0 < shape[0] <= MAX_ROWS and 0 < shape[1] <= MAX_DIMENSIONS):
        raise InputError(f"features must have 1 to {MAX_ROWS:,} rows of 1 to {MAX_DIMENSIONS} dimensions, got {shape}")


def stays_on_its_device(features: Any) -> bool:
    """Whether these are real numbers on a GPU, which would gain nothing from a trip through numpy."""
    if not isinstance(features, Tensor):
        return False
    return features.is_cuda and features.layout == torch.strided and not features.is_complex()


def _floating_array(features: Any) -> np.ndarray:
    array = to_numpy(features)
    if isinstance(array, np.ndarray) and type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "fiub":
        return array if array.dtype in _FLOAT_TYPES else array.astype(np.float32)

    # scikit-learn takes a second to import, so plain arrays do without it.
    from sklearn.utils import check_array

    return check_array(array, dtype=list(_FLOAT_TYPES), ensure_all_finite=False)


def _check_values(features: Features) -> None:
    step = 1 + _VALUES_CHECKED_AT_ONCE // features.shape[1]
    for first in range(0, len(features), step):
        chunk = tensor_of(features[first : first + step])
        if all(abs(extreme.item()) <= LARGEST_VALUE for extreme in chunk.aminmax()):
            continue
        is_usable = chunk.double().abs() <= LARGEST_VALUE
        row, column = (~is_usable).nonzero()[0].tolist()
        value = chunk[row, column].item()
        problem = "NaN" if math.isnan(value) else "infinite" if math.isinf(value) else f"beyond {LARGEST_VALUE:g}"
        raise InputError(f"feature row {first + row} is {problem} in column {column} (both count from 0)")


def as_features(features: Any) -> Features:
    """Checks features.

    Args:
        features: [rows, D] numbers, as numpy, pandas, torch or nested lists.

    Returns:
        Finite floating-point features. Native float16, float32 and float64 arrays are not copied.
    """
    if hasattr(features, "shape"):
        check_size(tuple(features.shape))
    if stays_on_its_device(features):
        checked = features.detach() if features.is_floating_point() else features.float()
    else:
        try:
            checked = _floating_array(features)
        except (ValueError, TypeError) as error:
            kind = InputTypeError if isinstance(error, TypeError) else InputError
            raise kind(f"features must be a dense table of real numbers: {str(error).splitlines()[0]}") from error
    check_size(tuple(checked.shape))
    _check_values(checked)
    return checked
