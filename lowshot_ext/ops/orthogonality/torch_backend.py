"""The penalty in plain torch, for any device: a convolution is one matrix per frequency."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot_ext._precision import product
from lowshot_ext._validation import as_dtype, working_dtype
from lowshot_ext.ops.orthogonality.arguments import LayerShape, layer_shapes


def _split_phases(weight: Tensor, shape: LayerShape) -> Tensor:
    """The stride-1 kernel [groups, smaller side, larger side, *taps] that has the same penalty."""
    groups, filters, channels, kernel, phases = shape
    taps = shape.taps
    padding = [amount for axis in (2, 1, 0) for amount in (0, taps[axis] * phases[axis] - kernel[axis])]
    if any(padding):
        weight = F.pad(weight.reshape(groups, filters, channels, *kernel), padding)
    split = weight.reshape(groups, filters, channels, taps[0], phases[0], taps[1], phases[1], taps[2], phases[2])
    matrices = split.permute(0, 1, 2, 4, 6, 8, 3, 5, 7).flatten(2, 5)
    return matrices.transpose(1, 2) if matrices.shape[2] < filters else matrices


def _squared_penalty(weight: Tensor, shape: LayerShape) -> Tensor:
    matrices = _split_phases(weight, shape)
    identity = torch.eye(matrices.shape[1], dtype=matrices.dtype, device=weight.device)
    lags = [2 * taps - 1 for taps in matrices.shape[3:]]
    if math.prod(lags) == 1:
        rows = matrices.flatten(2)
        return (product(rows, rows.mT) - identity).square().sum()
    spectrum = torch.fft.rfftn(matrices, lags, (3, 4, 5)).permute(5, 3, 4, 0, 1, 2).contiguous()
    residual = product(spectrum, spectrum.mH) - identity
    squares = torch.view_as_real(residual).square().flatten(1).sum(1)
    # rfftn leaves out the mirror image of every frequency but the first.
    return (2 * squares.sum() - squares[0]) / math.prod(lags)


def penalty(weight: Tensor, shape: LayerShape, scale_free: bool = False) -> Tensor:
    """One layer's squared penalty."""
    weight = as_dtype(weight, working_dtype(weight))
    if not scale_free:
        return _squared_penalty(weight, shape)
    # Dividing by the largest entry first keeps the squares in range. The result does not depend on it.
    largest = weight.detach().abs().amax()
    is_zero = largest == 0
    weight = weight / largest.masked_fill(is_zero, 1)
    mean_square = weight.square().sum().masked_fill(is_zero, 1) / shape.singular_values
    variance = _squared_penalty(weight * mean_square.rsqrt(), shape).masked_fill(is_zero, 0) / shape.singular_values
    return variance / (1 + variance)


def penalties(weights: Sequence[Tensor], shapes: list[int], scale_free: bool) -> Tensor:
    """The squared penalties [L], for `shapes` as `describe` gives them."""
    layers = zip(weights, layer_shapes(shapes), strict=True)
    return torch.stack([penalty(weight, shape, scale_free) for weight, shape in layers])
