"""Turns an image, from a file or from memory, into upright sRGB pixels.

Any change to the pixels that come out needs a new `cache.FORMAT`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lowshot.errors import InputError, images_extra
from lowshot.images.colour import srgb_transform
from lowshot.images.formats import is_deep_file, is_deep_grey, read_deep_values, read_header, read_pixels
from lowshot.images.pixel_values import to_8_bits
from lowshot.images.preprocessing import Preprocessing

with images_extra():
    from PIL import ExifTags, Image, ImageCms

# An image is a file, a file's bytes, a PIL image, or an array [height, width] or [height, width, channels].
Source = Path | bytes | Image.Image | np.ndarray

MAX_BYTES = 1 << 30
# JPEG's own reduction is coarse, so it leaves the last factor of two to the backbone's filter.
_DRAFT_MARGIN = 2
_TURNS_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A caller's PIL image reads its file when it is first used, and the same one may be given twice.
_pil_image_lock = threading.Lock()


@contextmanager
def _naming_damage() -> Iterator[None]:
    """Turns any error of a decoder into an InputError that says that the image is damaged."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types, and one file must not end a run.
        raise InputError(f"is damaged ({' '.join(str(error).split()) or type(error).__name__})") from error


def read_if_file(source: Source) -> bytes | Image.Image | np.ndarray:
    """Returns a file's bytes, and an image that is in memory as it is."""
    if not isinstance(source, Path):
        return source
    try:
        if not source.is_file():
            raise InputError("no such file")
        if source.stat().st_size > MAX_BYTES:
            raise InputError(f"is larger than {MAX_BYTES:,} bytes")
        return source.read_bytes()
    except OSError as error:
        raise InputError(error.strerror) from error


def _checked_array(array: np.ndarray) -> np.ndarray:
    """Returns an image as [height, width] if it is grey, or else as [height, width, channels]."""
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (2,), (3,), (4,)) or not array.size:
        raise InputError(f"must have shape (height, width) with 1 to 4 channels last, got {array.shape}")
    return array


def is_deep(image: bytes | Image.Image | np.ndarray) -> bool:
    """Whether an image holds floats, or integers of more than 8 bits. It is not decoded."""
    if isinstance(image, np.ndarray):
        return image.dtype != np.uint8 and image.dtype != bool
    if isinstance(image, Image.Image):
        return is_deep_grey(image)
    with _naming_damage():
        return is_deep_file(bytes(image))


def deep_values(image: bytes | Image.Image | np.ndarray) -> np.ndarray:
    """Returns the values of a deep image before any scaling, as [height, width] or [height, width, channels]."""
    if isinstance(image, np.ndarray):
        return _checked_array(image)
    with _naming_damage():
        if isinstance(image, Image.Image):
            with _pil_image_lock:
                return _checked_array(np.asarray(image))
        return read_deep_values(image)


def _upright(image: Image.Image) -> Image.Image:
    """Turns an image by its EXIF orientation. Pillow's `exif_transpose` would fail on any tag of an unusual type."""
    if not image.info:
        return image
    try:
        turn = _TURNS_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The pixels are whole, and viewers show them as they are stored.
        return image
    return image if turn is None else image.transpose(turn)


def _flattened(image: Image.Image, white_level: float | None) -> tuple[Image.Image, ImageCms.ImageCmsTransform | None]:
    """Returns the image upright, opaque and in 8 bits, and the transform that its colours still need."""
    transform = srgb_transform(image)
    image = _upright(image)
    if is_deep_grey(image):
        image = Image.fromarray(to_8_bits(np.asarray(image), white_level))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = transform.input_mode if transform else "L" if image.mode == "L" else "RGB"
    return (image if image.mode == mode else image.convert(mode)), transform


def _in_srgb(image: Image.Image, transform: ImageCms.ImageCmsTransform | None) -> Image.Image:
    if transform:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _load(data: bytes | np.ndarray, min_side: int | None, white_level: float | None) -> Image.Image:
    if isinstance(data, np.ndarray):
        return Image.fromarray(to_8_bits(_checked_array(data), white_level))
    return read_pixels(data, min_side, white_level)


