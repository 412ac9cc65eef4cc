"""Reads images that are held as arrays. Their values are left as they are, for the decoder to scale."""

from typing import Any

import numpy as np

from lowshot.data.arrays import to_numpy
from lowshot.errors import InputError
from lowshot.io.image_sets import ImageSet

CHANNEL_COUNTS = (1, 3, 4)


def is_one_photo(shape: tuple[int, ...]) -> bool:
    """Whether a shape is [height, width, channels]. No stack of grey images is only four pixels wide."""
    return len(shape) == 3 and shape[2] in CHANNEL_COUNTS


def check_stack_shape(shape: tuple[int, ...]) -> None:
    """Refuse a shape that is not that of a stack of images, with channels first, last or absent."""
    has_channels = len(shape) == 4 and (shape[3] in CHANNEL_COUNTS or shape[1] in CHANNEL_COUNTS)
    if not (len(shape) == 3 or has_channels) or 0 in shape:
        raise InputError(f"images must have shape (n, height, width) with 1, 3 or 4 channels, got {shape}")


def as_stack(pixels: Any) -> np.ndarray:
    """An array or tensor of images as [n, height, width] if they are grey, or else [n, height, width, channels]."""
    stack = np.asarray(to_numpy(pixels))
    check_stack_shape(stack.shape)
    if stack.dtype.kind not in "biuf":
        raise InputError(f"images must hold numbers, got {stack.dtype}")
    if stack.ndim == 4 and stack.shape[3] not in CHANNEL_COUNTS:
        stack = stack.transpose(0, 2, 3, 1)
    return stack[..., 0] if stack.shape[3:] == (1,) else stack


def read_pixels(pixels: Any) -> ImageSet:
    """The images in an array or tensor: a stack of them, or one with its channels last."""
    stack = as_stack(pixels[None] if is_one_photo(tuple(pixels.shape)) else pixels)
    return ImageSet(stack, range(len(stack)), None)
