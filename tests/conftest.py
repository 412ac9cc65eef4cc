import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch, request):
    monkeypatch.setenv("LOWSHOT_CACHE", str(tmp_path_factory.getbasetemp() / f"cache{hash(request.node.nodeid)}"))


@pytest.fixture(scope="session")
def pictures():
    def make(counts, seed=0, noise=10):
        """Noisy 16-pixel copies of one blocky pattern for each class."""
        patterns = np.random.default_rng(0).integers(256, size=(50, 2, 2, 3)).repeat(8, 1).repeat(8, 2)
        labels = np.arange(len(counts)).repeat(counts)
        noisy = np.random.default_rng(seed).normal(patterns[labels], noise)
        return noisy.clip(0, 255).astype(np.uint8), labels

    return make


@pytest.fixture
def photo_folder(pictures, tmp_path):
    from PIL import Image

    for number, (pixels, label) in enumerate(zip(*pictures([5] * 3), strict=True)):
        (tmp_path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / str(label) / f"{number}.png")
    return tmp_path / "photos"


@pytest.fixture(scope="session")
def backbone_file(pictures, tmp_path_factory):
    """A quickly trained Conv-4, so that no test needs the network."""
    from lowshot import train_backbone

    images, labels = pictures([0] * 20 + [8] * 30)
    path = tmp_path_factory.mktemp("backbone") / "net"
    train_backbone(images, range(20, 45), range(45, 50), labels=labels, recipe="plain", steps=20).last.save(path)
    return path


@pytest.fixture
def reduced_precision():
    """Lets float32 products use TF32 or bfloat16, on hardware that has them."""
    torch.set_float32_matmul_precision("medium")
    yield
    assert torch.get_float32_matmul_precision() == "medium"
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def make_classes(counts, dimensions=16, seed=0, separation=1.0):
    """Classes that share a stretched covariance, so that base classes have something to teach."""
    world, rng = np.random.default_rng(dimensions), np.random.default_rng(seed)
    stretch = np.linalg.qr(world.normal(size=(dimensions, dimensions)))[0] * np.geomspace(3, 0.2, dimensions)
    centres = separation * world.normal(size=(len(counts), dimensions))
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    return (centres[labels] + rng.normal(size=(len(labels), dimensions)) @ stretch.T).astype(np.float32), labels


@pytest.fixture(scope="session")
def classes():
    return make_classes


@pytest.fixture(scope="session")
def embeddings():
    def make(counts, seed=0, separation=0.8, dimensions=256):
        """Wide rows about a common offset, as a pretrained backbone gives, in the order of their classes."""
        world, rng = np.random.default_rng(dimensions), np.random.default_rng(seed)
        deviations = np.geomspace(2, 0.4, dimensions)
        centres = 1 + separation * deviations.mean() * world.normal(size=(64, dimensions))
        labels = np.repeat(np.arange(len(counts)), counts)
        return (centres[labels] + deviations * rng.normal(size=(len(labels), dimensions))).astype(np.float32), labels

    return make


@pytest.fixture
def data():
    """Eight base classes, two few-shot ones, and queries from all ten."""
    (x, y), (queries, truth) = make_classes([40] * 8 + [5, 1]), make_classes([30] * 10, seed=1)
    return SimpleNamespace(x=x, y=y, queries=queries, truth=truth)
