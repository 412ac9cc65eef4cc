"""Every GPU kernel compiles for the GPUs that we support, on a machine that needs none of them."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The most shared memory that each compute capability allows a block. CUDA kernels ask the GPU, or use under 48 KB.
SHARED_LIMITS = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}


@pytest.mark.slow
@pytest.mark.parametrize("source", sorted((ROOT / "csrc").rglob("*.cu")), ids=lambda path: path.name)
def test_cuda_compiles_without_warnings_or_spills(setup_script, source, tmp_path):
    if not (nvcc := setup_script["find_nvcc"]()):
        pytest.skip("needs nvcc")
    numbers = [75, *SHARED_LIMITS]
    flags = [*setup_script["NVCC_FLAGS"], *setup_script["architecture_flags"](numbers), "--Werror=all-warnings"]
    command = [
        nvcc,
        *setup_script["host_compiler_flags"](),
        *flags,
        "-Xptxas=-v",
        "-c",
        source,
        "-o",
        tmp_path / "cuda.o",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    log = done.stderr
    assert done.returncode == 0, [line for line in log.splitlines() if "error" in line]
    assert "warning" not in log
    assert set(re.findall(r"entry function .* for 'sm_(\d+)'", log)) == set(map(str, numbers))
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def triton_kernel_names():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "lowshot_ext").rglob("*.py")]
    functions = [node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    return {function.name for function in functions if "entry" in map(ast.unparse, function.decorator_list)}


@pytest.fixture(scope="module")
def compiled_triton_kernels(tmp_path_factory):
    """By compute capability. It takes another process, since this one may be using Triton's interpreter."""
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), *map(str, SHARED_LIMITS)]
    return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_LIMITS)
def test_triton_kernels_fit_and_are_pipelined_on_tensor_cores(compiled_triton_kernels, capability):
    kernels = compiled_triton_kernels[str(capability)]
    assert {kernel["target"] for kernel in kernels} == {capability}
    assert {kernel["name"] for kernel in kernels} == triton_kernel_names()
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_LIMITS[capability]
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert {kernel["name"] for kernel in kernels if kernel["mma"]} >= {"_gram", "_multiply"}

    products = [kernel for kernel in kernels if kernel["halves"]]
    assert sorted(kernel["name"] for kernel in products) == ["gradients"] * 2 + ["residuals"] * 2
    for kernel in products:
        assert kernel["cp.async"] >= 12
        assert kernel["wgmma" if capability == 90 else "mma"] >= 6
