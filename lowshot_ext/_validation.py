"""Argument checks that all ops share. Every message names the argument."""

import operator

import torch
from torch import Tensor

from lowshot_ext._torch_compat import dispatch_mode_count, in_func_transform

_REALS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(name: str, tensor: object, like: Tensor | None = None) -> None:
    """Requires a dense tensor, on the device of `like`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {like.device}")


def check_real(name: str, tensor: Tensor, shape: str, min_axes: int, like: Tensor | None = None) -> None:
    """Requires a floating-point tensor. `shape` is how the message spells the shape that is expected."""
    check_tensor(name, tensor, like)
    if tensor.dtype not in _REALS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    if tensor.dim() < min_axes:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def check_integers(name: str, tensor: Tensor, like: Tensor) -> None:
    check_tensor(name, tensor, like)
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")


def check_same_width(first_name: str, first: Tensor, second_name: str, second: Tensor) -> None:
    if first.shape[-1] != second.shape[-1]:
        raise ValueError(f"{first_name} has {first.shape[-1]} dimensions, but {second_name} has {second.shape[-1]}")


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on this tensor's values: it has some, and no graph is being recorded."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or dispatch_mode_count():
        return False
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_range(name: str, indices: Tensor, count: int, ignored: int | None = None) -> bool:
    """Raises for an index outside [0, count), unless looking would stall a GPU or break a graph.

    Returns whether the indices were checked.
    """
    if not (indices.is_cpu and can_read(indices)) or in_func_transform():
        return False
    if indices.numel() == 0:
        return True
    low, high = map(int, indices.aminmax())
    if ignored in (low, high):
        return check_range(name, indices[indices != ignored], count)
    if low < 0 or high >= count:
        raise IndexError(f"{name} must lie in [0, {count}), but holds {low if low < 0 else high}")
    return True


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def integer(name: str, value: int) -> int:
    """Returns `value` as a Python int, or raises if it is a bool or no integer."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return value if isinstance(value, int) else operator.index(value)


def positive_int(name: str, value: int) -> int:
    if type(value) is not int:
        value = integer(name, value)
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return value


def broadcast(first_name: str, first: tuple[int, ...], second_name: str, second: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of two leading shapes."""
    if first == second or not second:
        return tuple(first)
    axes = max(len(first), len(second))
    padded_first = (1,) * (axes - len(first)) + tuple(first)
    padded_second = (1,) * (axes - len(second)) + tuple(second)
    shape = []
    for a, b in zip(padded_first, padded_second, strict=True):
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
