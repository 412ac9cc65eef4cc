"""Where the op tests run: a device, a backend, and an instruction set or a size of kernel."""

import pytest
import torch

import lowshot_ext
from lowshot_ext._native import C
from lowshot_ext.ops import OPS

NATIVE_TARGETS = [f"cpu-native-{isa}" for isa in C.supported_isas()]
# "large" sends inputs of any size to the kernels for large ones.
if torch.cuda.is_available():
    GPU_TARGETS = ["cuda-kernel", "cuda-kernel-large", "cuda-torch"]
else:
    GPU_TARGETS = ["cpu-kernel", "cpu-kernel-large"]
TARGETS = [*NATIVE_TARGETS, "cpu-torch", *GPU_TARGETS]


def _on(targets):
    return pytest.mark.parametrize("ops", targets, indirect=True)


# Emulation is slow, so a test that no size of tile can affect leaves out the large ones there. A GPU runs both.
_ONE_SIZE = [target for target in GPU_TARGETS if target != "cpu-kernel-large"]
on_one_tile_size = _on([*NATIVE_TARGETS, "cpu-torch", *_ONE_SIZE])
# For what the Python layer does before and after a kernel, which is the same for every instruction set.
once_per_backend = _on([f"cpu-native-{C.active_isa()}", "cpu-torch", *_ONE_SIZE])


class Ops:
    """The public ops on one target. Tests pass and get CPU tensors.

    "kernel" is each op's GPU kernel. On the CPU that runs in Triton's interpreter or the CUDA simulator.
    """

    def __init__(self, target):
        self.device, self.backend, *_ = target.split("-")
        self.emulated = target.startswith("cpu-kernel")
        self.large = target.endswith("large")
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
            if self.large and backend == "triton" and arguments[0].dtype == torch.float64:
                pytest.skip("float64 has one size of tile")
            options = {key: self.moved(value) for key, value in options.items()}
            result = op(*map(self.moved, arguments), **options, backend=backend)
            return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()

        return call
