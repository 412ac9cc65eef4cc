"""Every GPU kernel compiles for A100 and H100, on a machine that needs neither."""

import ast
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]
# The least that any card of compute capability 8.x allows a block, and what 9.0 allows.
SHARED_LIMITS = {80: 99 * 1024, 90: 227 * 1024}

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_compiles_without_warnings_or_spills(tmp_path):
    with mock.patch("setuptools.setup"):
        flags = runpy.run_path(ROOT / "setup.py")["NVCC_FLAGS"]
    for source in (ROOT / "csrc").rglob("*.cu"):
        command = ["nvcc", *flags, "-Xptxas=-v", "--Werror=all-warnings", "-c", source, "-o", tmp_path / "cuda.o"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "warning" not in log
        assert sorted(re.findall(r"entry function .* for '(\w+)'", log)) == ["sm_80"] * 4 + ["sm_90"] * 4
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def triton_kernel_names():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "lowshot_ext").rglob("triton_*.py")]
    functions = [node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    return {function.name for function in functions if "entry" in map(ast.unparse, function.decorator_list)}


def test_triton_kernels_compile_within_shared_memory(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py")]
    runs = {sm: subprocess.Popen([*command, str(sm)], env=variables, stdout=subprocess.PIPE) for sm in SHARED_LIMITS}
    for sm, run in runs.items():
        kernels = json.loads(run.communicate()[0])["kernels"]
        assert {kernel["name"] for kernel in kernels} == triton_kernel_names()
        assert max(kernel["shared"] for kernel in kernels) <= SHARED_LIMITS[sm]
        on_tensor_cores = {kernel["name"] for kernel in kernels if kernel["mma"]}
        assert on_tensor_cores >= {"_gram", "_multiply", "_residuals", "_gradients", "distances", "gradient"}
