"""Calls the compiled penalty kernel."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._derivatives import may_overwrite_saved
from lowshot_ext._kernel import kernel
from lowshot_ext._native import C, dense, new_workspace, prefer_huge_pages
from lowshot_ext._torch_compat import multiply_each
from lowshot_ext._validation import as_dtype, working_dtype

# Freeing a workspace of some megabytes makes the C library hand memory back to the system, and the next
# call then pays to fault it in again. So each thread keeps its workspace, unless that is so large that
# the work dwarfs the cost.
_MAX_KEPT_BYTES = 32 << 20


class _ThreadWorkspace(threading.local):
    workspace: Tensor | None = None
    size = 0


_thread_workspace = _ThreadWorkspace()


def _outputs(weights: list[Tensor], _shapes: Any, _free: Any, with_gradients: bool, as_scalar: bool) -> list[Tensor]:
    gradients = [weight.new_empty(weight.shape) for weight in weights] if with_gradients else []
    return [weights[0].new_empty(() if as_scalar else len(weights)), *gradients]


@kernel(_outputs)
def penalties(
    weights: list[Tensor], shapes: list[int], scale_free: bool, with_gradients: bool, as_scalar: bool
) -> list[Tensor]:
    """`forward`, for weights of one type."""
    results = _outputs(weights, shapes, scale_free, with_gradients, as_scalar)
    values, *gradients = results
    weights = [dense(weight) for weight in weights]
    for gradient in gradients:
        prefer_huge_pages(gradient)
    workspace, size = _thread_workspace.workspace, _thread_workspace.size
    # If the workspace is too small, the kernel does nothing but return the size that it needs.
    while needed := C.penalties(
        is_double=values.dtype is torch.float64,
        shapes=shapes,
        weights=weights,
        gradients=gradients,
        values=values,
        scale_free=scale_free,
        threads=torch.get_num_threads(),
        workspace=workspace,
        workspace_bytes=size,
    ):
        workspace, size = new_workspace(needed, values), needed
        if size <= _MAX_KEPT_BYTES:
            _thread_workspace.workspace, _thread_workspace.size = workspace, size
    return results


def forward(
    weights: Sequence[Tensor], shapes: list[int], scale_free: bool, with_gradients: bool, as_scalar: bool
) -> list[Tensor]:
    """The squared penalties [L], or one weight's `as_scalar`; then each one's gradient, which `backward` needs."""
    dtype = working_dtype(*weights)
    return penalties([as_dtype(weight, dtype) for weight in weights], shapes, scale_free, with_gradients, as_scalar)


def backward(_weights: Sequence[Tensor], _shapes: Any, gradients: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """Each weight's gradient. `upstream` is one number for all layers, or one for each."""
    is_shared = upstream.dim() == 0
    if not may_overwrite_saved():
        gradients = [gradient * (upstream if is_shared else upstream[i]) for i, gradient in enumerate(gradients)]
    elif upstream.tolist() not in (1, [1] * len(gradients)):
        multiply_each(gradients, upstream if is_shared else upstream.unbind())
    return list(gradients)  # Autograd converts each to its weight's type.
