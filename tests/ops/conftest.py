"""`ops` runs each test on every backend, device and instruction set that this machine has."""

from types import SimpleNamespace

import pytest
import torch

from lowshot_ext import _sizing
from lowshot_ext._native import C
from tests.gpu.emulation import simulate_cuda
from tests.gpu.interpreter import quicker_interpreter  # noqa: F401
from tests.ops.targets import NATIVE_TARGETS, TARGETS, Ops


def _on_target(target):
    isa_before = C.active_isa()
    threads_before = torch.get_num_threads()
    ops = Ops(target)
    if target.startswith("cpu-native"):
        C.select_isa(target.rsplit("-", 1)[1])
        torch.set_num_threads(max(2, threads_before))  # Even under `make test`, large inputs must be shared out.
    with pytest.MonkeyPatch.context() as patch:
        # Unlike the per-thread override, this also reaches the thread on which autograd runs a GPU's backward.
        patch.setattr(_sizing, "override", SimpleNamespace(as_if_large=ops.large))
        if ops.emulated:
            simulate_cuda(patch)
        yield ops
    C.select_isa(isa_before)
    torch.set_num_threads(threads_before)


@pytest.fixture(params=TARGETS)
def ops(request):
    yield from _on_target(request.param)


@pytest.fixture(params=NATIVE_TARGETS)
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
