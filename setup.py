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
    *("-std=c++17", "-O3", f"-I{CSRC}", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"),
    *("--threads=2", "-Xptxas=--warn-on-spills"),
]
# From the T4 to Blackwell. Code for one of these also runs on later cards of its generation, such as sm_80's on sm_89.
ARCHITECTURES = [75, 80, 90, 100, 120]
BLACKWELL = 100
# CUDA 13.0 is what torch's own wheels need of the driver.
COMPILER_FROM_PYPI = "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"


def wants_cuda() -> bool:
    return os.environ.get("LOWSHOT_CUDA") != "0"


def chosen_nvcc() -> str | None:
    """The compiler that the user has put on the PATH or under CUDA_HOME."""
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc") or (shutil.which("nvcc", path=f"{home}/bin") if home else None)


def build_requirements() -> list[str]:
    """What pip must add to its isolated environment for this machine."""
    has_wheels = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return [COMPILER_FROM_PYPI] if has_wheels and wants_cuda() and not chosen_nvcc() else []


def find_nvcc() -> str | None:
    """LOWSHOT_CUDA=0 leaves the CUDA kernels out, and 1 insists on them."""
    if not wants_cuda():
        return None
    folders = [*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), "/usr/local/cuda/bin"]
    found = chosen_nvcc() or shutil.which("nvcc", path=os.pathsep.join(folders))
    if not found and os.environ.get("LOWSHOT_CUDA") == "1":
        sys.exit(
            f"LOWSHOT_CUDA=1, but nvcc was not found. Put it on the PATH, or `pip install '{COMPILER_FROM_PYPI}'`."
        )
    return found


def architectures(nvcc: str) -> list[int]:
    """Those that this compiler knows, of ours or of the list in LOWSHOT_CUDA_ARCHITECTURES."""
    if chosen := os.environ.get("LOWSHOT_CUDA_ARCHITECTURES"):
        return sorted(int(number) for number in chosen.split(","))
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=False).stdout.split()
    return [number for number in ARCHITECTURES if f"sm_{number}" in known] or ARCHITECTURES


def architecture_flags(numbers: list[int]) -> list[str]:
    """Machine code for each. Translating to PTX takes long, so it is done once for Blackwell and once for older cards.

    The newest PTX is kept too, and the driver compiles it for cards that have no machine code here.
    """
    older = [number for number in numbers if number < BLACKWELL]
    blackwell = [number for number in numbers if number >= BLACKWELL]
    flags = []
    for virtual, group in ((numbers[0], older), (BLACKWELL, blackwell)):
        if not group:
            continue
        codes = [f"sm_{number}" for number in group]
        if numbers[-1] in group:
            codes.append(f"compute_{virtual}")
        flags.append(f"-gencode=arch=compute_{virtual},code=[{','.join(codes)}]")
    return flags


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
    """The text of build.ninja. Files whose names end in cpu.cpp are compiled once for each instruction set."""
    extra = [*openmp_flags(), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    digest = runpy.run_path(str(ROOT / "lowshot_ext" / "_digest.py"))["source_digest"](CSRC)
    binding_flags = ["-Os", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_paths()["include"]]
    rules = []
    objects = []

    def add(source: Path, variant: str, command: list[str]) -> None:
        objects.append(Path("-".join([*source.relative_to(CSRC).with_suffix("").parts, variant]) + ".o"))
        rules.append(ninja_rule(objects[-1], [source], [*command, "-c", str(source)]))

    kernels = sorted(CSRC.rglob("*cpu.cpp"))
    host_sources = set(CSRC.rglob("*.cpp")) - set(kernels)
    if nvcc:
        numbers = architectures(nvcc)
        names = ", ".join(f"sm_{number}" for number in numbers)
        binding_flags += ["-DLOWSHOT_WITH_CUDA", f'-DLOWSHOT_CUDA_ARCHITECTURES="{names}"']
        cuda_flags = [*NVCC_FLAGS, *architecture_flags(numbers), *shlex.split(os.environ.get("NVCCFLAGS", ""))]
        for source in sorted(CSRC.rglob("*.cu")):
            add(source, "cuda", [nvcc, *cuda_flags])
    else:
        host_sources -= set(CSRC.rglob("gpu/*.cpp"))
    for source in sorted(host_sources):
        stamp = [f'-DLOWSHOT_SOURCE_DIGEST="{digest}"'] if source.name == "module.cpp" else []
        add(source, "host", [*COMPILER, *COMMON_FLAGS, *binding_flags, *stamp, *extra])
    for name, flags in INSTRUCTION_SETS.items():
        for source in kernels:
            add(source, name, [*COMPILER, *COMMON_FLAGS, *flags, f"-DLOWSHOT_ISA={name}", *extra])

    loose_symbols = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    link = [*COMPILER, "-shared", *map(str, objects), *loose_symbols, *extra]
    if nvcc:
        host = [f"-Xcompiler={flag}".replace(",", "\\,") for flag in extra]
        link = [
            nvcc,
            "-shared",
            "--cudart=static",
            f"-L{Path(nvcc).parents[1] / 'lib'}",  # The compiler from PyPI does not find its own runtime.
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
        work = Path(self.build_temp)
        target = Path(self.get_ext_fullpath(ext.name))
        work.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        ninja = shutil.which("ninja") or str(Path(sys.executable).with_name("ninja"))
        nvcc = find_nvcc()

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


setup(
    ext_modules=[Extension("lowshot_ext._C", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=build_requirements(),
)