def _resized(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Returns the part that the network sees, at its scale. It is square unless a border is to be added."""
    if image.size == (preprocessing.size, preprocessing.size) and preprocessing.crop == 1:
        return image
    side = max(image.size) if preprocessing.crop_mode == "border" else min(image.size)
    is_squashed = preprocessing.crop_mode == "squash"
    view_width = preprocessing.crop * (image.width if is_squashed else side)
    view_height = preprocessing.crop * (image.height if is_squashed else side)
    width = min(view_width, image.width)
    height = min(view_height, image.height)
    left = (image.width - width) / 2
    top = (image.height - height) / 2
    size = (
        max(1, round(preprocessing.size * width / view_width)),
        max(1, round(preprocessing.size * height / view_height)),
    )
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    return image.resize(size, resampling, box=(left, top, left + width, top + height))


def _with_border(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Pads an image to the backbone's square, in the colour that normalisation turns into zero."""
    size = preprocessing.size
    if image.size == (size, size):
        return image
    square = Image.new("RGB", (size, size), tuple(round(255 * value) for value in preprocessing.mean))
    square.paste(image, ((size - image.width) // 2, (size - image.height) // 2))
    return square


def content(source: Source, white_level: float | None = None) -> bytes | np.ndarray:
    """Reads an image once, into the form that is hashed and decoded.

    Args:
        source: a file, a file's bytes, a PIL image, or an array [height, width] or [height, width, channels].
        white_level: the value of a deep image that stands for white. None scales it by its own values.

    Returns:
        A file's bytes, or else uint8 pixels.

    Raises:
        InputError: if it cannot be read. The message gives the cause, and the caller adds the image's name.
    """
    image = read_if_file(source)
    if isinstance(image, np.ndarray):
        return to_8_bits(_checked_array(image), white_level)
    if isinstance(image, Image.Image):
        with _naming_damage():
            with _pil_image_lock:
                image.load()
            return _checked_array(np.asarray(_in_srgb(*_flattened(image, white_level))))
    return bytes(image)


def open_image(data: bytes | np.ndarray) -> Image.Image:
    """Decodes a whole image. A deep one is scaled by its own values.

    Args:
        data: what `content` returned.

    Returns:
        The image in mode RGB, upright and in sRGB. Transparent parts are white.
    """
    with _naming_damage():
        return _in_srgb(*_flattened(_load(data, None, None), None))


def decode(data: bytes | np.ndarray, preprocessing: Preprocessing, white_level: float | None = None) -> np.ndarray:
    """Decodes an image to the square that a backbone sees.

    Args:
        data: what `content` returned.
        preprocessing: the size, the crop and the filter.
        white_level: the same as was given to `content`.

    Returns:
        uint8 [size, size, 3], upright and in sRGB. Transparent parts are white.

    Raises:
        InputError: if it cannot be decoded. The message gives the cause, and the caller adds the image's name.

    Example:
        >>> decode(np.full((30, 40), 4095, np.uint16), Preprocessing(16))[0, 0].tolist()
        [255, 255, 255]
    """
    min_side = _DRAFT_MARGIN * round(preprocessing.size / preprocessing.crop)
    with _naming_damage():
        image, transform = _flattened(_load(data, min_side, white_level), white_level)
        # Colours are converted last, when there are few pixels left.
        image = _in_srgb(_resized(image, preprocessing), transform)
    return np.asarray(_with_border(image, preprocessing))


def decodes_as_in_cache_format_1(data: bytes | np.ndarray) -> bool:
    """Whether features in a cache of format 1 are still right: it applied no profile, and took all depths for 16 bits.

    Args:
        data: what `content` returned.
    """
    if isinstance(data, np.ndarray):
        return True
    with _naming_damage():
        return not (is_deep_file(data) or srgb_transform(read_header(data)))
