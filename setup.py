"""Builds lowshot_ext._C with ninja. Nothing here imports torch, so one binary serves every torch."""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
COMMON_FLAGS = [
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fopenmp-simd", f"-I{CSRC}"),
]
# Oldest first. The linker keeps the first copy of an inline function that several builds emit.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-march=haswell", "-mtune=skylake"]
    INSTRUCTION_SETS["avx512"] = ["-march=skylake-avx512", "-mprefer-vector-width=512"]
NVCC_FLAGS = [
    *("-std=c++17", "-O3", "-lineinfo", f"-I{CSRC}", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"),
    *("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]", "--threads=2"),
    "-Xptxas=--warn-on-spills",
]


def find_nvcc() -> str | None:
    """LOWSHOT_CUDA=0 leaves the CUDA kernels out, and 1 insists on them."""
    if os.environ.get("LOWSHOT_CUDA") == "0":
        return None
    found = shutil.which("nvcc") or shutil.which("nvcc", path=os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin")
    if not found and os.environ.get("LOWSHOT_CUDA") == "1":
        sys.exit("LOWSHOT_CUDA=1, but nvcc is neither on the PATH nor under CUDA_HOME.")
    return found


def openmp_flags() -> list[str]:
    # torch for macOS bundles an OpenMP runtime that aborts beside a second one.
    if sys.platform == "darwin":
        return []
    command = [*COMPILER, "-fopenmp", "-xc++", "-", "-o", os.devnull]
    probe = subprocess.run(command, input=b"#include <omp.h>\nint main() {}", capture_output=True, check=False)
    return ["-fopenmp"] if probe.returncode == 0 else []


def ninja_rule(output: Path, inputs: list[Path], command: list[str]) -> str:
    def escape(path: Path) -> str:
        return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    line = shlex.join([*command, "-o", str(output)]).replace("$", "$$")
    rule = "compile" if output.suffix == ".o" else "link"
    return f"build {escape(output)}: {rule} {' '.join(map(escape, inputs))}\n  line = {line}\n"


def build_plan(library: Path, nvcc: str | None) -> str:
    extra = [*openmp_flags(), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    digest = runpy.run_path(str(ROOT / "lowshot_ext" / "_digest.py"))["source_digest"](CSRC)
    python = ["-Os", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_paths()["include"]]
    rules, objects = [], []

    def add(source: Path, variant: str, command: list[str]) -> None:
        objects.append(Path(f"{source.parent.name}-{source.stem}-{variant}.o"))
        rules.append(ninja_rule(objects[-1], [source], [*command, "-c", str(source)]))

    if nvcc:
        python.append("-DLOWSHOT_WITH_CUDA")
        for source in sorted(CSRC.rglob("*.cu")):
            add(source, "cuda", [nvcc, *NVCC_FLAGS, *shlex.split(os.environ.get("NVCCFLAGS", ""))])
    kernels = sorted(CSRC.rglob("*cpu.cpp"))
    for source in sorted(set(CSRC.rglob("*.cpp")) - set(kernels)):
        stamp = [f'-DLOWSHOT_SOURCE_DIGEST="{digest}"'] if source.name == "module.cpp" else []
        add(source, "host", [*COMPILER, *COMMON_FLAGS, *python, *stamp, *extra])
    for name, flags in INSTRUCTION_SETS.items():
        for source in kernels:
            add(source, name, [*COMPILER, *COMMON_FLAGS, *flags, f"-DLOWSHOT_ISA={name}", *extra])

    loose_symbols = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    link = [*COMPILER, "-shared", *map(str, objects), *loose_symbols, *extra]
    if nvcc:  # it knows where its static runtime is
        host = [f"-Xcompiler={flag}".replace(",", "\\,") for flag in extra]
        link = [
            nvcc,
            "-shared",
            "--cudart=static",
            "--no-device-link",
            "-Xlinker=--exclude-libs=ALL",
            *map(str, objects),
            *host,
        ]
    header = "rule compile\n  command = $line -MMD -MF $out.d\n  depfile = $out.d\n  description = $in\n"
    header += "rule link\n  command = $line\n  description = $out\n"
    return "".join([header, *rules, ninja_rule(library, objects, link)])


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if not shutil.which(COMPILER[0]):
            sys.exit(f"lowshot needs a C++17 compiler, and '{COMPILER[0]}' was not found. Install g++ or set CXX.")
        work, target = Path(self.build_temp), Path(self.get_ext_fullpath(ext.name))
        work.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        ninja, nvcc = shutil.which("ninja") or str(Path(sys.executable).with_name("ninja")), find_nvcc()

        def builds(nvcc: str | None) -> bool:
            (work / "build.ninja").write_text(build_plan(Path(target.name), nvcc))
            return subprocess.run([ninja, "-C", work], check=False).returncode == 0

        built = builds(nvcc)
        # An old toolkit, or one that rejects the host compiler, should not cost the user the CPU kernels.
        if not built and nvcc and os.environ.get("LOWSHOT_CUDA") != "1":
            self.warn(f"the build with {nvcc} failed, so lowshot is built without its CUDA kernels")
            built = builds(None)
        if not built:
            sys.exit("lowshot's extension did not compile; the compiler's messages are above.")
        shutil.copy(work / target.name, target)


setup(ext_modules=[Extension("lowshot_ext._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
