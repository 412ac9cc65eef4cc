"""Which backend runs an op. Every choice between torch, C++ and Triton is made here."""

import functools
import importlib.util
import os
import warnings
from typing import Any, Literal

import torch
from torch import Tensor

from lowshot_ext import ops
from lowshot_ext._native import CUDA_PROBLEM, LOAD_PROBLEM, C
from lowshot_ext._self_check import find_fault
from lowshot_ext._torch_compat import constant_when_compiling, is_recording_torch_ops
from lowshot_ext.ops import OPS

Backend = Literal["auto", "native", "triton", "torch"]

_PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_MIN_CAPABILITY = {"native": (7, 5), "triton": (8, 0)}
_DEFAULT_ON_CPU = "torch" if LOAD_PROBLEM else "native"
_NO_TRITON = "Triton is not installed; run `pip install '.[gpu]'` in the lowshot checkout"

# What `auto` picks for each op and GPU, once the kernel has been checked there.
_settled: dict[tuple[str, int], str] = {}
# The causes that have been warned of.
_reported: set[str] = set()


def _is_supported(backend: str, index: int) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(index) >= _MIN_CAPABILITY[backend]


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _gpu_obstacle(backend: str, index: int) -> str | None:
    """Why no kernel of `backend` can run on the GPU of this number, or None."""
    if not _is_supported(backend, index):
        major, minor = _MIN_CAPABILITY[backend]
        return f"its kernels need an NVIDIA GPU of compute capability {major}.{minor} or more"
    if backend == "triton":
        return None if _has_triton() else _NO_TRITON
    if CUDA_PROBLEM:
        return CUDA_PROBLEM
    with torch.cuda.device(index):
        return C.cuda_obstacle(index) or None


@constant_when_compiling
def _obstacle(op: str, backend: str, device: str, index: int | None = None) -> str | None:
    """Why `backend` cannot run `op` on this device, or None."""
    if backend == "native" and device == "cpu":
        return LOAD_PROBLEM
    if backend != OPS[op].gpu_backend:
        missing = "Triton kernel" if backend == "triton" else f"C++ kernel for {device} tensors"
        return f"it has no {missing}; use backend='auto'"
    if device != "cuda":
        if backend == "triton" and device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
            return None if _has_triton() else _NO_TRITON
        return f"its kernel does not take {device} tensors"
    if index is None and not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    return _gpu_obstacle(backend, torch.cuda.current_device() if index is None else index)


def _check_and_pick(op: str, index: int) -> str:
    """Returns the GPU backend of `op` if it loads and passes its check, or else "torch". Each cause warns once."""
    backend = OPS[op].gpu_backend
    if not _is_supported(backend, index):
        return _settled.setdefault((op, index), "torch")
    obstacle = _gpu_obstacle(backend, index)
    # The check waits for the GPU, which would break a capture. It runs at the next call outside one.
    if not obstacle and torch.cuda.is_current_stream_capturing():
        return backend
    fault = obstacle or find_fault(op, backend, f"cuda:{index}")
    _settled[op, index] = "torch" if fault else backend
    cause = obstacle or op  # One obstacle stops several ops, but a failed check concerns only this one.
    if fault and cause not in _reported:
        _reported.add(cause)
        warnings.warn(f"{op} will use its slower torch backend on cuda:{index}: {fault}", RuntimeWarning, stacklevel=5)
    return _settled[op, index]


def _check_op(op: str) -> None:
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, got {op!r}")


@constant_when_compiling
def default_backend(op: str, device: str, index: int | None = None) -> str:
    """What `backend="auto"` picks for ordinary tensors. On a GPU, the first call for an op checks its kernels.

    Args:
        op: an op's name, such as "prototype_logits".
        device: a type of device, such as "cpu" or "cuda".
        index: which GPU; by default the current one.

    Returns:
        "native", "triton" or "torch".

    Example:
        >>> from lowshot_ext import default_backend
        >>> default_backend("prototype_logits", "cpu")
        'native'
    """
    _check_op(op)
    if device != "cuda":
        return _DEFAULT_ON_CPU if device == "cpu" else "torch"
    if index is None:
        if not torch.cuda.is_available():
            return "torch"
        index = torch.cuda.current_device()
    return _settled.get((op, index)) or _check_and_pick(op, index)


def is_settled(op: str, tensor: Tensor) -> bool:
    """Whether `auto` will always pick the same for this op on this tensor's device."""
    return not tensor.is_cuda or (op, tensor.get_device()) in _settled


def available_backends(op: str, device: str) -> list[str]:
    """The backends that can run an op when they are named.

    Args:
        op: an op's name, such as "prototype_logits".
        device: "cpu" or "cuda".

    Returns:
        Their names. The last is always "torch".
    """
    _check_op(op)
    kernel_backends = [name for name in ("native", "triton") if _obstacle(op, name, device) is None]
    return [*kernel_backends, "torch"]


def _device_type_and_index(tensor: Tensor) -> tuple[str, int | None]:
    device = tensor.device
    return "cuda" if tensor.is_cuda else device.type, device.index


def choose_backend(op: str, requested: str, *tensors: Tensor) -> str:
    """The backend that will run `op` on these tensors: `requested` itself, or what "auto" stands for."""
    if requested == "torch":
        return requested
    # Kernels read memory directly, and wrapped tensors have none.
    wrapped = is_recording_torch_ops()
    for tensor in tensors:
        wrapped = wrapped or type(tensor) not in _PLAIN_TENSOR_TYPES
    if requested == "auto":
        if wrapped:
            return "torch"
        return _DEFAULT_ON_CPU if tensors[0].is_cpu else default_backend(op, *_device_type_and_index(tensors[0]))
    if requested not in ("native", "triton"):
        raise ValueError(f"backend must be 'auto', 'native', 'triton' or 'torch', got {requested!r}")
    if wrapped:
        raise RuntimeError(
            f"backend {requested!r} cannot run {op}: it takes plain tensors, not subclasses or those of torch.func, "
            "torch.export or torch.jit.trace; use backend='auto'"
        )
    return requested


def require_kernel(op: str, backend: str, tensor: Tensor) -> None:
    """Raises if `backend` cannot run `op` on this tensor. Functions call it too, since users may apply them."""
    if backend == "native" and tensor.is_cpu:
        reason = LOAD_PROBLEM
    else:
        reason = _obstacle(op, backend, *_device_type_and_index(tensor))
    if reason:
        raise RuntimeError(f"backend {backend!r} cannot run {op}: {reason}")


@constant_when_compiling
def _import_backend(package: str, module: str) -> None:
    """Backends are imported when they are first used, since Triton is optional and slow to load."""
    if not hasattr(getattr(ops, package), module):
        importlib.import_module(f"{ops.__name__}.{package}.{module}")


def kernels_for(op: str, backend: str, tensor: Tensor) -> Any:
    """The module that holds a backend's kernels for `op`. Raises if they cannot run on this tensor."""
    require_kernel(op, backend, tensor)
    package = OPS[op].package
    module = backend + "_backend"
    # torch.compile cannot trace an import by name, but it can read the attribute that the import leaves.
    _import_backend(package, module)
    return getattr(getattr(ops, package), module)
