"""Reads the pixels of an image file with Pillow, where Pillow's defaults would refuse or spoil an ordinary file."""

import io
import sys
import threading

import numpy as np

from lowshot.errors import InputError, images_extra
from lowshot.images.pixel_values import to_8_bits

with images_extra():
    import pillow_heif
    from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

MAX_PIXELS = 170_000_000
# A JPEG is decoded at up to an eighth of its size, so it may be larger.
MAX_JPEG_PIXELS = 420_000_000
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_JPEG_FILLER = bytes(range(1, 255)) * 4  # It holds no marker.
_MAX_PNG_METADATA_BYTES = 32 << 20
# With 14 bits of data or fewer, the high byte of 16 stays below this.
_DIM_HIGH_BYTE = 64
_OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_pillow_limit_lock = threading.Lock()

Image.init()
pillow_heif.register_heif_opener()
# Pillow's limit of 1 MB refuses a PNG with a printer's profile or an editor's history.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PNG_METADATA_BYTES)


def _open_jpeg(data: bytes) -> ImageFile.ImageFile:
    """Pillow's limit is below a phone's 200 megapixels. It is the process's, so only the header is spared it."""
    with _pillow_limit_lock:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def read_header(data: bytes) -> ImageFile.ImageFile:
    """Opens a file's bytes without decoding them. Pillow's errors for a damaged file pass through."""
    try:
        if data.startswith(_JPEG_START):
            image = _open_jpeg(data)
        else:
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError as error:
        raise InputError(f"has more than {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"is not one of {', '.join(_FORMATS)}" if data else "is empty") from error
    limit = MAX_JPEG_PIXELS if image.format == "JPEG" else MAX_PIXELS
    if image.width * image.height > limit:
        raise InputError(f"has more than {limit:,} pixels")
    return image


def _raw_mode(tile: tuple) -> str:
    """How a part of the file stores its pixels, such as "RGB;16B"."""
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def has_16_bit_colour(header: ImageFile.ImageFile) -> bool:
    """Whether an image from `read_header` has 16 bits for each colour, of which Pillow keeps only the high byte."""
    tiles = header.tile
    return bool(tiles) and header.mode in ("RGB", "RGBA") and _raw_mode(tiles[0])[-3:] in _OTHER_BYTE_ORDER


def _low_bytes(data: bytes) -> np.ndarray:
    """Pillow keeps the low bytes instead if it is told that the file has the other byte order."""
    image = read_header(data)
    for index, tile in enumerate(image.tile):
        raw_mode = _raw_mode(tile)
        swapped = raw_mode[:-3] + _OTHER_BYTE_ORDER[raw_mode[-3:]]
        arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
        image.tile[index] = tile._replace(args=arguments)
    return np.asarray(image)


def _read_16_bit_colour(image: Image.Image, data: bytes) -> Image.Image:
    pixels = np.array(image)
    if pixels[..., :3].max() < _DIM_HIGH_BYTE:
        values = pixels.astype(np.uint16) << 8 | _low_bytes(data)
        pixels[..., :3] = to_8_bits(values[..., :3])
        if image.mode == "RGBA":  # Alpha may have another depth than the colours.
            pixels[..., 3] = to_8_bits(values[..., 3])
        image.paste(Image.fromarray(pixels))
    return image


def _read_jpeg(data: bytes, min_side: int | None) -> Image.Image:
    image = read_header(data)
    if min_side:
        image.draft(None, (min_side, min_side))
    # In one piece, the decoder never stops to wait for the interpreter's lock.
    image.decodermaxblock = len(data)
    image.load()
    return image


def _lacks_only_its_end(jpeg: bytes) -> bool:
    """A decoder skips what follows a complete picture, but draws what follows half of one."""
    ended = _read_jpeg(jpeg + _JPEG_END, None).tobytes()
    return ended == _read_jpeg(jpeg + _JPEG_FILLER + _JPEG_END, None).tobytes()


def read_pixels(data: bytes, min_side: int | None) -> Image.Image:
    """Decodes a file's first frame. Pillow's errors for a damaged file pass through.

    Args:
        data: the file's bytes.
        min_side: lets a JPEG come back smaller, with no side below this, since that is much quicker.

    Returns:
        The image in the file's own mode and orientation, with its metadata.
    """
    if data.startswith(_JPEG_START):
        try:
            return _read_jpeg(data, min_side)
        except OSError:
            unended = data.removesuffix(_JPEG_END[:1])
            if not _lacks_only_its_end(unended):
                raise
            return _read_jpeg(unended + _JPEG_END, min_side)
    image = read_header(data)
    if has_16_bit_colour(image):
        return _read_16_bit_colour(image, data)
    image.load()
    return image
