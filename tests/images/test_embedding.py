import contextlib
import hashlib
import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from lowshot import InputError, LowShotClassifier, embed
from lowshot.images import inference
from lowshot.images.backbone import DEFAULT_NETWORK, load_backbone
from lowshot.images.workers import attempt_each
from lowshot.io.image_sets import ImageSet

CPU = torch.device("cpu")


@pytest.fixture
def backbone(backbone_file):
    return load_backbone(backbone_file)


@pytest.fixture
def no_cache(_own_cache, monkeypatch):
    monkeypatch.setenv("LOWSHOT_CACHE", "off")


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def cache_files():
    return sorted(Path(os.environ["LOWSHOT_CACHE"]).iterdir())


def test_only_new_or_changed_images_are_embedded(photo_folder, backbone):
    first = embed(photo_folder, backbone)
    assert (first.computed, embed(photo_folder, backbone).computed) == (15, 0)
    path = photo_folder / first.items[0]
    before = path.stat()
    Image.new("RGB", (16, 16), "red").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    again = embed(photo_folder, backbone)
    assert again.computed == 1
    assert (again.features != first.features).any(1).tolist() == [True] + [False] * 14


def test_each_file_is_read_once_and_named_by_its_digest(photo_folder, backbone):
    with mock.patch.object(Path, "read_bytes", autospec=True, side_effect=Path.read_bytes) as read:
        data = embed(photo_folder, backbone)
    files = [photo_folder / item for item in data.items]
    assert sorted(call.args[0] for call in read.call_args_list) == sorted(files)
    assert list(map(bytes, data.digests)) == [hashlib.sha256(file.read_bytes()).digest() for file in files]


def test_the_cache_records_its_origin_and_serves_no_other(photo_folder, backbone, monkeypatch):
    embed(photo_folder, backbone)
    with contextlib.closing(sqlite3.connect(cache_files()[0])) as database:
        ((recorded,),) = database.execute("select json from origins")
    assert json.loads(recorded) == backbone.origin | {"precision": "float32"}
    for change in ({"size": 20}, {"interpolation": "bilinear"}, {"mirror": not backbone.preprocessing.mirror}):
        other = replace(backbone, preprocessing=replace(backbone.preprocessing, **change))
        assert embed(photo_folder, other).computed == 15
    monkeypatch.setenv("LOWSHOT_PRECISION", "bfloat16")
    assert embed(photo_folder, backbone).computed == 15


