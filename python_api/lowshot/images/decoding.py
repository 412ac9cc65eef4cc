"""Decodes an image to an upright RGB square."""

import io
from pathlib import Path

import numpy as np

from lowshot.errors import InputError, images_extra
from lowshot.images.preprocessing import Preprocessing

with images_extra():
    from PIL import Image, ImageOps

MOST_PIXELS, MOST_BYTES = 170_000_000, 1 << 30
# Pillow hands some other formats to outside programs.
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
    if name in Image.registered_extensions().values()
]


def content(source: Path | np.ndarray) -> bytes | np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    try:
        if not source.is_file():
            raise InputError("no such file")
        if source.stat().st_size > MOST_BYTES:
            raise InputError(f"is larger than {MOST_BYTES:,} bytes")
        return source.read_bytes()
    except OSError as error:
        raise InputError(error.strerror) from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, dtype=np.float32)
        top = 65535 if image.mode.startswith("I") or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray(np.rint(np.nan_to_num(values).clip(0, top) * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def open_image(data: bytes | np.ndarray, least_side: int | None = None) -> Image.Image:
    """A JPEG may come back smaller, though not below `least_side`, since that is much quicker."""
    if isinstance(data, np.ndarray):
        return _rgb(Image.fromarray(data))
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if least_side:
            image.draft("RGB", (2 * least_side, 2 * least_side))
        ImageOps.exif_transpose(image, in_place=True)
        return _rgb(image)
    except Image.DecompressionBombError as error:
        raise InputError(f"has more than {MOST_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"is not one of {', '.join(_FORMATS)}" if data else "is empty") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"is damaged ({error})") from error


def decode(data: bytes | np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """uint8 [size, size, 3]."""
    size = preprocessing.size
    image = open_image(data, round(size / preprocessing.crop))
    side = min(image.size) * preprocessing.crop
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))
