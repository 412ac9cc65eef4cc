"""The penalty in plain torch, for any device: a convolution is one matrix per frequency."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot_ext._validation import working_dtype
from lowshot_ext.orthogonality.geometry import Geometry, layer_shape


def split_phases(weight: Tensor, layout: Geometry) -> Tensor:
    """The stride-1 kernel [groups, smaller side, larger side, *taps] that has the same penalty."""
    groups, filters, channels, kernel, phases = layer_shape(weight, layout)
    taps = [(size + count - 1) // count for size, count in zip(kernel, phases, strict=True)]
    padding = [amount for axis in (2, 1, 0) for amount in (0, taps[axis] * phases[axis] - kernel[axis])]
    padded = F.pad(weight.reshape(groups, filters, channels, *kernel), padding)
    split = padded.reshape(groups, filters, channels, taps[0], phases[0], taps[1], phases[1], taps[2], phases[2])
    matrices = split.permute(0, 1, 2, 4, 6, 8, 3, 5, 7).flatten(2, 5)
    return matrices.transpose(1, 2) if matrices.shape[2] < filters else matrices


def _gram(rows: Tensor) -> Tensor:
    """Keeps its input's precision inside an autocast region."""
    device = rows.device.type
    if not torch.is_autocast_enabled(device):
        return rows @ rows.mT
    with torch.autocast(device, enabled=False):
        return rows @ rows.mT


def penalty(weight: Tensor, layout: Geometry) -> Tensor:
    matrices = split_phases(weight.to(working_dtype(weight)), layout)
    identity = torch.eye(matrices.shape[1], dtype=matrices.dtype, device=weight.device)
    lags = [2 * taps - 1 for taps in matrices.shape[3:]]
    if math.prod(lags) == 1:
        return (_gram(matrices.flatten(2)) - identity).square().sum()
    spectrum = torch.fft.rfftn(matrices, lags, (3, 4, 5)).permute(5, 3, 4, 0, 1, 2).contiguous()
    residual = spectrum @ spectrum.mH - identity
    squares = torch.view_as_real(residual).square().flatten(1).sum(1)
    # rfftn leaves out the mirror image of every frequency but the first.
    return (2 * squares.sum() - squares[0]) / math.prod(lags)
