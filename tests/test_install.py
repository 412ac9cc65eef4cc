"""The product works outside the checkout, when pip installs it from a git URL that holds only the sdist's files.

One compilation thus checks the sdist, the git URL and the wheel.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGED = ["csrc", "lowshot_ext", "python_api", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps"]

QUICK_BUILD = {"CXXFLAGS": "-O0", "LOWSHOT_CUDA": "0"}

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
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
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
    variables = QUICK_BUILD | {"TMPDIR": str(tmp_path / "a temporary folder")}
    run(*PIP_INSTALL, "--target", site, f"git+{repository.as_uri()}", cwd=tmp_path, **variables)
    check_installed_copy(site, tmp_path, backbone_file)

    # Python started in the checkout finds the installed binary, until the sources change.
    probe = [sys.executable, "-c", "import lowshot_ext as e; print(e.build_info()['backends']['ky_fan_norm']['cpu'])"]
    assert run(*probe, cwd=checkout, PYTHONPATH=str(site)).strip() == "native"
    (checkout / "csrc" / "new.h").write_text("// changed")
    assert "built from other sources" in run(*probe, cwd=checkout, PYTHONPATH=str(site))
