"""Which backend runs an op."""

import functools
import importlib.util
import json
import os
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from lowshot_ext._native import LOAD_PROBLEM, C

Backend = Literal["auto", "native", "triton", "torch"]

_PLAIN = (Tensor, torch.nn.Parameter)
# Each op, and its kernel on a GPU.
OPS = {
    "covariance": "triton",
    "ky_fan_norm": "native",
    "covariance_distance": "native",
    "covariance_distance_to": "native",
    "orthogonality_penalty": "triton",
    "class_prototypes": "triton",
    "prototype_logits": "triton",
    "prototype_log_softmax": "triton",
    "prototype_cross_entropy": "triton",
    "prototype_topk": "triton",
}
# By compute capability, the ops whose kernel has passed `make gpu-check` and beaten the torch backend.
APPROVALS = Path(__file__).with_name("gpu_approved.json")


def capability(index: int | None = None) -> str:
    return "{}.{}".format(*torch.cuda.get_device_capability(index))


@functools.cache
def _gpu_obstacle(backend: str, index: int) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(index) < (8, 0):
        return "its kernels need an NVIDIA GPU of compute capability 8.0 or more"
    if backend == "triton":
        return None
    with torch.cuda.device(index):
        return C.cuda_obstacle(index) or None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _obstacle(op: str, backend: str, device: str, index: int | None = None) -> str | None:
    """Why `backend` cannot run `op` on this device, or None."""
    if backend == "native" and device == "cpu":
        return LOAD_PROBLEM
    if backend != OPS[op]:
        return "it has no Triton kernel" if backend == "triton" else f"it has no C++ kernel for {device} tensors"
    if backend == "triton" and not _has_triton():
        return "Triton is not installed; run `pip install '.[gpu]'` in the lowshot checkout"
    if device != "cuda":
        interpreted = backend == "triton" and device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted else f"its kernel does not take {device} tensors"
    if backend == "native" and (LOAD_PROBLEM or not C.cuda):
        return LOAD_PROBLEM or "lowshot was built without CUDA; reinstall it with nvcc on the PATH"
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    return _gpu_obstacle(backend, torch.cuda.current_device() if index is None else index)


@functools.cache
def _approved(index: int) -> list[str]:
    return json.loads(APPROVALS.read_text())["approved"].get(capability(index), [])


def default_backend(op: str, device: str, index: int | None = None) -> str:
    """What `backend="auto"` picks for ordinary tensors on this device."""
    if device == "cuda" and torch.cuda.is_available():
        index = torch.cuda.current_device() if index is None else index
        return OPS[op] if op in _approved(index) and not _obstacle(op, OPS[op], device, index) else "torch"
    return "native" if device == "cpu" and LOAD_PROBLEM is None else "torch"


# What `torch.compiler.assume_constant_result` does, without the seconds that it takes to import the compiler.
vars(_obstacle)["_dynamo_marked_constant"] = vars(default_backend)["_dynamo_marked_constant"] = True


def available_backends(op: str, device: str) -> list[str]:
    """The backends that can run `op` on "cpu" or "cuda" when they are named."""
    return [*(name for name in ("native", "triton") if _obstacle(op, name, device) is None), "torch"]


def _place(tensor: Tensor) -> tuple[str, int | None]:
    return ("cpu", None) if tensor.is_cpu else (tensor.device.type, tensor.device.index)


def choose_backend(op: str, requested: str, *tensors: Tensor) -> str:
    """Resolve "auto"."""
    if requested == "torch":
        return requested
    if requested not in ("auto", "native", "triton"):
        raise ValueError(f"backend must be 'auto', 'native', 'triton' or 'torch', got {requested!r}")
    # Kernels read memory directly, and wrapped tensors have none.
    wrapped = torch._C._are_functorch_transforms_active()
    for tensor in tensors:
        wrapped = wrapped or type(tensor) not in _PLAIN
    if requested == "auto":
        return "torch" if wrapped else default_backend(op, *_place(tensors[0]))
    if wrapped:
        raise RuntimeError(
            f"backend {requested!r} cannot run {op}: it takes plain tensors, not subclasses or those of torch.func; "
            "use backend='auto'"
        )
    return requested


def require_kernel(op: str, backend: str, tensor: Tensor) -> None:
    """A backend that is named explicitly runs or raises. Functions call this, since users may apply them."""
    reason = _obstacle(op, backend, *_place(tensor))
    if reason:
        raise RuntimeError(f"backend {backend!r} cannot run {op}: {reason}")
