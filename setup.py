"""Builds lowshot_ext._C with ninja. Nothing here imports torch, so one binary serves every torch."""

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from itertools import takewhile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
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
# From the T4 to Blackwell. Code for one of these also runs on later GPUs of its generation, such as sm_80's on sm_89.
ARCHITECTURES = [75, 80, 90, 100, 120]
BLACKWELL = 100
# pip hides a build's output, so the reason for leaving kernels out is kept in this file. lowshot_ext._native reads it.
PROBLEM_FILE = "_build_problem.txt"
MAX_CAUSE_LENGTH = 400


def cause_of_failure(command: list[str], source: str = "", *, show_output: bool = False) -> str | None:
    """Runs a compiler or ninja, with `source` as its input. Returns its first error, or None if it succeeds."""
    try:
        done = subprocess.run(
            command, input=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False
        )
    except OSError as error:
        return error.strerror
    if show_output:
        print(done.stdout, flush=True)
    if done.returncode == 0:
        return None
    lines = done.stdout.strip().splitlines() or [f"exit status {done.returncode}"]
    errors = [line for line in lines if re.search(r"\b(error|fatal) *:", line)]
    return " ".join((errors or lines[-1:])[0].split())[:MAX_CAUSE_LENGTH]


def compiler_problem() -> str | None:
    """Why this machine cannot compile any extension for Python, or None if it can."""
    if not shutil.which(COMPILER[0]):
        return f"the C++ compiler '{COMPILER[0]}' was not found; install g++ or set CXX"
    command = [*COMPILER, "-std=c++17", "-fsyntax-only", "-isystem", sysconfig.get_paths()["include"], "-xc++", "-"]
    cause = cause_of_failure(command, "#include <Python.h>\n#include <optional>\n")
    return cause and f"'{shlex.join(COMPILER)}' failed ({cause}); install a C++17 compiler and Python's headers"


def host_compiler_flags() -> list[str]:
    """Makes nvcc use CXX. It takes only a program, so a launcher such as ccache is dropped, and flags go apart."""
    programs = list(takewhile(lambda word: not word.startswith("-"), COMPILER))
    return [f"-ccbin={shutil.which(programs[-1]) or programs[-1]}", *for_host_compiler(COMPILER[len(programs) :])]


def for_host_compiler(flags: list[str]) -> list[str]:
    """The flags, wrapped so that nvcc hands them on."""
    return [f"-Xcompiler={flag}".replace(",", "\\,") for flag in flags]


def nvcc_works(nvcc: str) -> bool:
    """Whether it compiles an empty file. A toolkit that is too old for CXX or for glibc does not."""
    return cause_of_failure([nvcc, *host_compiler_flags(), "-x", "cu", "-c", os.devnull, "-o", os.devnull]) is None


def nvcc_requirement() -> str:
    """NVIDIA's compiler on PyPI, in the oldest release that works with this machine's C library.

    CUDA 13.0 is the driver that torch's own wheels need, but its headers clash with glibc 2.42 over `rsqrt`.
    Machine code from 13.2 runs on that driver too. Its PTX does not, which only GPUs outside ARCHITECTURES need.
    """
    glibc = tuple(int(part) for part in re.findall(r"\d+", platform.libc_ver()[1]))
    return "cuda-toolkit[nvcc,cudart,cccl]" + ("~=13.2.2" if glibc >= (2, 42) else "==13.0.*")


def installed_nvcc() -> str | None:
    """The compiler that the user has put on the PATH or under CUDA_HOME."""
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc") or (shutil.which("nvcc", path=f"{home}/bin") if home else None)


def find_nvcc() -> str | None:
    """The first compiler that works, of the user's, PyPI's and the usual folder's. Failing that, the first found."""
    folders = [*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), "/usr/local/cuda/bin"]
    candidates = [installed_nvcc(), *(shutil.which("nvcc", path=folder) for folder in folders)]
    found = [nvcc for nvcc in candidates if nvcc]
    return next(filter(nvcc_works, found), found[0] if found else None)


