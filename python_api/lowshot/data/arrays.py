"""Checks features as users pass them. Some messages are worded as scikit-learn's own checks require."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array

from lowshot.errors import InputError, InputTypeError

MOST_ROWS = 50_000_000
MOST_DIMENSIONS = 8192
# Squared distances must fit in float32.
LARGEST_VALUE = 1e15


def to_numpy(values: Any) -> Any:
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
        array = check_array(to_numpy(features), dtype=[np.float32, np.float16, np.float64], ensure_all_finite=False)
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
