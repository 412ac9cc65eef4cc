"""Scales deep pixels to 8 bits, and chooses the white level: the value that becomes 255.

Pixels are deep if they are floats, or integers of more than 8 bits. Instruments put 10, 11 or 12 bits into 16 and
seldom say so, so the white level has to come from the values and not from their type.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowshot.errors import InputError

# These are the depths of masks and of cameras. A level that images share may have any of them.
_SHARED_DEPTHS = (1, 8, 9, 10, 11, 12, 13, 14, 16)
# An image that is scaled alone has fewer, so that its brightness less often changes its depth.
_SINGLE_IMAGE_DEPTHS = (1, 8, 10, 12, 14, 16)
# Resizing and sharpening push floats past white, or below black, by up to this share of white.
_OVERSHOOT = 0.25
# Floats up to this value are fractions of white, since on a scale of 255 they would all be black.
_MAX_FRACTION = 2.0
# This share of an image's pixels may be far above white, as highlights are in any photo.
_HIGHLIGHT_SHARE = 0.01


class Brightness(NamedTuple):
    """What the choice of a white level needs to know about one deep image.

    Attributes:
        peak: the highest value, leaving out hot pixels.
        percentile_99: the value that only the brightest hundredth of the pixels exceed.
        holds_fractions: whether the values are floats from 0 to about 1, which need no white level.
        is_widened: whether they are 8-bit values that an editor saved in 16 bits.
    """

    peak: float
    percentile_99: float
    holds_fractions: bool
    is_widened: bool


def _checked_values(values: np.ndarray) -> np.ndarray:
    """Returns finite values, in which NaN is black and infinity is as bright as the brightest pixel."""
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
    return values


def _is_widened_from_8_bits(values: np.ndarray) -> bool:
    """Whether these integers are 8-bit values times 256 or 257, as an editor writes a 16-bit file."""
    high_bytes, low_bytes = np.divmod(values, 256)
    return not low_bytes.any() or np.array_equal(low_bytes, high_bytes)


def _smallest_level_holding(value: float, depths: Sequence[int]) -> float:
    """Returns 2 ** bits - 1 for the first of `depths` that holds the value, or else for as many bits as it needs."""
    bits = next((bits for bits in depths if value < 2**bits), int(value).bit_length())
    return 2.0**bits - 1


def _single_image_level(values: np.ndarray) -> float:
    """Returns the white level of an image that is scaled alone. Saved models depend on it, so it must not change."""
    highest = float(values.max())
    if values.dtype.kind == "f":
        highest = 1 if highest <= _MAX_FRACTION else highest / (1 + _OVERSHOOT)
    elif 2**8 <= highest < 2**14 and _is_widened_from_8_bits(values):
        return 2**16 - 1
    return _smallest_level_holding(highest, _SINGLE_IMAGE_DEPTHS)


def _colour_channels(values: np.ndarray) -> np.ndarray:
    """Returns a view of an image [height, width] or [height, width, channels] without its alpha channel."""
    has_alpha = values.shape[2:] in ((2,), (4,))
    return values[..., :-1] if has_alpha else values


def measure_brightness(image: np.ndarray) -> Brightness:
    """Measures a deep image [height, width] or [height, width, channels].

    Raises:
        InputError: if the values are not pixels, or go well below zero.
    """
    colours = _checked_values(_colour_channels(image))
    brightest_channel = np.maximum.reduce(list(np.moveaxis(np.atleast_3d(colours), 2, 0)))
    rank = max(0, brightest_channel.size - 1 - math.ceil(_HIGHLIGHT_SHARE * brightest_channel.size))
    percentile_99 = float(np.partition(brightest_channel, rank, axis=None)[rank])
    # A hot pixel is alone, whereas even a small spot or a thin line has two bright pixels side by side.
    vertical_pairs = np.minimum(brightest_channel[1:], brightest_channel[:-1])
    horizontal_pairs = np.minimum(brightest_channel[:, 1:], brightest_channel[:, :-1])
    peak = max(percentile_99, float(vertical_pairs.max(initial=0)), float(horizontal_pairs.max(initial=0)))
    is_float = colours.dtype.kind == "f"
    if is_float and 255 < peak <= 255 * (1 + _OVERSHOOT):
        peak = 255.0
    is_widened = not is_float and peak >= 2**8 and _is_widened_from_8_bits(colours)
    return Brightness(peak, percentile_99, is_float and peak <= _MAX_FRACTION, is_widened)


def choose_white_level(images: Sequence[Brightness]) -> float | None:
    """Returns the white of the smallest depth that holds every image's peak, or None if no image needs a level.

    Example:
        >>> choose_white_level([measure_brightness(np.full((4, 4), peak, np.uint16)) for peak in (900, 3600)])
        4095.0
    """
    images = [image for image in images if not image.holds_fractions]
    if not images:
        return None
    peak = max(image.peak for image in images)
    # One flat frame can look widened by chance, so all must, except those too dark to tell.
    if 2**8 <= peak < 2**16 and all(image.is_widened for image in images if image.peak >= 2**8):
        return 2.0**16 - 1
    return _smallest_level_holding(peak, _SHARED_DEPTHS)


def clips_badly(image: Brightness, white_level: float) -> bool:
    """Whether more of an image than its highlights lies far above the white level."""
    return image.percentile_99 > (1 + _OVERSHOOT) * white_level


def _scaled(values: np.ndarray, white_level: float) -> np.ndarray:
    scaled = values.astype(np.float32).clip(0, white_level) * np.float32(255 / white_level)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _holds_fractions(colours: np.ndarray) -> bool:
    """Whether `measure_brightness` finds fractions. Most images do not need that work."""
    return colours.dtype.kind == "f" and (colours.max() <= _MAX_FRACTION or measure_brightness(colours).holds_fractions)


def to_8_bits(image: np.ndarray, white_level: float | None = None) -> np.ndarray:
    """Scales one image to 8 bits. One that has 8 bits already is returned as it is.

    Args:
        image: booleans, integers or floats, [height, width] or [height, width, channels].
        white_level: the value that becomes 255, or None to scale the image by its own values. Fractions keep their
            white of 1, unless the level is below 255 and so was meant for values as small as theirs.

    Returns:
        uint8 of the same shape.

    Raises:
        InputError: if the values are not pixels, or go well below zero.

    Example:
        >>> frame = np.array([[0, 900]], np.uint16)
        >>> to_8_bits(frame, 4095).tolist(), to_8_bits(frame).tolist()
        ([[0, 56]], [[0, 224]])
    """
    if image.dtype == np.uint8:
        return image
    if white_level is None:
        values = _checked_values(image)
        return _scaled(values, _single_image_level(values))
    colours = _checked_values(_colour_channels(image))
    pixels = _scaled(colours, 1 if white_level >= 255 and _holds_fractions(colours) else white_level)
    if pixels.shape == image.shape:
        return pixels
    # Alpha may have another depth than the colours.
    return np.dstack([pixels, to_8_bits(image[..., -1])])
