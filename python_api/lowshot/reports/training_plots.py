"""Loss curves, and each convolution's singular values."""

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor, nn

from lowshot.io.atomic import PathLike, atomic_write
from lowshot.orthoshot.trainer import History

_LEAST_GRID = 4


@torch.no_grad()
def singular_values(layer: nn.Conv2d) -> Tensor:
    """Largest first, for a small image that wraps around: there the convolution is one matrix for each frequency."""
    (down, across), weight = layer.stride, layer.weight.float().cpu()
    taps = weight.new_zeros(
        *weight.shape[:2], *((k - 1) * d + 1 for k, d in zip(weight.shape[2:], layer.dilation, strict=True))
    )
    taps[..., :: layer.dilation[0], :: layer.dilation[1]] = weight
    taps = F.pad(taps, (0, -taps.shape[3] % across, 0, -taps.shape[2] % down))
    # A strided convolution is a plain one over the image's phases.
    phases = taps.unflatten(3, (-1, across)).unflatten(2, (-1, down)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    spectrum = torch.fft.fft2(phases, [max(_LEAST_GRID, side) for side in phases.shape[2:]])
    values = torch.linalg.svdvals(spectrum.permute(2, 3, 0, 1).unflatten(2, (layer.groups, -1))).flatten()
    return values.sort(descending=True).values


def plot_training(path: PathLike, history: History, network: nn.Module) -> None:
    figure = Figure((14, 4), layout="constrained")
    losses, accuracy, spectra = figure.subplots(1, 3)
    blocks = np.array_split(np.array(history.losses), min(100, len(history.losses)))
    means = np.array([block.mean(0) for block in blocks])
    for name, curve in zip(("task", "weighted penalty"), means.T, strict=True):
        if curve.any():
            losses.semilogy(np.cumsum([len(block) for block in blocks]), curve, label=name)
    steps, *scores = np.transpose(history.validations)
    for name, curve in zip(("1-shot", "5-shot"), scores, strict=True):
        accuracy.plot(steps, curve, marker="o", label=name)
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    for number, layer in enumerate(layers):
        values, colour = singular_values(layer), colormaps["viridis"](0.9 * number / max(1, len(layers) - 1))
        label = f"layer {number + 1}" if len(layers) <= 6 or number in (0, len(layers) - 1) else None
        spectra.plot(np.linspace(0, 1, len(values)), values.numpy(), color=colour, label=label)
    spectra.axhline(1, color="grey", linestyle="--", label="orthogonal")
    losses.set(title="Loss", xlabel="step")
    accuracy.set(title="Validation accuracy", xlabel="step", ylabel="percent")
    spectra.set(title="Singular values of each convolution", xlabel="share of the values", ylim=0)
    for axes in figure.axes:
        axes.legend()
    with atomic_write(path) as stream:
        figure.savefig(stream, format="png", dpi=90)