def test_a_damaged_or_full_cache_costs_only_time(photo_folder, backbone):
    first = embed(photo_folder, backbone)
    connect = sqlite3.connect

    def on_a_full_disk(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("pragma max_page_count = 1")
        return database

    with mock.patch.object(sqlite3, "connect", on_a_full_disk), pytest.warns(UserWarning, match="full"):
        embed(np.random.default_rng(0).integers(256, size=(50, 16, 16), dtype=np.uint8), backbone)
    assert embed(photo_folder, backbone).computed == 0
    cache_files()[0].write_bytes(b"not a database" * 99)
    with pytest.warns(UserWarning, match="without the feature cache"):
        np.testing.assert_array_equal(embed(photo_folder, backbone).features, first.features)


@pytest.mark.parametrize("seed", range(4))
def test_rows_follow_the_images_through_any_mix_of_cached_repeated_and_broken(
    pictures, backbone, three_threads, monkeypatch, seed
):
    rng = np.random.default_rng(seed)
    images, _ = pictures([4] * 10)
    expected = inference.run_network(backbone.network, torch.from_numpy(images), backbone.preprocessing, CPU)
    monkeypatch.setitem(inference._BATCH_PIXELS, "cpu", (1 + seed) * 16 * 16)
    embed(images[:10], backbone)
    Path("broken.png").write_bytes(b"broken")
    for index, pixels in enumerate(images[10:], 10):
        Image.fromarray(pixels).save(f"{index}.png")
    chosen = rng.integers(-8, 40, size=70)
    sources = [Path("broken.png") if i < 0 else images[i] if i < 10 else Path(f"{i}.png") for i in chosen]
    data = embed(ImageSet(sources, range(len(sources)), None), backbone)
    assert list(data.unreadable) == np.flatnonzero(chosen < 0).tolist()
    assert data.computed == len(set(chosen[chosen >= 10]))
    np.testing.assert_allclose(data.features, expected[chosen[chosen >= 0]], atol=1e-5)


def test_embedding_changes_neither_the_backbone_nor_torch(pictures, backbone, three_threads, monkeypatch):
    monkeypatch.setitem(inference._BATCH_PIXELS, "cpu", 16 * 16)
    monkeypatch.setenv("LOWSHOT_PRECISION", "bfloat16")
    random_state = torch.get_rng_state()
    embed(pictures([6])[0], backbone)
    torch.testing.assert_close(dict(backbone.network.state_dict()), backbone.weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    with ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 3


def test_decoding_runs_only_a_little_ahead(three_threads):
    started = []
    with contextlib.closing(attempt_each(started.append, range(10_000), max_ahead=24)) as results:
        next(results)
    assert 0 < len(started) < 48


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("state", [lambda: torch.autocast("cpu"), torch.inference_mode, default_float64])
def test_the_callers_torch_state_changes_nothing(pictures, backbone_file, no_cache, state):
    images, _ = pictures([3])
    expected = embed(images, backbone_file).features
    with state():
        backbone = load_backbone(backbone_file)
        np.testing.assert_array_equal(embed(images, backbone).features, expected)
    assert not any(weight.is_inference() for weight in backbone.network.parameters())


def test_mirroring_averages_an_image_with_its_mirror_image(pictures, backbone):
    images, _ = pictures([1] * 4)
    plain, mirrored = (
        replace(backbone, preprocessing=replace(backbone.preprocessing, mirror=mirror)) for mirror in (False, True)
    )
    both = embed(images, plain).features + embed(images[:, :, ::-1], plain).features
    mirrored.save("mirrored")
    np.testing.assert_allclose(embed(images, "mirrored").features, F.normalize(torch.from_numpy(both)), atol=1e-5)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_model_fitted_at_one_precision_serves_at_another(pictures, backbone, monkeypatch, precision):
    queries, truth = pictures([4] * 4, seed=1)
    model = LowShotClassifier("prototypes", backbone=backbone).fit(*pictures([3] * 4))
    exact = embed(queries, backbone).features
    monkeypatch.setenv("LOWSHOT_PRECISION", precision)
    rounded = embed(queries, backbone)
    assert rounded.features.dtype == np.float32
    assert 0 < np.abs(rounded.features - exact).max() < 4 * torch.finfo(getattr(torch, precision)).eps
    assert model.predict(rounded).tolist() == truth.tolist()


def test_an_image_that_overflows_float16_is_done_again_in_float32(backbone, monkeypatch):
    loud = backbone.with_weights(
        backbone.weights | {"0.0.weight": torch.full_like(backbone.weights["0.0.weight"], 5000)}
    )
    images = np.full((1, 16, 16, 3), 255, np.uint8)
    expected = embed(images, loud).features
    monkeypatch.setenv("LOWSHOT_PRECISION", "float16")
    np.testing.assert_array_equal(embed(images, loud).features, expected)


def test_features_that_are_not_finite_are_never_cached(pictures, backbone):
    broken = backbone.with_weights(backbone.weights | {"0.0.weight": backbone.weights["0.0.weight"] * torch.nan})
    for _ in range(2):
        with pytest.raises(InputError, match="gives features that are not finite"):
            embed(pictures([2])[0], broken)


@pytest.mark.parametrize(
    ("name", "device", "capability", "expected"),
    [
        (DEFAULT_NETWORK, "cpu", "avx2", "float32"),
        (DEFAULT_NETWORK, "cpu", "avx512_bf16", "bfloat16"),
        (DEFAULT_NETWORK, "cpu", "amx_bf16", "bfloat16"),
        ("conv4", "cpu", "amx_bf16", "float32"),
        ("conv4", "cuda", "avx2", "float16"),
    ],
)
def test_precision_follows_the_hardware(backbone, monkeypatch, name, device, capability, expected):
    monkeypatch.delenv("LOWSHOT_PRECISION")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {capability: True})
    assert inference.choose_precision(replace(backbone, name=name), torch.device(device)) == expected