def local_architectures() -> list[int]:
    """The compute capabilities of this machine's GPUs, such as 89, without those that are too old for the kernels."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    numbers = {int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)}
    return sorted(number for number in numbers if number >= ARCHITECTURES[0])


def reason_to_skip_cuda() -> str | None:
    """The setting that leaves the CUDA kernels out, in words, or None if they are wanted."""
    if os.environ.get("LOWSHOT_CUDA") == "0":
        return "LOWSHOT_CUDA was 0"
    if os.environ.get("LOWSHOT_CUDA_ARCHITECTURES") == "native" and not local_architectures():
        return "they were to be built for this machine's GPUs alone, and nvidia-smi listed none that they run on"
    return None


def build_requirements() -> list[str]:
    """What pip must add to its isolated environment for this machine."""
    has_wheels = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    if not has_wheels or reason_to_skip_cuda() or not shutil.which(COMPILER[0]):
        return []
    nvcc = installed_nvcc()
    return [] if nvcc and nvcc_works(nvcc) else [nvcc_requirement()]


def architectures(nvcc: str) -> list[int]:
    """Those that LOWSHOT_CUDA_ARCHITECTURES asks for, or else those of ARCHITECTURES that this compiler knows."""
    if chosen := os.environ.get("LOWSHOT_CUDA_ARCHITECTURES"):
        return local_architectures() if chosen == "native" else sorted(int(number) for number in chosen.split(","))
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=False).stdout.split()
    return [number for number in ARCHITECTURES if f"sm_{number}" in known] or ARCHITECTURES


def architecture_flags(numbers: list[int]) -> list[str]:
    """Machine code for each. Translating to PTX takes long, so it is done once for Blackwell and once for older GPUs.

    The newest PTX is kept too, and the driver compiles it for GPUs that have no machine code here.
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
    return [] if cause_of_failure(command, "#include <omp.h>\nint main() {}") else ["-fopenmp"]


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
            add(source, "cuda", [nvcc, *host_compiler_flags(), *cuda_flags])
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
        link = [
            nvcc,
            *host_compiler_flags(),
            "-shared",
            "--cudart=static",
            f"-L{Path(nvcc).parents[1] / 'lib'}",  # The compiler from PyPI does not find its own runtime.
            "--no-device-link",
            "-Xlinker=--exclude-libs=ALL",
            *map(str, objects),
            *for_host_compiler(extra),
        ]
    header = "rule compile\n  command = $line -MMD -MF $out.d\n  depfile = $out.d\n  description = $in\n"
    header += "rule link\n  command = $line\n  description = $out\n"
    return "".join([header, *rules, ninja_rule(library, objects, link)])


def run_ninja(library: Path, nvcc: str | None) -> str | None:
    """Builds `library` in its own folder. Returns the first error, or None if it was built."""
    (library.parent / "build.ninja").write_text(build_plan(Path(library.name), nvcc))
    ninja = shutil.which("ninja") or str(Path(sys.executable).with_name("ninja"))
    return cause_of_failure([ninja, "-C", str(library.parent)], show_output=True)


def build_with_cuda(library: Path) -> str | None:
    """Builds `library` with its CUDA kernels. Returns why it could not, or None."""
    if reason := reason_to_skip_cuda():
        return reason
    nvcc = find_nvcc()
    if not nvcc:
        return f"nvcc was not found; put it on the PATH, or let pip fetch '{nvcc_requirement()}' for an isolated build"
    cause = run_ninja(library, nvcc)
    return cause and f"the build with {nvcc} failed ({cause})"


class NinjaBuild(build_ext):
    """Builds as much as this machine can: all the kernels, the CPU's alone, or none."""

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        library = Path(self.build_temp) / target.name
        for path in (target, library):
            path.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)

        cannot_compile = compiler_problem()
        problem = cannot_compile or build_with_cuda(library)
        if problem and os.environ.get("LOWSHOT_CUDA") == "1":
            sys.exit(f"LOWSHOT_CUDA=1, but {problem}")
        target.with_name(PROBLEM_FILE).write_text(problem or "", encoding="utf-8")
        if cannot_compile:
            self.warn(f"lowshot is installed without its kernels: {problem}")
            return
        if problem:
            self.warn(f"lowshot is built without its CUDA kernels: {problem}")
            if cause := run_ninja(library, nvcc=None):
                sys.exit(f"lowshot's extension did not compile: {cause}")
        shutil.copy(library, target)

    def copy_extensions_to_source(self) -> None:
        """For an editable install. Nothing of an earlier build is left to contradict this one."""
        for name in (Path(self.get_ext_filename("lowshot_ext._C")).name, PROBLEM_FILE):
            built = Path(self.build_lib) / "lowshot_ext" / name
            in_source = ROOT / "lowshot_ext" / name
            in_source.unlink(missing_ok=True)
            if built.exists():
                shutil.copy(built, in_source)


setup(
    ext_modules=[Extension("lowshot_ext._C", sources=[], optional=True)],
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=build_requirements(),
)
