"""Which backend runs an op."""

from typing import Literal

import torch
from torch import Tensor

from lowshot_ext._native import LOAD_PROBLEM

Backend = Literal["auto", "native", "triton", "torch"]

_PLAIN = (Tensor, torch.nn.Parameter)
OPS = (
    "covariance",
    "ky_fan_norm",
    "covariance_distance",
    "covariance_distance_to",
    "orthogonality_penalty",
    "class_prototypes",
    "prototype_logits",
    "prototype_log_softmax",
    "prototype_cross_entropy",
    "prototype_topk",
)


def _obstacle(op: str, backend: str, device: str) -> str | None:
    """Why `backend` cannot run `op` on this type of device, or None."""
    if backend == "native":
        return LOAD_PROBLEM if device == "cpu" else f"it has no C++ or CUDA kernel for {device} tensors"
    return "it has no Triton kernel"


def default_backend(op: str, device: str) -> str:
    """What `backend="auto"` picks for ordinary tensors on this type of device."""
    return "native" if device == "cpu" and LOAD_PROBLEM is None else "torch"


def available_backends(op: str, device: str) -> list[str]:
    """The backends that can run `op` on this type of device when they are named."""
    if op not in OPS:
        return []
    return [*(name for name in ("native", "triton") if _obstacle(op, name, device) is None), "torch"]


def _device_type(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else tensor.device.type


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
        return "torch" if wrapped else default_backend(op, _device_type(tensors[0]))
    if wrapped:
        raise RuntimeError(
            f"backend {requested!r} cannot run {op}: it takes plain tensors, not subclasses or those of torch.func; "
            "use backend='auto'"
        )
    return requested


def require_kernel(op: str, backend: str, tensor: Tensor) -> None:
    """A backend that is named explicitly runs or raises. Functions call this, since users may apply them."""
    reason = _obstacle(op, backend, _device_type(tensor))
    if reason:
        raise RuntimeError(f"backend {backend!r} cannot run {op}: {reason}")
