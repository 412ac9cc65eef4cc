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


def build_plan(work: Path, library: Path) -> str:
    extra = [*openmp_flags(), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    digest = runpy.run_path(str(ROOT / "lowshot_ext" / "_digest.py"))["source_digest"](CSRC)
    python = ["-Os", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_paths()["include"]]
    rules, objects = [], []

    def add(source: Path, variant: str, command: list[str]) -> None:
        objects.append(work / f"{source.parent.name}-{source.stem}-{variant}.o")
        rules.append(ninja_rule(objects[-1], [source], [*command, "-c", str(source)]))

    kernels = sorted(CSRC.rglob("*cpu.cpp"))
    for source in sorted(set(CSRC.rglob("*.cpp")) - set(kernels)):
        stamp = [f'-DLOWSHOT_SOURCE_DIGEST="{digest}"'] if source.name == "module.cpp" else []
        add(source, "host", [*COMPILER, *COMMON_FLAGS, *python, *stamp, *extra])
    for name, flags in INSTRUCTION_SETS.items():
        for source in kernels:
            add(source, name, [*COMPILER, *COMMON_FLAGS, *flags, f"-DLOWSHOT_ISA={name}", *extra])

    loose_symbols = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    link = [*COMPILER, "-shared", *map(str, objects), *loose_symbols, *extra]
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
        (work / "build.ninja").write_text(build_plan(Path(), Path(target.name)))
        subprocess.run([shutil.which("ninja") or str(Path(sys.executable).with_name("ninja")), "-C", work], check=True)
        shutil.copy(work / target.name, target)


setup(ext_modules=[Extension("lowshot_ext._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
