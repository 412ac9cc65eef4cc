"""Loads the compiled extension and prepares tensors for it."""

import importlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch  # before the extension, so that both use one OpenMP runtime
from torch import Tensor

import lowshot_ext
from lowshot_ext._digest import source_digest
from lowshot_ext._torch_compat import stream_of

_MIN_BYTES_FOR_HUGE_PAGES = 4 << 20
_REINSTALL = "run `pip install .` in the lowshot checkout"


def _build_problem(folders: Iterable[str | Path]) -> str | None:
    """Why the build left kernels out, as setup.py wrote it in the first of these folders that it built for."""
    for folder in folders:
        file = Path(folder) / "_build_problem.txt"
        if file.exists():
            return file.read_text(encoding="utf-8") or None
    return None


def _load() -> tuple[Any, str | None]:
    """Returns the extension, or None and the reason."""
    try:
        module = importlib.import_module("lowshot_ext._C")
    except ImportError as error:
        problem = _build_problem(lowshot_ext.__path__) if isinstance(error, ModuleNotFoundError) else None
        if problem:
            return None, f"lowshot was installed without its kernels, because {problem}, and then {_REINSTALL}"
        return None, f"the compiled extension did not load ({error}); {_REINSTALL}"
    sources = Path(__file__).parents[1] / "csrc"
    if (sources / "covariance" / "problem.h").exists() and module.source_digest != source_digest(sources):
        return None, f"the compiled extension was built from other sources; {_REINSTALL}"
    if "LOWSHOT_ISA" in os.environ:
        module.select_isa(os.environ["LOWSHOT_ISA"])
    return module, None


def _cuda_problem(extension: Any) -> str | None:
    """Why an extension that has loaded has no CUDA kernels, or None if it has them."""
    if extension.cuda:
        return None
    problem = _build_problem([Path(extension.__file__).parent]) or "reinstall it with LOWSHOT_CUDA=1 to see why"
    return f"lowshot was built without its CUDA kernels: {problem}"


_extension, LOAD_PROBLEM = _load()
CUDA_PROBLEM = LOAD_PROBLEM or _cuda_problem(_extension)
if TYPE_CHECKING:
    from lowshot_ext import _C

    C = _C
else:
    C = _extension
if LOAD_PROBLEM:
    warnings.warn(f"lowshot_ext will use its slower torch backend: {LOAD_PROBLEM}", RuntimeWarning, stacklevel=2)


def where_to_run(tensor: Tensor) -> int | tuple[int, int]:
    """A kernel's `where`: torch's thread count for a CPU tensor, and otherwise the tensor's GPU and stream."""
    return torch.get_num_threads() if tensor.is_cpu else stream_of(tensor)


def dense(tensor: Tensor) -> Tensor:
    """The same values, laid out as a kernel reads them."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def dense_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else dense(tensor)


def prefer_huge_pages(buffer: Tensor) -> Tensor:
    """Returns a new buffer that a kernel is about to fill. If it is large and on the CPU, asks for huge pages."""
    if buffer.nbytes >= _MIN_BYTES_FOR_HUGE_PAGES and buffer.is_cpu:
        C.prefer_huge_pages(buffer, buffer.nbytes)
    return buffer


def new_workspace(size: int, like: Tensor) -> Tensor:
    """Scratch bytes from torch's allocator, which aligns them to cache lines and accounts for them."""
    return prefer_huge_pages(like.new_empty(size, dtype=torch.uint8))
