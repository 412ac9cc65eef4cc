"""The CPU kernels run clean under AddressSanitizer and UBSan, on every instruction set."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHOSEN = (
    "cpu-native and (random or edge or explicit or several_tiles or nan or non_finite or empty or class_prototypes)"
)


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    return done.stdout.strip()


@pytest.mark.sanitizers
def test_ops_under_sanitizers(tmp_path):
    for name in ("csrc", "lowshot_ext", "tests", "python_api", "benchmarks"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    flags = {"CXXFLAGS": "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all", "LOWSHOT_CUDA": "0"}
    output_of(sys.executable, "setup.py", "build_ext", "--inplace", cwd=tmp_path, env=os.environ | flags)

    runtimes = [output_of("c++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    variables = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    code = "import lowshot_ext._C as C; print(C.__file__)"
    assert output_of(sys.executable, "-c", code, cwd=tmp_path, env=variables).startswith(str(tmp_path))
    tests = [sys.executable, "-m", "pytest", "-q", "-x", "--capture=no", "tests/ops", "-k", CHOSEN]
    assert " passed" in output_of(*tests, cwd=tmp_path, env=variables)
