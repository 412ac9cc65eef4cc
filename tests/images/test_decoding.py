import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from lowshot import InputError
from lowshot.images import formats
from lowshot.images.decoding import content, decode, open_image
from lowshot.images.preprocessing import Preprocessing

GREY = np.add.outer(np.arange(60) * 3, np.arange(40)).astype(np.uint8)
COLOUR = np.stack([GREY, GREY[::-1], GREY[:, ::-1] // 2], -1)
NOISE = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)
# Red, green and blue as XYZ under D50, from the profiles of those names.
SRGB = [(0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.71410)]
ADOBE_RGB = [(0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)]


def saved(image, kind, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def pixels_of(source):
    return decode(content(source), Preprocessing(32))


def distance(source, expected):
    return np.abs(pixels_of(source).astype(int) - pixels_of(expected)).max()


def with_depth(pixels, bits, dtype=np.uint16):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(dtype)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_of_16_bit_colour(values):
    """Pillow cannot write one."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = png_chunk(b"IHDR", header) + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def tiff_directory(entries, order="<"):
    """The header and one directory, of (tag, type, count, value or offset). Anything after it is at 14 + 12 each."""
    start = {"<": b"II*\0", ">": b"MM\0*"}[order] + struct.pack(order + "IH", 8, len(entries))
    return start + b"".join(struct.pack(order + "HHII", *entry) for entry in entries) + bytes(4)


def tiff_of_16_bit_colour(values, order, compressed):
    """Pillow cannot write one."""
    body = values.astype(order + "u2").tobytes()
    body = zlib.compress(body) if compressed else body
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 110, 277: 3, 279: len(body)}
    return tiff_directory([(tag, 4, 1, value) for tag, value in tags.items()], order) + body


def icc_profile(gamma, primaries=None):
    """A version 2 display profile: grey, or RGB with the given primaries."""

    def xyz(values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(65536 * value) for value in values))

    white = xyz((0.9642, 1, 0.8249))
    curve = b"curv" + struct.pack(">IIHH", 0, 1, round(256 * gamma), 0)
    tags = {b"wtpt": white, b"kTRC": curve}
    if primaries:
        tags = {b"wtpt": white, b"rTRC": curve, b"gTRC": curve, b"bTRC": curve}
        tags |= dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), map(xyz, primaries), strict=True))
    table = struct.pack(">I", len(tags))
    size = 132 + 12 * len(tags)
    for name, body in tags.items():
        table += name + struct.pack(">II", size, len(body))
        size += len(body)
    header = struct.pack(">I4xI", size, 0x02100000) + b"mntr" + (b"RGB " if primaries else b"GRAY") + b"XYZ "
    header = (header + bytes(12) + b"acsp").ljust(68, b"\0") + white[8:]
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def srgb_encoded(linear):
    linear = linear.clip(0, 1)
    return np.rint(255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)).astype("u1")


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "PNG", {}) for mode in ("L", "LA", "RGBA", "P")),
        ("CMYK", "JPEG", {"quality": 98}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}),
        ("RGB", "BMP", {}),
        ("L", "GIF", {}),
        ("L", "PPM", {}),
        ("RGB", "AVIF", {"quality": 100}),
        ("RGB", "HEIF", {"quality": 100}),
    ],
)
def test_any_way_of_saving_gives_the_same_pixels(mode, kind, options):
    assert distance(saved(Image.fromarray(GREY).convert(mode), kind, **options), GREY) <= 2


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "P")])
@pytest.mark.parametrize("crop", [1.0, 0.875])
def test_ordinary_files_give_exactly_the_pixels_that_saved_models_saw(kind, mode, crop):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = saved(Image.fromarray(NOISE).convert(mode), kind, icc_profile=profile)
    image = Image.open(io.BytesIO(data))
    image.draft("RGB", (2 * round(16 / crop),) * 2)
    side = image.height * crop
    box = ((image.width - side) / 2, (image.height - side) / 2, (image.width + side) / 2, (image.height + side) / 2)
    expected = image.convert("RGB").resize((16, 16), Image.Resampling.BICUBIC, box)
    np.testing.assert_array_equal(decode(data, Preprocessing(16, crop)), expected)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_depth_in_any_container_is_as_the_8_bit_copy(bits):
    for dtype in (np.uint16, np.int32, np.float32):
        assert distance(saved(with_depth(GREY, bits, dtype), "TIFF"), GREY) == 0
        assert distance(with_depth(COLOUR, bits, dtype), COLOUR) == 0
    assert distance(saved(with_depth(GREY, bits), "PNG"), GREY) == 0
    colour = with_depth(COLOUR, bits)
    assert distance(png_of_16_bit_colour(colour), COLOUR) <= 1
    assert distance(png_of_16_bit_colour(np.dstack([colour, np.full_like(GREY, 2**bits - 1, "u2")])), COLOUR) <= 1
    for order in "<>":
        assert distance(tiff_of_16_bit_colour(colour, order, compressed=False), COLOUR) <= 1
        assert distance(tiff_of_16_bit_colour(colour, order, compressed=True), COLOUR) <= 1


def test_a_dark_picture_that_an_editor_saved_in_16_bits_stays_dark():
    assert distance(saved(with_depth(GREY // 16, 16), "PNG"), GREY // 16) == 0
    assert distance(png_of_16_bit_colour(with_depth(COLOUR // 16, 16)), COLOUR // 16) == 0


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize(("odd", "as_byte"), [(1.01, 255), (-0.02, 0), (np.nan, 0), (np.inf, GREY.max())])
def test_one_odd_float_changes_only_its_own_pixel(white, odd, as_byte):
    values = GREY * np.float32(white / 255)
    values[30, 20] = odd * white
    expected = GREY.copy()
    expected[30, 20] = as_byte
    assert distance(saved(values, "TIFF"), expected) == 0


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (COLOUR / 64 - 2, "undo any normalisation"),
        (np.full((4, 4), np.nan), "only NaN"),
        (np.full((4, 4), "a"), "not pixels"),
        (np.zeros((4, 4, 5), np.uint8), "1 to 4 channels"),
        (np.zeros((0, 4), np.uint8), "must have shape"),
    ],
)
def test_an_array_that_is_no_picture_is_refused(array, message):
    with pytest.raises(InputError, match=message):
        content(array)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(COLOUR, kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == ((40, 60) if orientation < 5 else (60, 40))
    np.testing.assert_array_equal(open_image(data), expected)
    np.testing.assert_array_equal(content(Image.open(io.BytesIO(data))), expected)


def test_a_turned_heic_is_turned_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert distance(saved(np.rot90(GREY), "HEIF", exif=exif.tobytes(), quality=100), GREY) <= 2


@pytest.mark.parametrize(
    "exif",
    [
        # A GPS directory whose altitude is a negative fraction.
        tiff_directory([(0x0112, 3, 1, 6), (0x8825, 4, 1, 38)]) + struct.pack("<HHHIIIii", 1, 6, 10, 1, 56, 0, -50, 10),
        # Text where the resolution should be.
        tiff_directory([(0x0112, 3, 1, 6), (0x011A, 2, 4, int.from_bytes(b"abc\0", "little"))]),
    ],
    ids=["signed altitude", "text for a number"],
)
def test_odd_exif_tags_do_not_stop_a_turn(exif):
    assert distance(saved(np.rot90(GREY), "JPEG", exif=b"Exif\0\0" + exif, quality=98), GREY) <= 2


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_not_its_pixels(options):
    whole = saved(NOISE, "JPEG", **options)
    assert distance(whole[:-2], whole) == distance(whole[:-1], whole) == 0
    for share in (0.3, 0.5, 0.7, 0.98):
        with pytest.raises(InputError, match="damaged"):
            pixels_of(whole[: int(share * len(whole))])


def test_a_png_may_have_megabytes_of_metadata():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert distance(saved(COLOUR, "PNG", pnginfo=text, icc_profile=bytes(3_000_000)), COLOUR) == 0


def test_a_jpeg_may_pass_pillows_limit_of_size_but_not_ours(monkeypatch):
    jpeg = saved(NOISE, "JPEG")
    png = saved(NOISE, "PNG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert pixels_of(jpeg).shape == (32, 32, 3)
    with pytest.raises(InputError, match="more than 170,000,000 pixels"):
        pixels_of(png)
    monkeypatch.setattr(formats, "MAX_JPEG_PIXELS", 100)
    with pytest.raises(InputError, match="more than 100 pixels"):
        pixels_of(jpeg[:1000])


def test_a_heic_may_pass_pillows_limit_of_size_but_not_ours(monkeypatch):
    heic = saved(NOISE, "HEIF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(formats, "MAX_PIXELS", 1000)
    assert pixels_of(heic).shape == (32, 32, 3)
    assert formats.MAX_HEIC_PIXELS > 16320 * 12240
    monkeypatch.setattr(formats, "MAX_HEIC_PIXELS", 100)
    with pytest.raises(InputError, match="more than 100 pixels"):
        pixels_of(heic)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_colour_profile_is_applied(kind):
    muted = 100 + COLOUR // 3
    linear = (muted / 255) ** 2.2 @ np.array(ADOBE_RGB) @ np.linalg.inv(SRGB)
    data = saved(muted, kind, icc_profile=icc_profile(2.2, ADOBE_RGB))
    assert distance(muted, srgb_encoded(linear)) > 10
    assert distance(data, srgb_encoded(linear)) <= 2
    assert distance(Image.open(io.BytesIO(data)), srgb_encoded(linear)) <= 2


def test_a_grey_profile_is_applied():
    light = 30 + GREY
    assert distance(saved(light, "PNG", icc_profile=icc_profile(1.0)), srgb_encoded(light / 255)) <= 2


@pytest.mark.parametrize("profile", [b"not a profile", icc_profile(1.0)], ids=["damaged", "for grey"])
def test_a_profile_that_does_not_fit_is_ignored(profile):
    assert distance(saved(COLOUR, "PNG", icc_profile=profile), COLOUR) == 0


def test_an_image_in_memory_is_as_its_file_and_is_left_unchanged():
    image = Image.fromarray(np.dstack([COLOUR, GREY]))
    assert distance(image, saved(image, "PNG")) == distance(np.asarray(image), saved(image, "PNG")) == 0
    assert (image.mode, image.size) == ("RGBA", (40, 60))
    assert distance(GREY[..., None], GREY) == distance(GREY > 99, (GREY > 99).astype(np.uint8) * 255) == 0


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("crop", [1.0, 0.8])
def test_crops_and_filters_are_timms(crop_mode, interpolation, crop):
    from timm.data import create_transform

    image = Image.fromarray(NOISE[:80, :, :]).resize((160, 80))
    transform = create_transform(
        32, interpolation=interpolation, crop_pct=crop, crop_mode=crop_mode, mean=(0.5,) * 3, normalize=False
    )
    ours = decode(np.asarray(image), Preprocessing(32, crop, interpolation=interpolation, crop_mode=crop_mode))
    assert np.abs(ours.astype(int) - transform(image).permute(1, 2, 0).numpy()).max() <= 1


@pytest.mark.filterwarnings("ignore")
@given(
    kind=st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP"]),
    changes=st.dictionaries(st.integers(0, 199), st.integers(0, 255), max_size=4),
    length=st.none() | st.integers(0, 400),
)
def test_a_spoiled_file_gives_pixels_or_a_reason(kind, changes, length):
    data = bytearray(saved(NOISE[:16, :16], kind))
    for index, byte in changes.items():
        data[index] = byte
    try:
        result = pixels_of(data[:length]).shape
    except InputError as error:
        result = str(error).split()[0]
    assert result in ((32, 32, 3), "is", "has")
