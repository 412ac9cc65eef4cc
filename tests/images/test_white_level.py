"""Deep images share one white level, which a model keeps."""

import io
import json
import pickle
import shutil
import struct
import warnings
import zlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from lowshot import InputError, LowShotClassifier, embed, evaluate
from lowshot.images import deep_images, formats
from lowshot.images.decoding import decode, deep_values
from lowshot.images.preprocessing import Preprocessing
from tests.images.test_decoding import COLOUR, GREY, png_chunk, png_of_16_bit_colour, saved, tiff_of_16_bit_colour

FIXTURES = Path(__file__).parents[1] / "fixtures"
BACKBONE = FIXTURES / "backbone-2"


def frames(peak, count=6, seed=0):
    """Frames of one texture, so that only their brightness tells them from those of another peak."""
    values = np.random.default_rng(seed).uniform(0.3, 1, (count, 16, 16))
    values[:, 0, :2] = 1
    return np.rint(peak * values).astype(np.uint16)


def dim_and_bright(seed=0):
    return np.concatenate([frames(900, seed=seed), frames(3600, seed=seed + 100)]), ["dim"] * 6 + ["bright"] * 6


def in_8_bits(images, white_level):
    return np.rint(images.astype(np.float32).clip(0, white_level) * np.float32(255 / white_level)).astype(np.uint8)


