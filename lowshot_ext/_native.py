"""Loads the compiled extension and prepares tensors for it."""

import importlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch  # before the extension, so that both use one OpenMP runtime
from torch import Tensor

from lowshot_ext._digest import source_digest
from lowshot_ext._torch_compat import stream_of


def _load() -> tuple[Any, str | None]:
    """Return the extension, or None and the reason."""
    try:
        module = importlib.import_module("lowshot_ext._C")
    except ImportError as error:
        return None, f"the compiled extension did not load ({error}); run `pip install .` in the lowshot checkout"
    sources = Path(__file__).parents[1] / "csrc"
    if (sources / "covariance" / "problem.h").exists() and module.source_digest != source_digest(sources):
        return None, "the compiled extension was built from other sources; run `pip install .` in the lowshot checkout"
    if "LOWSHOT_ISA" in os.environ:
        module.select_isa(os.environ["LOWSHOT_ISA"])
    return module, None


C, LOAD_PROBLEM = _load()
if LOAD_PROBLEM:
    warnings.warn(f"lowshot_ext will use its slower torch backend: {LOAD_PROBLEM}", RuntimeWarning, stacklevel=2)


def run_beside(tensor: Tensor, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` with where to run as its last argument: torch's thread count, or its GPU and stream."""
    if tensor.is_cpu:
        return function(*arguments, torch.get_num_threads())
    return function(*arguments, stream_of(tensor))


def dense(tensor: Tensor) -> Tensor:
    """The same values, laid out as a kernel reads them."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def dense_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else dense(tensor)


def large(buffer: Tensor) -> Tensor:
    """Marks a new buffer that a CPU kernel is about to fill, in case it is large."""
    if buffer.nbytes >= 1 << 22 and buffer.is_cpu:
        C.prefer_huge_pages(buffer, buffer.nbytes)
    return buffer


def workspace(size: int, like: Tensor) -> Tensor:
    """Scratch bytes from torch's allocator, which aligns them to cache lines and accounts for them."""
    return large(like.new_empty(size, dtype=torch.uint8))
