"""Reads the pixels of an image file with Pillow, where Pillow's defaults would refuse or spoil an ordinary file."""

import io
import struct
import sys
import threading
from contextlib import suppress

import numpy as np

from lowshot.errors import InputError, images_extra
from lowshot.images.pixel_values import to_8_bits

with images_extra():
    import pillow_heif
    from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

MAX_PIXELS = 170_000_000
# A JPEG is decoded at up to an eighth of its size, so it may be larger.
MAX_JPEG_PIXELS = 420_000_000
# Phones save HEICs of 200 megapixels.
MAX_HEIC_PIXELS = 250_000_000
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_JPEG_START = b"\xff\xd8\xff"
_PNG_START = b"\x89PNG"
_PNG_DEPTH_BYTE = slice(24, 25)
_TIFF_AND_PPM_STARTS = (b"II", b"MM", b"P")
_TIFF_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_TIFF_BITS_TAG = 258
_TIFF_SHORT_TYPE = 3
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


def _is_heic(data: bytes) -> bool:
    """Whether a file is a HEIC. An AVIF may start in the same way, but then lists its own brand next."""
    is_heif = data[4:8] == b"ftyp" and pillow_heif.get_file_mimetype(data).startswith("image/hei")
    return is_heif and b"avif" not in data[:32]


def _open_jpeg(data: bytes) -> ImageFile.ImageFile:
    """Opens a JPEG of any size. Pillow's limit holds for the whole process, so it is lifted only for the header."""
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
        elif _is_heic(data):
            # `Image.open` would apply Pillow's limit of size.
            image = pillow_heif.HeifImageFile(io.BytesIO(data))
        else:
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError as error:
        raise InputError(f"has more than {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"is not one of {', '.join(_FORMATS)}" if data else "is empty") from error
    limit = {"JPEG": MAX_JPEG_PIXELS, "HEIF": MAX_HEIC_PIXELS}.get(image.format or "", MAX_PIXELS)
    if image.width * image.height > limit:
        raise InputError(f"has more than {limit:,} pixels")
    return image


def _raw_mode(tile: tuple) -> str:
    """Returns how a part of the file stores its pixels, such as "RGB;16B"."""
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def is_deep_grey(image: Image.Image) -> bool:
    """Whether Pillow holds an image as floats, or as integers of more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def _has_16_bit_colour(header: ImageFile.ImageFile) -> bool:
    """Whether an image from `read_header` has 16 bits for each colour, of which Pillow keeps only the high byte."""
    tiles = header.tile
    return bool(tiles) and header.mode in ("RGB", "RGBA") and _raw_mode(tiles[0])[-3:] in _OTHER_BYTE_ORDER


def _is_8_bit_tiff(data: bytes) -> bool:
    """Whether a file is surely a TIFF of 8 bits. Pillow would read every tag, which takes as long as a small image."""
    order = _TIFF_BYTE_ORDERS.get(data[:4])
    if order is None:
        return False
    (directory,) = struct.unpack_from(order + "I", data, 4)
    (entry_count,) = struct.unpack_from(order + "H", data, directory)
    # Each entry has 12 bytes. Its last four hold up to two short values, or else where the values are.
    for entry in range(directory + 2, directory + 2 + 12 * entry_count, 12):
        tag, value_type, count, offset = struct.unpack_from(order + "HHII", data, entry)
        if tag == _TIFF_BITS_TAG and value_type == _TIFF_SHORT_TYPE:
            return struct.unpack_from(order + "H", data, offset if count > 2 else entry + 8) == (8,)
    return False


def is_deep_file(data: bytes) -> bool:
    """Whether a file decodes to more than 8 bits. For speed, its first bytes decide where they can."""
    if data.startswith(_PNG_START):
        return data[_PNG_DEPTH_BYTE] == bytes([16])
    if not data.startswith(_TIFF_AND_PPM_STARTS):
        return False
    with suppress(struct.error):  # Pillow decides what to make of a damaged directory.
        if _is_8_bit_tiff(data):
            return False
    header = read_header(data)
    return is_deep_grey(header) or _has_16_bit_colour(header)


def _low_bytes(data: bytes) -> np.ndarray:
    """Returns the low bytes of 16-bit colours, which Pillow keeps if it is told that the byte order is the other."""
    image = read_header(data)
    if _raw_mode(image.tile[0]) == "LA;16B":
        # Pillow knows no other order for grey with alpha, so each pixel's four bytes are read as they lie.
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        return np.asarray(image)[..., [1, 1, 1, 3]]
    for index, tile in enumerate(image.tile):
        raw_mode = _raw_mode(tile)
        swapped = raw_mode[:-3] + _OTHER_BYTE_ORDER[raw_mode[-3:]]
        arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
        image.tile[index] = tile._replace(args=arguments)
    return np.asarray(image)


def _with_low_bytes(high_bytes: np.ndarray, data: bytes) -> np.ndarray:
    return high_bytes.astype(np.uint16) << 8 | _low_bytes(data)


def read_deep_values(data: bytes) -> np.ndarray:
    """Decodes a deep file to its own values, [height, width] or [height, width, channels]."""
    image = read_header(data)
    return _with_low_bytes(np.asarray(image), data) if _has_16_bit_colour(image) else np.asarray(image)


def _read_16_bit_colour(image: Image.Image, data: bytes, white_level: float | None) -> Image.Image:
    """Returns `image` with its colours scaled to 8 bits. They are pasted into it, so that it keeps its metadata."""
    pixels = np.array(image)
    if white_level is None and pixels[..., :3].max() >= _DIM_HIGH_BYTE:
        return image
    values = _with_low_bytes(pixels, data)
    pixels[..., :3] = to_8_bits(values[..., :3], white_level)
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
    """Whether a JPEG has all its pixels. If so, the decoder skips any bytes that are added; otherwise it draws them."""
    ended = _read_jpeg(jpeg + _JPEG_END, None).tobytes()
    return ended == _read_jpeg(jpeg + _JPEG_FILLER + _JPEG_END, None).tobytes()


def read_pixels(data: bytes, min_side: int | None, white_level: float | None) -> Image.Image:
    """Decodes a file's first frame. Pillow's errors for a damaged file pass through.

    Args:
        data: the file's bytes.
        min_side: lets a JPEG come back smaller, with no side below this, since that is much quicker.
        white_level: for 16-bit colour, which Pillow can hold only in 8 bits. None scales it by its own values.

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
    if _has_16_bit_colour(image):
        return _read_16_bit_colour(image, data, white_level)
    image.load()
    return image
