"""Which compilers setup.py chooses, and how it calls them. Small scripts stand in for them."""

import os
import platform
import shutil
import sys
from pathlib import Path

import pytest

CUDA_13_0 = "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"


@pytest.fixture
def program(monkeypatch, tmp_path):
    """Leaves only a C++ compiler on the PATH, and returns a function that writes a script."""

    def write(name, script="exit 0", folder="bin"):
        path = tmp_path / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    for name in ("CUDA_HOME", "CXX", "LOWSHOT_CUDA", "LOWSHOT_CUDA_ARCHITECTURES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(Path(write("c++")).parent))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.39"))
    return write


@pytest.mark.parametrize(("glibc", "version"), [("2.9", "==13.0.*"), ("2.41", "==13.0.*"), ("2.42", "~=13.2.2")])
def test_a_machine_without_nvcc_asks_for_one_that_suits_its_glibc(program, setup_script, monkeypatch, glibc, version):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    assert setup_script["build_requirements"]() == [f"cuda-toolkit[nvcc,cudart,cccl]{version}"]


def test_the_users_nvcc_is_used_unless_it_cannot_compile(program, setup_script, monkeypatch, tmp_path):
    from_pypi = program("nvcc", folder="site/nvidia/cu13/bin")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    users = program("nvcc")
    assert (setup_script["build_requirements"](), setup_script["find_nvcc"]()) == ([], users)
    program("nvcc", "exit 1")
    assert (setup_script["build_requirements"](), setup_script["find_nvcc"]()) == ([CUDA_13_0], from_pypi)


def test_no_nvcc_is_fetched_that_would_go_unused(program, setup_script, monkeypatch):
    with monkeypatch.context() as without_cuda:
        without_cuda.setenv("LOWSHOT_CUDA", "0")
        assert setup_script["build_requirements"]() == []
    Path(shutil.which("c++")).unlink()
    assert setup_script["build_requirements"]() == []


def test_native_builds_for_this_machines_gpus_alone(program, setup_script, monkeypatch):
    monkeypatch.setenv("LOWSHOT_CUDA_ARCHITECTURES", "native")
    assert "nvidia-smi listed none" in setup_script["reason_to_skip_cuda"]()
    assert setup_script["build_requirements"]() == []
    program("nvidia-smi", "printf '12.0\\n8.9\\n6.1\\n8.9\\n'")
    assert setup_script["architectures"]("nvcc") == [89, 120]
    assert setup_script["build_requirements"]() == [CUDA_13_0]


@pytest.mark.parametrize(("words", "flags"), [(["g++-15"], ""), (["ccache", "g++-15", "-m64"], " -Xcompiler=-m64")])
def test_nvcc_compiles_and_links_with_cxx(program, setup_script, words, flags):
    compiler = program("g++-15")
    setup_script["COMPILER"][:] = words
    plan = setup_script["build_plan"](Path("_C.so"), program("nvcc"))
    calls = [line for line in plan.splitlines() if f"{os.sep}nvcc " in line]
    assert len(calls) == len(list(setup_script["CSRC"].rglob("*.cu"))) + 1
    assert all(f" -ccbin={compiler}{flags} " in call for call in calls)


def test_a_compiler_that_cannot_build_an_extension_gives_its_first_error(program, setup_script):
    assert setup_script["compiler_problem"]() is None
    program("c++", "echo 'In file x:'; echo 'x:1: fatal error: Python.h: No such file'; echo terminated; exit 1")
    assert "(x:1: fatal error: Python.h: No such file)" in setup_script["compiler_problem"]()
