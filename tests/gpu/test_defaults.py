"""`auto` uses a GPU kernel once it has passed a check, and the script that checks a GPU still runs."""

import json
import os
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import lowshot_ext as ext
from lowshot_ext import _backends, _self_check
from lowshot_ext._native import C
from lowshot_ext.ops import OPS
from lowshot_ext.ops.prototypes.native_backend import cuda
from tests.gpu.emulation import simulate_cuda

ROOT = Path(__file__).parents[2]
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU stands in for the GPU")


@pytest.fixture
def checks(monkeypatch):
    """Makes the CPU stand in for GPU 0, and returns the list of ops that get checked on it."""
    checked = []

    def find_fault(op, backend, device):
        checked.append(op)
        return _self_check.find_fault(op, backend, "cpu")

    simulate_cuda(monkeypatch)
    stand_ins = {"_settled": {}, "_reported": set(), "_gpu_obstacle": lambda *_: None, "find_fault": find_fault}
    for name, value in stand_ins.items():
        monkeypatch.setattr(_backends, name, value)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 9))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return checked


def picked(op):
    return ext.default_backend(op, "cuda", 0)


@without_a_gpu
@pytest.mark.parametrize("op", OPS)
def test_auto_picks_each_kernel_after_one_check_that_disturbs_nothing(checks, op):
    random_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), warnings.catch_warnings(action="error"):
        assert [picked(op), picked(op)] == [OPS[op].gpu_backend] * 2
    assert checks == [op]
    assert torch.equal(torch.get_rng_state(), random_state)


@without_a_gpu
@pytest.mark.parametrize(("op", "sizes"), [("ky_fan_norm", [False]), ("class_prototypes", [False, True])])
def test_the_check_tries_large_kernels_only_where_an_op_has_them(checks, monkeypatch, op, sizes):
    tried = []
    monkeypatch.setattr(_self_check, "as_if_large", lambda is_large: tried.append(is_large) or nullcontext())
    assert (picked(op), tried) == ("native", sizes)


@without_a_gpu
@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_a_faulty_kernel_warns_once_and_gives_way(checks, monkeypatch, fault):
    """Only the kernels for large inputs are at fault here, and a tiny input must still find that out."""
    product = cuda.product_of_halves
    monkeypatch.setattr(cuda, "product_of_halves", lambda a, b: 1.01 * product(a, b) if fault == "wrong" else 1 / 0)
    with pytest.warns(RuntimeWarning, match="away from the torch" if fault == "wrong" else "ZeroDivision") as caught:
        assert [picked("prototype_logits"), picked("prototype_logits")] == ["torch", "torch"]
    assert len(caught) == 1
    assert picked("class_prototypes") == "native"


@without_a_gpu
def test_kernels_that_do_not_load_warn_once_for_all_their_ops(checks, monkeypatch):
    monkeypatch.setattr(_backends, "_gpu_obstacle", lambda *_: "the driver is too old")
    with pytest.warns(RuntimeWarning, match="the driver is too old") as caught:
        assert {picked(op) for op in OPS} == {"torch"}
    assert (len(caught), checks) == (1, [])


@without_a_gpu
def test_the_first_warning_says_why_the_cuda_build_failed(monkeypatch):
    for name, value in {"_settled": {}, "_reported": set(), "CUDA_PROBLEM": "nvcc: unsupported GNU version"}.items():
        monkeypatch.setattr(_backends, name, value)
    monkeypatch.setattr(_backends, "_gpu_obstacle", _backends._gpu_obstacle.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 9))
    with pytest.warns(RuntimeWarning, match="slower torch backend on cuda:0: nvcc: unsupported GNU version"):
        assert picked("prototype_logits") == "torch"


@without_a_gpu
def test_a_t4_gets_the_cuda_kernels_and_no_warning(checks, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    with warnings.catch_warnings(action="error"):
        assert [picked("prototype_topk"), picked("orthogonality_penalty")] == ["native", "torch"]


@without_a_gpu
def test_the_check_waits_until_a_capture_is_over(checks, monkeypatch):
    with monkeypatch.context() as during:
        during.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert (picked("ky_fan_norm"), checks) == ("native", [])
    assert (picked("ky_fan_norm"), checks) == ("native", ["ky_fan_norm"])


@without_a_gpu
@pytest.mark.parametrize("op", ["prototype_cross_entropy", "covariance_distance"])
def test_the_check_can_run_while_a_graph_is_being_compiled(checks, op):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + (picked(op) == "native"), fullgraph=True, backend="aot_eager")
    assert compiled(torch.zeros(())) == 1
    assert checks == [op]


@pytest.mark.skipif(not C.cuda or torch.cuda.is_available(), reason="needs a CUDA build and no GPU")
def test_a_cuda_build_without_a_driver_explains_itself():
    assert "CUDA could not select the device" in C.cuda_obstacle(0)
    needed = subprocess.run(["ldd", C.__file__], capture_output=True, text=True, check=True).stdout
    assert "libcuda" not in needed
    assert "libtorch" not in needed


@pytest.mark.slow
def test_gpu_check_rehearses_on_the_cpu(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "gpu_check.py", "--rehearse", tmp_path]
    # pip stops short of compiling, and the later steps use the extension that this process has loaded.
    no_build = {"PIP_DRY_RUN": "1"}
    # pytest-benchmark turns itself off if it takes itself for an xdist worker.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, env=variables | no_build, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    (found,) = [f for f in map(json.loads, map(Path.read_text, tmp_path.glob("*.json"))) if "checks" in f]
    assert found["checks"] == dict.fromkeys(
        ["build", "op tests", "GPU tests", "memcheck", "racecheck", "timings"], "passed"
    )
    assert {row["op"] for row in found["rows"]} >= set(OPS)
