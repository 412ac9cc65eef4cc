"""Converts images with an ICC profile to sRGB, which is what backbones were trained on."""

import io
from functools import lru_cache
from itertools import product

import numpy as np

from lowshot.errors import images_extra

with images_extra():
    from PIL import Image, ImageCms

# The many sRGB profiles in use differ from each other by this many of 255 levels.
_SRGB_TOLERANCE = 2
_TEST_COLOURS = np.array([list(product((0, 16, 64, 128, 192, 255), repeat=3))], np.uint8)


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Builds the transform from a profile to sRGB. Returns None if the profile is unusable or changes nothing."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Threads share the transform.
        )
    except ImageCms.PyCMSError:  # Viewers also ignore a profile that is damaged, or is for another kind of image.
        return None
    before = Image.fromarray(_TEST_COLOURS).convert(mode)
    change = np.asarray(transform.apply(before), int) - np.asarray(before.convert("RGB"))
    return transform if np.abs(change).max() > _SRGB_TOLERANCE else None


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform of an image's colours to sRGB. It needs only the image's header.

    Args:
        image: any image.

    Returns:
        A transform from the mode `input_mode` to RGB, or None if the image has no usable profile or is sRGB already.
    """
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    is_grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
    return _transform(profile, "L" if is_grey else "CMYK" if image.mode == "CMYK" else "RGB")
