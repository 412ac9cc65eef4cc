"""Calls the compiled penalty kernel."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._derivatives import may_overwrite_saved
from lowshot_ext._kernel import kernel
from lowshot_ext._native import C, dense, large, workspace
from lowshot_ext._torch_compat import multiply_each
from lowshot_ext._validation import as_dtype, working_dtype

# Freeing a workspace of some megabytes makes the C library hand memory back to the system, and the next
# call then pays to fault it in again. So each thread keeps its workspace, unless that is so large that
# the work dwarfs the cost.
_MOST_KEPT_BYTES = 32 << 20


class _Kept(threading.local):
    workspace: Tensor | None = None
    size = 0


_kept = _Kept()


def _outputs(weights: list[Tensor], _shapes: Any, _scale_free: Any, with_gradients: bool, alone: bool) -> list[Tensor]:
    gradients = [weight.new_empty(weight.shape) for weight in weights] if with_gradients else []
    return [weights[0].new_empty(() if alone else len(weights)), *gradients]


@kernel(_outputs)
def penalties(
    weights: list[Tensor], shapes: list[int], scale_free: bool, with_gradients: bool, alone: bool
) -> list[Tensor]:
    values, *gradients = results = _outputs(weights, shapes, scale_free, with_gradients, alone)
    arrays = ([dense(weight) for weight in weights], [large(gradient) for gradient in gradients], values)
    given = (values.dtype is torch.float64, shapes, *arrays, scale_free, torch.get_num_threads())
    if needed := C.penalties(*given, _kept.workspace, _kept.size):
        scratch = workspace(needed, values)
        C.penalties(*given, scratch, needed)
        if needed <= _MOST_KEPT_BYTES:
            _kept.workspace, _kept.size = scratch, needed
    return results


def forward(
    weights: Sequence[Tensor], shapes: list[int], scale_free: bool, with_gradients: bool, alone: bool
) -> list[Tensor]:
    """The squared penalties [L], or a scalar for a weight that is `alone`; then each one's gradient."""
    dtype = working_dtype(*weights)
    return penalties([as_dtype(weight, dtype) for weight in weights], shapes, scale_free, with_gradients, alone)


def backward(_weights: Sequence[Tensor], _shapes: Any, gradients: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """`upstream` is one number for all layers, or one for each."""
    shared = upstream.dim() == 0
    if not may_overwrite_saved():
        gradients = [gradient * (upstream if shared else upstream[i]) for i, gradient in enumerate(gradients)]
    elif upstream.tolist() not in (1, [1] * len(gradients)):
        multiply_each(gradients, upstream if shared else upstream.unbind())
    return list(gradients)  # Autograd converts each to its weight's type.
