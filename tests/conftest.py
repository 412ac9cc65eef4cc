import os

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


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    """Triton's interpreter patches its language again at every nested call. Once a launch for each module is enough."""
    from triton.runtime import interpreter

    from tests.gpu.emulation import tensor_core_product

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    dot = interpreter.InterpreterBuilder.create_dot

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            scope = patch(function)
            # Triton 3.6's own fails on current numpy, for a loop with a bound that is known only at run time.
            interpreter.tl.tensor.__index__ = lambda value: int(value.handle.data.item())
            return scope

    def truncating_dot(builder, a, b, total, *options):
        """The interpreter's own product rounds to nearest, which hides the drift of long sums."""
        if a.data.dtype != np.float16:
            return dot(builder, a, b, total, *options)
        return interpreter.TensorHandle(tensor_core_product(a.data, b.data, total.data), total.dtype.scalar)

    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(interpreter.InterpreterBuilder, "create_dot", truncating_dot)
        changes.setattr(interpreter, "_patch_lang", patch_once)
        changes.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: patched.clear() or launch(*a, **k))
        yield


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
