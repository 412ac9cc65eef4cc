"""`ops` runs each test on every backend, device and instruction set that this machine has."""

import pytest
import torch

import lowshot_ext
from lowshot_ext._backends import OPS
from lowshot_ext._native import C

TARGETS = [*(f"cpu-native-{isa}" for isa in C.supported_isas()), "cpu-torch"]
TARGETS += ["cuda-native", "cuda-triton", "cuda-torch"] if torch.cuda.is_available() else ["cpu-triton"]


class Ops:
    """The public ops on one target. Tests pass and get CPU tensors."""

    def __init__(self, target):
        self.device, self.backend, *_ = target.split("-")
        self.emulated = target == "cpu-triton"
        # Sums by atomic adds, which only GPUs use, may differ in their last bits.
        self.rounding = 1e-6 if self.device == "cuda" else 0

    def backend_for(self, op):
        """Skips an op whose GPU kernel is of the other kind. Any other obstacle fails the test."""
        if self.backend not in ("torch", OPS[op]) and (self.device == "cuda" or self.emulated):
            if op == "covariance":  # the distances' tests use it to make their inputs
                return "torch"
            pytest.skip(f"{op} has no {self.backend} kernel for GPUs")
        return self.backend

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
    before = C.active_isa()
    if target.startswith("cpu-native"):
        C.select_isa(target.rsplit("-", 1)[1])
    yield Ops(target)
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
