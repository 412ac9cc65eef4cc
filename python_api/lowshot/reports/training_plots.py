"""The picture of a backbone's training: its losses, its validation, and each convolution's singular values."""

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from lowshot.io.atomic import PathLike, atomic_write
from lowshot.orthoshot.trainer import History
from lowshot.runtime.torch_state import standard_torch_state

_MIN_GRID_SIDE = 4
_MAX_POINTS_OF_LOSS = 100
_MAX_LABELLED_LAYERS = 6
# The last tenth of the colour map is too pale to see on white.
_COLOUR_RANGE = 0.9


def _without_dilation(layer: nn.Conv2d) -> Tensor:
    """The layer's kernel, with zeros in the gaps that its dilation leaves."""
    filters, channels, height, width = layer.weight.shape
    row_gap, column_gap = layer.dilation
    kernel = torch.zeros(filters, channels, (height - 1) * row_gap + 1, (width - 1) * column_gap + 1)
    kernel[..., ::row_gap, ::column_gap] = layer.weight
    return kernel


def _without_stride(kernel: Tensor, row_stride: int, column_stride: int) -> Tensor:
    """The kernel of a stride-1 convolution with the same singular values, which takes each phase as a channel."""
    height, width = kernel.shape[2:]
    padded = F.pad(kernel, (0, -width % column_stride, 0, -height % row_stride))
    by_phase = padded.unflatten(3, (-1, column_stride)).unflatten(2, (-1, row_stride))
    # From [filters, channels, rows, row phases, columns, column phases], the phases move next to the channels.
    return by_phase.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


@standard_torch_state()
def singular_values(layer: nn.Conv2d) -> Tensor:
    """The singular values of a convolution over a small image that wraps around at its edges.

    Args:
        layer: any 2-D convolution.

    Returns:
        All of them, largest first.
    """
    kernel = _without_stride(_without_dilation(layer), *layer.stride)
    # On such an image, the convolution is one matrix for each frequency and group.
    spectrum = torch.fft.fft2(kernel, [max(_MIN_GRID_SIDE, side) for side in kernel.shape[2:]])
    matrices = spectrum.permute(2, 3, 0, 1).unflatten(2, (layer.groups, -1))
    return torch.linalg.svdvals(matrices).flatten().sort(descending=True).values


def _plot_losses(axes: Axes, history: History) -> None:
    blocks = np.array_split(np.array(history.losses), min(_MAX_POINTS_OF_LOSS, len(history.losses)))
    steps = np.cumsum([len(block) for block in blocks])
    means = np.array([block.mean(0) for block in blocks])
    for name, curve in zip(("task", "weighted penalty"), means.T, strict=True):
        if curve.any():
            axes.semilogy(steps, curve, label=name)
    axes.set(title="Loss", xlabel="step")


def _plot_validations(axes: Axes, history: History) -> None:
    steps, one_shot, five_shots = np.transpose(history.validations)
    axes.plot(steps, one_shot, marker="o", label="1-shot")
    axes.plot(steps, five_shots, marker="o", label="5-shot")
    axes.set(title="Validation accuracy", xlabel="step", ylabel="percent")


def _plot_singular_values(axes: Axes, network: nn.Module) -> None:
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    colours = colormaps["viridis"](np.linspace(0, _COLOUR_RANGE, len(layers)))
    for number, (layer, colour) in enumerate(zip(layers, colours, strict=True), 1):
        values = singular_values(layer).numpy()
        is_labelled = len(layers) <= _MAX_LABELLED_LAYERS or number in (1, len(layers))
        axes.plot(
            np.linspace(0, 1, len(values)), values, color=colour, label=f"layer {number}" if is_labelled else None
        )
    axes.axhline(1, color="grey", linestyle="--", label="orthogonal")
    axes.set(title="Singular values of each convolution", xlabel="share of the values", ylim=0)


def plot_training(path: PathLike, history: History, network: nn.Module) -> None:
    """Writes three charts side by side, as a PNG.

    Args:
        path: the file. It may replace an earlier chart, but no other image.
        history: gives the losses and the validation accuracies.
        network: gives the singular values.
    """
    figure = Figure((14, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    _plot_losses(left, history)
    _plot_validations(middle, history)
    _plot_singular_values(right, network)
    for axes in figure.axes:
        axes.legend()
    with atomic_write(path, ending=".png") as stream:
        figure.savefig(stream, format="png", dpi=90)
