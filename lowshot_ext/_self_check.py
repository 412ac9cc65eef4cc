"""Tries an op's GPU kernels on a tiny input before `auto` trusts them with a user's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import lowshot_ext
from lowshot_ext._sizing import as_if_large
from lowshot_ext._threads import in_clean_thread
from lowshot_ext.ops import OPS

_TOLERANCE = 1e-4  # It is looser than the ops' own, since the check looks for faults and not for rounding.


def _test_calls(op: str) -> list[tuple[list[Any], dict[str, Any]]]:
    """Arguments and options that reach each of the op's kernels. They leave the global random state alone."""
    generator = torch.Generator().manual_seed(0)

    def rows(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32) / 4

    queries = rows(2, 11, 37)
    prototypes = rows(2, 5, 37)
    labels = torch.arange(11) % 5
    queries[0, 0] = prototypes[0, 1] + 0.01  # Close pairs take a path of their own.
    steep = rows(2, 12, 12) / torch.arange(1, 13)  # Well separated eigenvalues have well determined gradients.
    calls: dict[str, list[tuple[list[Any], dict[str, Any]]]] = {
        "covariance": [([rows(2, 40, 80)], {})],
        "ky_fan_norm": [([steep, 2], {})],
        "covariance_distance": [([queries, prototypes, 2], {}), ([steep, steep[:, :5] / 2, 2], {})],
        "covariance_distance_to": [([steep.mT @ steep, steep[:, :5] / 2, 2], {})],
        "orthogonality_penalty": [([rows(5, 7, 3, 3)], {}), ([rows(9, 4, 1)], {"scale_free": True})],
        "class_prototypes": [([queries, labels, 5], {})],
        "prototype_logits": [([queries, prototypes], {})],
        "prototype_log_softmax": [([queries, prototypes], {})],
        "prototype_cross_entropy": [([queries, prototypes, labels], {})],
        "prototype_topk": [([queries, prototypes, 2], {})],
    }
    return calls[op]


def _value_and_gradients(
    function: Callable[..., Any], arguments: list[Any], device: str, dtype: torch.dtype
) -> list[Tensor]:
    """Calls `function` with its tensors on `device`, in `dtype`. The results come back in float64 on the CPU."""

    def moved(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if not argument.is_floating_point():
            return argument.to(device)
        return argument.to(device, dtype, copy=True).requires_grad_()

    inputs = [moved(argument) for argument in arguments]
    value = function(*inputs)
    value = value[0] if isinstance(value, tuple) else value
    leaves = [tensor for tensor in inputs if isinstance(tensor, Tensor) and tensor.requires_grad]
    gradients = torch.autograd.grad(value, leaves, value.detach() + 1)
    return [tensor.detach().cpu().double() for tensor in (value, *gradients)]


def _disagreement_with_torch(op: str, backend: str, device: str) -> str | None:
    """Says how far the kernel is from the torch backend, or returns None if it is within the tolerance."""
    sizes = (False, True) if OPS[op].has_large_kernels else (False,)
    # The caller may be autograd's own worker for this device, which then could not run our backward.
    with torch.autograd.set_multithreading_enabled(False):
        for arguments, options in _test_calls(op):
            function = functools.partial(getattr(lowshot_ext, op), **options)
            with_torch = functools.partial(function, backend="torch")
            with_kernel = functools.partial(function, backend=backend)
            expected = _value_and_gradients(with_torch, arguments, "cpu", torch.float64)
            for is_large in sizes:
                with as_if_large(is_large):
                    found = _value_and_gradients(with_kernel, arguments, device, torch.float32)
                for result, reference in zip(found, expected, strict=True):
                    error = ((result - reference).norm() / reference.norm()).item()
                    if not error <= _TOLERANCE:
                        return f"its kernel was {error:.1e} away from the torch backend on a test input"
    return None


def find_fault(op: str, backend: str, device: str) -> str | None:
    """Why this kernel should not be used on this device, or None."""
    try:
        return in_clean_thread(lambda: _disagreement_with_torch(op, backend, device))
    except torch.OutOfMemoryError:
        raise  # A full GPU says nothing about the kernel.
    except Exception as error:  # Compilers and drivers raise errors of many types.
        return f"its kernel could not be built or run ({type(error).__name__}: {error})"
