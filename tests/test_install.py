"""The product works outside the checkout, when pip installs it from a git URL that holds only the sdist's files.

One compilation thus checks the sdist, the git URL, the wheel, and what a failed CUDA build leaves.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGED = ["csrc", "lowshot_ext", "python_api", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps"]

QUICK_BUILD = {"CXXFLAGS": "-O0", "LOWSHOT_CUDA": "0"}
# It passes the build's trial on an empty file, and fails on a kernel.
BROKEN_NVCC = """#!/bin/sh
case "$*" in *.cu*) echo 'mathcalls.h(206): error: exception specification is incompatible'; exit 2;; esac
"""

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("photo_folder")]


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    folder.mkdir()
    for name in PACKAGED:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.txt", "__pycache__", "*.egg-info")
            )
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def check_installed_copy(site, cwd, backbone):
    where = run(
        sys.executable, "-c", "import lowshot, lowshot_ext._C as C; print(lowshot, C)", cwd=cwd, PYTHONPATH=str(site)
    )
    assert where.count(str(site)) == 2
    assert "cpaan" in run(site / "bin" / "lowshot", "demo", "--episodes", "5", cwd=cwd, PYTHONPATH=str(site))
    assert (cwd / "lowshot-demo.png").exists()
    for line in (
        ["fit", "photos", "--backbone", backbone, "-o", "model"],
        ["predict", "model", "photos", "-o", "out.csv"],
    ):
        run(site / "bin" / "lowshot", *line, cwd=cwd, PYTHONPATH=str(site))
    assert "2/14.png,2," in (cwd / "out.csv").read_text()
    assert (site / "lowshot_ext" / "_C.pyi").exists()


def repository_of_the_sdist(checkout, folder):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", cwd=checkout, **QUICK_BUILD)
    (sdist,) = checkout.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (repository,) = folder.iterdir()
    shutil.copy(ROOT / ".gitignore", repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m."]):
        run("git", *arguments, cwd=repository)
    return repository


def test_an_install_from_a_git_url_of_the_sdist(checkout, tmp_path, backbone_file):
    repository = repository_of_the_sdist(checkout, tmp_path / "an sdist")
    site = tmp_path / "site"
    # pip clones into a temporary folder, whose path then has a space for the build to cope with.
    (tmp_path / "a temporary folder").mkdir()
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(BROKEN_NVCC)
    nvcc.chmod(0o755)
    variables = QUICK_BUILD | {
        "TMPDIR": str(tmp_path / "a temporary folder"),
        "PATH": f"{nvcc.parent}{os.pathsep}{os.environ['PATH']}",
        "LOWSHOT_CUDA": "",
        "LOWSHOT_CUDA_ARCHITECTURES": "90",
    }
    run(*PIP_INSTALL, "--target", site, f"git+{repository.as_uri()}", cwd=tmp_path, **variables)
    check_installed_copy(site, tmp_path, backbone_file)
    info = run(site / "bin" / "lowshot", "info", cwd=tmp_path, PYTHONPATH=str(site))
    assert f"{nvcc} failed (mathcalls.h(206): error: exception specification is incompatible)" in info

    # Python started in the checkout finds the installed binary, until the sources change.
    probe = [sys.executable, "-c", "import lowshot_ext as e; print(e.build_info()['backends']['ky_fan_norm']['cpu'])"]
    assert run(*probe, cwd=checkout, PYTHONPATH=str(site)).strip() == "native"
    (checkout / "csrc" / "new.h").write_text("// changed")
    assert "built from other sources" in run(*probe, cwd=checkout, PYTHONPATH=str(site))


def test_an_install_without_a_compiler_works_and_says_why(checkout, tmp_path):
    site = tmp_path / "site"
    run(*PIP_INSTALL, "--no-compile", "--target", site, checkout, cwd=tmp_path, CXX="no-such-c++", LOWSHOT_CUDA="")
    assert not list(site.rglob("*.so"))
    # An editable install of lowshot would supply its own binary. `-S` leaves it out, with every other path hook.
    folders = os.pathsep.join([str(site), sysconfig.get_paths()["purelib"]])
    lowshot = [sys.executable, "-S", "-m", "lowshot"]
    info = run(*lowshot, "info", cwd=tmp_path, PYTHONPATH=folders)
    assert re.search(r"^extension .*the C\+\+ compiler 'no-such-c\+\+' was not found", info, re.MULTILINE)
    assert re.search(r"^prototype_logits +torch +torch", info, re.MULTILINE)
    assert "cpaan" in run(*lowshot, "demo", "--episodes", "5", cwd=tmp_path, PYTHONPATH=folders)
