"""Calls the compiled penalty kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._derivatives import may_overwrite_saved
from lowshot_ext._kernel import kernel
from lowshot_ext._native import C, dense, large, workspace
from lowshot_ext._torch_compat import multiply_each
from lowshot_ext._validation import as_dtype, working_dtype


def _outputs(weights: list[Tensor], _shapes: Any, _scale_free: Any, with_gradients: bool) -> list[Tensor]:
    gradients = [weight.new_empty(weight.shape) for weight in weights] if with_gradients else []
    return [weights[0].new_empty(len(weights)), *gradients]


@kernel(_outputs)
def penalties(weights: list[Tensor], shapes: list[int], scale_free: bool, with_gradients: bool) -> list[Tensor]:
    values, *gradients = results = _outputs(weights, shapes, scale_free, with_gradients)
    is_double, threads = values.dtype == torch.float64, torch.get_num_threads()
    scratch = workspace(C.penalty_workspace(is_double, shapes, scale_free, threads), values)
    arrays = (list(map(dense, weights)), values, list(map(large, gradients)), scratch)
    C.penalties(is_double, shapes, scale_free, *arrays, threads)
    return results


def forward(weights: Sequence[Tensor], shapes: list[int], scale_free: bool, with_gradients: bool) -> list[Tensor]:
    """The squared penalties [L], and then what `backward` needs: here, each one's gradient."""
    dtype = working_dtype(*weights)
    return penalties([as_dtype(weight, dtype) for weight in weights], shapes, scale_free, with_gradients)


def backward(weights: Sequence[Tensor], _shapes: Any, gradients: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """`upstream` is one number for all layers, or one for each."""
    shared = upstream.dim() == 0
    if not may_overwrite_saved():
        gradients = [gradient * (upstream if shared else upstream[i]) for i, gradient in enumerate(gradients)]
    elif upstream.tolist() not in (1, [1] * len(gradients)):
        multiply_each(gradients, upstream if shared else upstream.unbind())
    return [as_dtype(gradient, weight.dtype) for gradient, weight in zip(gradients, weights, strict=True)]
