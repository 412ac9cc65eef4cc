"""`auto` trusts a GPU kernel only after gpu-check has approved it, and that script still runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import winners
from lowshot_ext import _backends
from lowshot_ext._native import C

ROOT = Path(__file__).parents[2]


def test_every_approval_has_a_committed_result():
    results = [json.loads(path.read_text()) for path in (ROOT / "benchmarks" / "results").glob("*.json")]
    earned = {op for found in results if "checks" in found for op in winners(found["rows"])}
    assert {op for ops in json.loads(_backends.APPROVALS.read_text())["approved"].values() for op in ops} <= earned


@pytest.mark.parametrize(("obstacle", "expected"), [(None, "triton"), ("the driver is too old", "torch")])
def test_auto_needs_an_approval_and_a_kernel_that_loads(monkeypatch, obstacle, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(_backends, "_gpu_obstacle", lambda *_: obstacle)
    monkeypatch.setattr(_backends, "_approved", lambda index: ["covariance"])
    assert _backends.default_backend("covariance", "cuda", 0) == expected
    assert _backends.default_backend("prototype_topk", "cuda", 0) == "torch"


def test_a_kernel_must_win_every_case():
    def row(op, kernel_ms):
        return {"op": op, "ours": {"lowshot torch": {"ms": 2}, "lowshot triton": {"ms": kernel_ms}}}

    alone = {"op": "c", "ours": {"lowshot torch": {"ms": 2}}}
    assert winners([row("a", 1), row("a", 3), row("b", 1), alone]) == ["b"]


@pytest.mark.skipif(not C.cuda or torch.cuda.is_available(), reason="needs a CUDA build and no GPU")
def test_a_cuda_build_without_a_driver_explains_itself():
    assert "CUDA could not select the device" in C.cuda_obstacle(0)
    needed = subprocess.run(["ldd", C.__file__], capture_output=True, text=True, check=True).stdout
    assert "libcuda" not in needed
    assert "libtorch" not in needed


@pytest.mark.slow
def test_gpu_check_rehearses_on_the_cpu(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "gpu_check.py", "--rehearse", tmp_path]
    quick_build = {"CXXFLAGS": "-O0", "LOWSHOT_CUDA": "0"}
    # pytest-benchmark turns itself off if it takes itself for an xdist worker.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, env=variables | quick_build, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    (found,) = [f for f in map(json.loads, map(Path.read_text, tmp_path.glob("*.json"))) if "checks" in f]
    assert {row["op"] for row in found["rows"]} >= set(_backends.OPS)
