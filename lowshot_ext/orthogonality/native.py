"""Calls the compiled penalty kernel."""

from typing import Any

import torch
from torch import Tensor

from lowshot_ext._kernel import kernel
from lowshot_ext._native import C, dense, large, workspace
from lowshot_ext.orthogonality.geometry import layer_shape


def outputs(weights: list[Tensor], _layouts: Any, with_gradients: bool) -> list[Tensor]:
    gradients = [weight.new_empty(weight.shape) for weight in weights] if with_gradients else []
    return [weights[0].new_empty(len(weights)), *gradients]


@kernel(outputs)
def penalties(weights: list[Tensor], layouts: list[int], with_gradients: bool) -> list[Tensor]:
    """The squared penalties [L], then each one's gradient. `layouts` is the geometries, end to end."""
    values, *gradients = results = outputs(weights, layouts, with_gradients)
    layers = [layer_shape(weight, layouts[4 * i : 4 * i + 4]) for i, weight in enumerate(weights)]
    is_double, threads = values.dtype == torch.float64, torch.get_num_threads()
    scratch = workspace(C.penalty_workspace(is_double, layers, threads), values)
    C.penalties(is_double, layers, list(map(dense, weights)), values, list(map(large, gradients)), scratch, threads)
    return results
