"""Scales pixels of any type and depth to 8 bits."""

import numpy as np

from lowshot.errors import InputError

# Masks and fractions, then the depths that cameras and instruments have.
_USUAL_BITS = (1, 8, 10, 12, 14, 16)
# Resizing and sharpening push floats a little past white, or below black.
_OVERSHOOT = 0.25
# Fractions may overshoot further, since on a scale of 255 such an image would be all black.
_MAX_FRACTION = 2.0


def _is_widened_from_8_bits(values: np.ndarray) -> bool:
    """Whether these are 8-bit values times 256 or 257, as an editor writes a 16-bit file."""
    high_bytes, low_bytes = np.divmod(values, 256)
    return not low_bytes.any() or np.array_equal(low_bytes, high_bytes)


def _white_level(values: np.ndarray, highest: float) -> float:
    """The value that stands for white: that of the smallest usual depth that holds `highest`."""
    if values.dtype.kind == "f":
        highest = 1 if highest <= _MAX_FRACTION else highest / (1 + _OVERSHOOT)
    elif 2**8 <= highest < 2**14 and _is_widened_from_8_bits(values):
        return 2**16 - 1
    for bits in _USUAL_BITS:
        if highest < 2**bits:
            return 2**bits - 1
    return 2.0 ** int(highest).bit_length() - 1


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scales one image by its own values, so that the result does not depend on the images beside it.

    Instruments put 10, 12 or 14 bits into 16 or 32 and seldom say so, which is why the type does not settle the depth.
    NaN is black, and infinity is as bright as the brightest pixel.

    Args:
        values: booleans, integers or floats, of any shape.

    Returns:
        uint8 of the same shape.

    Raises:
        InputError: if the values are not pixels, or go well below zero, where no scale can be told.

    Example:
        >>> to_8_bits(np.array([0, 2047, 4095], np.uint16)).tolist()
        [0, 127, 255]
    """
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "biuf":
        raise InputError(f"holds {values.dtype} values, not pixels")
    lowest = float(values.min())
    highest = float(values.max())
    if not np.isfinite([lowest, highest]).all():
        finite = values[np.isfinite(values)]
        if not finite.size:
            raise InputError("holds only NaN or infinity")
        lowest = float(finite.min())
        highest = float(finite.max())
        values = np.nan_to_num(values, posinf=highest, neginf=0)
    if lowest < -_OVERSHOOT * max(highest, 1):
        raise InputError(f"holds values from {lowest:g} to {highest:g}, but black must be 0; undo any normalisation")
    white = _white_level(values, highest)
    scaled = values.astype(np.float32).clip(0, white) * np.float32(255 / white)
    return np.rint(scaled, out=scaled).astype(np.uint8)