def as_files(images, stem="frame"):
    paths = [Path(f"{stem}-{number}.png") for number in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    return paths


def level_of(images, **options):
    return embed(images, BACKBONE, **options).origin["white_level"]


def fitted(images, labels, **options):
    return LowShotClassifier("prototypes", backbone=BACKBONE, **options).fit(images, labels)


FORMS = {
    "array": lambda image: image,
    "floats": lambda image: image.astype(np.float32),
    "PIL": Image.fromarray,
    "PNG": lambda image: saved(image, "PNG"),
    "TIFF": lambda image: saved(image, "TIFF"),
    "float TIFF": lambda image: saved(image.astype(np.float32), "TIFF"),
    "colour array": lambda image: np.dstack([image] * 3),
    "array with alpha": lambda image: np.dstack([*[image] * 3, np.full_like(image, 65535)]),
    "colour PNG": lambda image: png_of_16_bit_colour(np.dstack([image] * 3)),
    "colour TIFF": lambda image: tiff_of_16_bit_colour(np.dstack([image] * 3), "<", compressed=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_deep_frames_give_the_features_of_their_8_bit_copies(form):
    images, _ = dim_and_bright()
    data = embed([FORMS[form](image) for image in images], BACKBONE)
    assert (data.origin["white_level"], data.problems) == (4095, [])
    np.testing.assert_allclose(data.features, embed(in_8_bits(images, 4095), BACKBONE).features, atol=1e-5)


def test_a_model_keeps_its_level_for_frames_that_come_alone():
    model = fitted(*dim_and_bright())
    model.save("model")
    queries, truth = dim_and_bright(seed=1)
    for copy in (model, LowShotClassifier.load("model"), pickle.loads(pickle.dumps(model))):
        assert [copy.predict([path])[0] for path in as_files(queries)] == truth


@pytest.mark.parametrize(
    ("peak", "level"), [(1, 1), (200, 255), (900, 1023), (2047, 2047), (2100, 4095), (9000, 16383), (20000, 65535)]
)
def test_the_level_is_the_smallest_depth_that_holds_all_but_hot_pixels(peak, level):
    images = frames(peak)
    assert level_of(images) == level
    images[:, 5, 5] = images[0, 9, 12] = 65535
    data = embed(as_files(images), BACKBONE)
    assert (data.origin["white_level"], data.unreadable) == (level, {})


def test_small_bright_spots_are_not_taken_for_hot_pixels():
    sky = np.full((1, 200, 200), 101, np.uint16)
    sky[0, 50:52, 50:52] = 3000
    assert level_of(sky) == 4095


def test_a_dark_picture_that_an_editor_widened_stays_dark_but_a_flat_frame_decides_nothing():
    assert level_of([(GREY // 16).astype(np.uint16) * 257]) == 65535
    assert level_of([np.full((16, 16), 1024, np.uint16), *frames(3600)]) == 4095


def test_fractions_need_no_level_and_suit_any_model():
    images = in_8_bits(frames(3600), 4095)
    expected = embed(images, BACKBONE)
    assert expected.origin["white_level"] is level_of(list(images / 255)) is None
    assert level_of(list(images * 1.15)) == 255
    for level in (None, 255, 4095):
        data = embed(list(images / 255), BACKBONE, white_level=level)
        np.testing.assert_allclose(data.features, expected.features, atol=1e-5)
    faint = embed(list(images / 2550), BACKBONE, white_level=0.1)
    np.testing.assert_allclose(faint.features, expected.features, atol=1e-5)


def test_the_option_sets_the_level():
    images, labels = dim_and_bright()
    model = fitted(images, labels, white_level=np.int64(5000))
    model.save("model")
    data = LowShotClassifier.load("model").read(images)
    assert data.origin["white_level"] == 5000
    np.testing.assert_allclose(data.features, embed(in_8_bits(images, 5000), BACKBONE).features, atol=1e-5)


@pytest.mark.parametrize("level", [0, -1, np.nan, np.inf, True, "4095", [4095]])
def test_a_level_that_is_no_positive_number_is_refused(level):
    with pytest.raises(InputError, match="white_level must be a number above 0"):
        level_of(frames(900), white_level=level)


def test_later_images_that_would_clip_badly_are_refused_by_name():
    model = fitted(np.concatenate([frames(300), frames(900)]), [0] * 6 + [1] * 6)
    highlight = frames(900, 1)[0]
    highlight[3, 3:5] = 4000
    paths = as_files([frames(1100, 1)[0], frames(3600, 1)[0], highlight])
    assert list(model.read(paths).unreadable) == [1]
    for queries in (paths, paths[1:2]):
        with pytest.raises(InputError, match=r"frame-1.png: would be clipped.* 3600 .* white level is 1023"):
            model.predict(queries)


def test_features_of_another_level_are_refused():
    images, labels = dim_and_bright()
    model = fitted(images, labels)
    embed(images[:6], BACKBONE).save("dim.npz")
    with pytest.raises(InputError, match=r"white level 1023, not 4095; .* --white-level 4095"):
        model.predict("dim.npz")
    with pytest.raises(InputError, match="white level 4095, not 5000"):
        fitted(embed(images, BACKBONE), labels, white_level=5000)
    assert model.predict(embed(images[:6], BACKBONE, white_level=4095)).tolist() == labels[:6]
    assert model.predict(embed(in_8_bits(images, 4095), BACKBONE)).tolist() == labels


def test_a_model_of_8_bit_images_takes_a_level_from_each_batch_and_says_which():
    images, labels = dim_and_bright()
    model = fitted(in_8_bits(images, 4095), labels)
    with pytest.warns(UserWarning, match="white level: 4095"):
        assert model.predict(images).tolist() == labels
    assert model.read(images[:6]).notes[0].endswith("white level: 1023")
    with warnings.catch_warnings(action="error"):
        assert model.predict(list(in_8_bits(images, 4095).astype(float))).tolist() == labels


def test_the_first_deep_examples_that_are_added_fix_the_level():
    model = fitted(in_8_bits(np.concatenate([frames(200), frames(900)]), 4095), ["dark"] * 6 + ["dim"] * 6)
    with pytest.warns(UserWarning, match="white level: 4095"):
        model.add_classes(frames(3600), ["bright"] * 6)
    assert model.predict(frames(900, seed=1)).tolist() == ["dim"] * 6


def test_rows_keep_their_order_among_8_bit_deep_and_broken_images():
    deep, _ = dim_and_bright()
    plain = in_8_bits(deep, 4095)
    cut_short = saved(deep[0], "PNG")[:100]
    data = embed([saved(deep[0], "PNG"), cut_short, plain[1], b"broken", deep[7], saved(plain[8], "PNG")], BACKBONE)
    assert (data.items, list(data.unreadable)) == ([0, 2, 4, 5], [1, 3])
    np.testing.assert_allclose(data.features, embed(plain[[0, 1, 7, 8]], BACKBONE).features, atol=1e-5)
    assert bytes(data.digests[1]) == bytes(embed(plain[1:2], BACKBONE).digests[0])


def test_the_cache_keeps_each_level_apart_and_spares_deep_files_any_decoding():
    paths = as_files([*frames(900), in_8_bits(frames(900, 1)[0], 1023)])
    counts = [embed(paths, BACKBONE, white_level=level).computed for level in ("per-image", None, 4095, 1023)]
    assert counts == [7, 6, 6, 0]
    with mock.patch.object(deep_images, "deep_values", side_effect=AssertionError):
        assert embed(paths, BACKBONE).computed == 0


def test_evaluate_gives_test_images_the_level_of_the_data():
    images, labels = dim_and_bright()
    options = {"methods": ["prototypes"], "base_classes": [], "shots": 2, "backbone": BACKBONE}
    # Alone, these test images would get the level 2047.
    test = (np.concatenate([frames(900, seed=1), frames(2000, seed=2)]), labels)
    results = evaluate(images, labels, test=test, **options)
    expected = evaluate(in_8_bits(images, 4095), labels, test=(in_8_bits(test[0], 4095), labels), **options)
    assert str(results) == f"{expected}\nWhite level: 4095."
    assert evaluate(images, labels, white_level=5000, **options).notes == ["White level: 5000."]
    with pytest.raises(InputError, match=r"the test data: .*white level 2047, not 4095"):
        evaluate(images, labels, test=(embed(test[0], BACKBONE), labels), **options)


def test_a_16_bit_png_of_grey_and_alpha_has_all_its_bits():
    values = np.dstack([GREY.astype(np.uint16) * 13, np.full_like(GREY, 65535, np.uint16)])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 40, 60, 16, 4, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    np.testing.assert_array_equal(deep_values(data), values[..., [0, 0, 0, 1]])
    np.testing.assert_array_equal(decode(data, Preprocessing(32), 13 * 255), decode(GREY, Preprocessing(32)))


def test_a_16_bit_pgm_and_an_unloaded_pil_image_are_deep():
    bright = COLOUR[..., 0].astype(np.uint16) * 17
    pgm = b"P5 40 60 65535\n" + bright.astype(">u2").tobytes()
    assert level_of([pgm]) == level_of([Image.open(io.BytesIO(saved(bright, "PNG")))]) == 4095


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_an_8_bit_file_is_known_for_one_without_opening_it(kind, pixels):
    data = saved(pixels, kind)
    with mock.patch.object(formats, "read_header", side_effect=AssertionError):
        assert not formats.is_deep_file(data)


@pytest.mark.filterwarnings("ignore")
def test_a_tiff_that_is_cut_short_is_named():
    whole = saved(frames(900)[0], "TIFF")
    data = embed([whole, whole[:6], whole[:30], whole[:-50]], BACKBONE)
    assert list(data.unreadable) == [1, 2, 3]


def saved_queries():
    """Frames that no random generator made, so that they stay those that the fixtures were given."""
    texture = np.arange(3 * 16 * 16).reshape(3, 16, 16) ** 2 % 251
    return np.concatenate([texture * 3, texture * 14]).astype(np.uint16)


@pytest.mark.parametrize("name", ["model-2-deep", "model-3-deep"])
def test_saved_models_of_deep_images_predict_as_they_did(name):
    expected = json.loads((FIXTURES / "deep-models.json").read_text())[name]
    model = LowShotClassifier.load(FIXTURES / name)
    for queries in (saved_queries(), as_files(saved_queries())):
        np.testing.assert_allclose(model.decision_function(queries), expected, rtol=1e-3, atol=1e-3)


def test_features_and_models_from_before_white_levels_count_as_scaled_per_image():
    model = LowShotClassifier.load(FIXTURES / "model-2-deep")
    images = saved_queries()
    per_image = embed(images, BACKBONE, white_level="per-image")
    np.testing.assert_array_equal(model.decision_function(per_image), model.decision_function(images))
    with pytest.raises(InputError, match="--white-level per-image"):
        model.predict(embed(images, BACKBONE))
    assert len(model.predict(embed(list(in_8_bits(images, 4095).astype(float)), BACKBONE))) == 6
    earlier = replace(per_image, origin=per_image.backbone.origin)
    with pytest.raises(InputError, match="white level per-image, not 4095"):
        LowShotClassifier.load(FIXTURES / "model-3-deep").predict(earlier)


def test_a_saved_cache_of_deep_files_still_serves(monkeypatch):
    files = [b"P5 16 16 65535\n" + image.astype(">u2").tobytes() for image in saved_queries()]
    fresh = embed(files, BACKBONE)
    monkeypatch.setenv("LOWSHOT_CACHE", str(shutil.copytree(FIXTURES / "cache-2-deep", "cache")))
    with mock.patch.object(deep_images, "deep_values", side_effect=AssertionError):
        cached = embed(files, BACKBONE)
    assert (fresh.computed, cached.computed, cached.origin["white_level"]) == (6, 0, 4095)
    np.testing.assert_allclose(fresh.features, cached.features, atol=1e-5)
