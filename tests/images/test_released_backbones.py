"""Files that a release wrote. Never write them again: add new ones beside them when a format changes."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from lowshot import embed
from lowshot.images.backbone import load_backbone
from lowshot.images.cache import digest
from tests.images.test_decoding import icc_profile

FIXTURES = Path(__file__).parents[1] / "fixtures"
PIXELS = (np.arange(2 * 16 * 16 * 3) ** 2 % 251).astype(np.uint8).reshape(2, 16, 16, 3)


def test_a_backbone_and_its_cache(tmp_path, monkeypatch):
    fresh = embed(PIXELS, FIXTURES / "backbone-1")
    monkeypatch.setenv("LOWSHOT_CACHE", str(shutil.copytree(FIXTURES / "cache-1", tmp_path / "cache")))
    cached = embed(PIXELS, FIXTURES / "backbone-1")
    assert (fresh.computed, cached.computed) == (2, 0)
    np.testing.assert_allclose(fresh.features, cached.features, atol=1e-5)


def test_a_format_1_cache_serves_only_files_that_are_still_decoded_alike(monkeypatch):
    Image.fromarray(PIXELS[0]).save("plain.png")
    Image.fromarray(PIXELS[0, :, :, 0].astype(np.uint16) * 16).save("deep.png")
    Image.fromarray(PIXELS[0, :, :, 0]).save("profiled.png", icc_profile=icc_profile(1.0))
    files = [Path("plain.png"), Path("deep.png"), Path("profiled.png")]
    fresh = embed(files, FIXTURES / "backbone-1").features
    monkeypatch.setenv("LOWSHOT_CACHE", str(shutil.copytree(FIXTURES / "cache-1", "cache")))
    marked = np.ones(64, "<f4")
    with closing(sqlite3.connect(next(Path("cache").iterdir()))) as database, database:
        for file in files:
            database.execute("insert into features values (?, ?)", (digest(file.read_bytes()), marked.tobytes()))
    np.testing.assert_allclose(embed(files, FIXTURES / "backbone-1").features, [marked, *fresh[1:]], atol=1e-5)

    backbone = load_backbone(FIXTURES / "backbone-1")
    backbone.preprocessing = replace(backbone.preprocessing, interpolation="bilinear")
    assert embed(files, backbone).computed == 3


def test_a_format_2_backbone_and_its_cache(monkeypatch):
    fresh = embed(PIXELS, FIXTURES / "backbone-2")
    monkeypatch.setenv("LOWSHOT_CACHE", str(shutil.copytree(FIXTURES / "cache-2", "cache")))
    cached = embed(PIXELS, FIXTURES / "backbone-2")
    assert (fresh.computed, cached.computed) == (2, 0)
    np.testing.assert_allclose(fresh.features, cached.features, atol=1e-5)
