"""Files that a release wrote. Never write them again: add new ones beside them when a format changes."""

import shutil
from pathlib import Path

import numpy as np

from lowshot import embed

FIXTURES = Path(__file__).parents[1] / "fixtures"
PIXELS = (np.arange(2 * 16 * 16 * 3) ** 2 % 251).astype(np.uint8).reshape(2, 16, 16, 3)


def test_a_backbone_and_its_cache(tmp_path, monkeypatch):
    fresh = embed(PIXELS, FIXTURES / "backbone-1")
    monkeypatch.setenv("LOWSHOT_CACHE", str(shutil.copytree(FIXTURES / "cache-1", tmp_path / "cache")))
    cached = embed(PIXELS, FIXTURES / "backbone-1")
    assert (fresh.computed, cached.computed) == (2, 0)
    np.testing.assert_allclose(fresh.features, cached.features, atol=1e-5)
