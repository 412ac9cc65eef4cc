"""Argument checks that all ops share. Every message names the argument."""

import operator

import torch
from torch import Tensor

_REALS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(name: str, tensor: object, like: Tensor | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {like.device}")


def check_real(name: str, tensor: Tensor, shape: str, least_axes: int, like: Tensor | None = None) -> None:
    check_tensor(name, tensor, like)
    if tensor.dtype not in _REALS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    if tensor.dim() < least_axes:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def check_integers(name: str, tensor: Tensor, like: Tensor) -> None:
    check_tensor(name, tensor, like)
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")


def check_same_width(first_name: str, first: Tensor, second_name: str, second: Tensor) -> None:
    if first.shape[-1] != second.shape[-1]:
        raise ValueError(f"{first_name} has {first.shape[-1]} dimensions, but {second_name} has {second.shape[-1]}")


def check_range(name: str, indices: Tensor, count: int) -> None:
    """Raise for an index outside [0, count) where looking is free. Elsewhere that item becomes NaN."""
    opaque = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if opaque or type(indices) is not Tensor or not indices.is_cpu or indices.numel() == 0:
        return
    low, high = map(int, indices.aminmax())
    if low < 0 or high >= count:
        raise IndexError(f"{name} must lie in [0, {count}), but holds {low if low < 0 else high}")


def positive_int(name: str, value: int) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return value if isinstance(value, int) else operator.index(value)


def broadcast(first_name: str, first: tuple[int, ...], second_name: str, second: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of two leading shapes."""
    if first == second or not second:
        return tuple(first)
    missing = len(second) - len(first)
    shape = []
    for a, b in zip((1,) * missing + tuple(first), (1,) * -missing + tuple(second), strict=True):
        if a != b and a != 1 and b != 1:
            raise ValueError(
                f"the leading shapes of {first_name} {tuple(first)} and {second_name} {tuple(second)} do not broadcast"
            )
        shape.append(b if a == 1 else a)
    return tuple(shape)


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """Results are float32, or float64 if any input is."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def as_batch(tensor: Tensor, batch: tuple[int, ...], item_axes: int) -> Tensor:
    """Broadcast the leading axes to `batch` and flatten them into one."""
    shape = tensor.shape
    leading = len(shape) - item_axes
    if shape[:leading] != batch:
        tensor = tensor.expand(*batch, *shape[leading:])
    if len(batch) == 1:
        return tensor
    return tensor.flatten(0, len(batch) - 1) if batch else tensor.unsqueeze(0)
