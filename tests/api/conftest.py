from types import SimpleNamespace

import numpy as np
import pytest


def make_classes(counts, dimensions=16, seed=0, separation=1.0):
    """Classes that share a stretched covariance, so that base classes have something to teach."""
    world, rng = np.random.default_rng(dimensions), np.random.default_rng(seed)
    stretch = np.linalg.qr(world.normal(size=(dimensions, dimensions)))[0] * np.geomspace(3, 0.2, dimensions)
    centres = separation * world.normal(size=(len(counts), dimensions))
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    return (centres[labels] + rng.normal(size=(len(labels), dimensions)) @ stretch.T).astype(np.float32), labels


@pytest.fixture
def classes():
    return make_classes


@pytest.fixture
def data():
    """Eight base classes, two few-shot ones, and queries from all ten."""
    (x, y), (queries, truth) = make_classes([40] * 8 + [5, 1]), make_classes([30] * 10, seed=1)
    return SimpleNamespace(x=x, y=y, queries=queries, truth=truth)
