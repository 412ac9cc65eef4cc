"""`ops` runs each test on every backend, device and instruction set that this machine has."""

from types import SimpleNamespace

import pytest
import torch

import lowshot_ext
from lowshot_ext import _sizing
from lowshot_ext._native import C
from lowshot_ext.ops import OPS
from tests.gpu.emulation import simulate_cuda
from tests.gpu.interpreter import quicker_interpreter  # noqa: F401

TARGETS = [*(f"cpu-native-{isa}" for isa in C.supported_isas()), "cpu-torch"]
# "large" sends inputs of any size to the kernels for large ones.
if torch.cuda.is_available():
    TARGETS += ["cuda-kernel", "cuda-kernel-large", "cuda-torch"]
else:
    TARGETS += ["cpu-kernel", "cpu-kernel-large"]


class Ops:
    """The public ops on one target. Tests pass and get CPU tensors.

    "kernel" is each op's GPU kernel. On the CPU that runs in Triton's interpreter or the CUDA simulator.
    """

    def __init__(self, target):
        self.device, self.backend, *_ = target.split("-")
        self.emulated, self.large = target.startswith("cpu-kernel"), target.endswith("large")
        # Sums by atomic adds, which only GPUs use, may differ in their last bits.
        self.rounding = 1e-6 if self.device == "cuda" or self.emulated else 0

    def backend_for(self, op):
        if self.backend != "kernel":
            return self.backend
        if self.large and not OPS[op].has_large_kernels:
            pytest.skip(f"{op} has the same kernels for every size")
        if self.emulated and op.startswith(("covariance_distance", "ky_fan")):
            pytest.skip("tests/gpu/test_simulator.py runs this kernel")
        return OPS[op].gpu_backend

    def moved(self, value):
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def __getattr__(self, name):
        op, backend = getattr(lowshot_ext, name), self.backend_for(name)

        def call(*arguments, **options):
            options = {key: self.moved(value) for key, value in options.items()}
            result = op(*map(self.moved, arguments), **options, backend=backend)
            return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()

        return call


def _on_target(target):
    before, ops = C.active_isa(), Ops(target)
    if target.startswith("cpu-native"):
        C.select_isa(target.rsplit("-", 1)[1])
    with pytest.MonkeyPatch.context() as patch:
        # Unlike the per-thread override, this also reaches the thread on which autograd runs a GPU's backward.
        patch.setattr(_sizing, "override", SimpleNamespace(as_if_large=ops.large))
        if ops.emulated:
            simulate_cuda(patch)
        yield ops
    C.select_isa(before)


@pytest.fixture(params=TARGETS)
def ops(request):
    yield from _on_target(request.param)


@pytest.fixture(params=[target for target in TARGETS if target.startswith("cpu-native")])
def native_ops(request):
    """For shapes that are chosen by how the CPU kernels share out their work."""
    yield from _on_target(request.param)


@pytest.fixture(params=[1, 2, 5], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param
