"""The usual few-shot backbones. Each maps images of any size from 16 pixels to unit vectors.

The order and nesting of layers give the names of the weights in saved files, so they must not change.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _convolution_and_norm(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)]


class _ResidualBlock(nn.Module):
    """`depth` convolutions beside a shortcut, with leaky ReLUs of the given negative `slope`."""

    def __init__(self, inputs: int, outputs: int, depth: int, slope: float, stride: int = 1) -> None:
        super().__init__()
        self.slope = slope
        layers = _convolution_and_norm(inputs, outputs, stride=stride)
        for _ in range(depth - 1):
            layers += [nn.LeakyReLU(slope, inplace=True), *_convolution_and_norm(outputs, outputs)]
        self.body = nn.Sequential(*layers)
        keeps_shape = inputs == outputs and stride == 1
        projection = [] if keeps_shape else _convolution_and_norm(inputs, outputs, size=1, stride=stride)
        self.shortcut = nn.Sequential(*projection)

    def forward(self, maps: Tensor) -> Tensor:
        return F.leaky_relu(self.body(maps) + self.shortcut(maps), self.slope, inplace=True)


class UnitVector(nn.Module):
    """The last layer of each network: pools the maps, subtracts `centre` if it is set, and scales to length 1.

    Args:
        side: the maps are averaged down to at most `side` x `side`.
    """

    centre: Tensor | None

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("centre", None)
        self.register_load_state_dict_pre_hook(_make_room_for_centre)

    def pooled(self, maps: Tensor) -> Tensor:
        """Maps [n, channels, height, width] as float32 rows [n, D], neither centred nor normalised."""
        width = maps.shape[-1]
        if min(self.side, width) == 1:
            return F.adaptive_avg_pool2d(maps, 1).flatten(1).float()
        # These are the windows of adaptive pooling to 2 x 2, which has no deterministic backward on CUDA.
        return F.avg_pool2d(maps, (width + 1) // 2, width // 2).flatten(1).float()

    def forward(self, maps: Tensor) -> Tensor:
        """Maps [n, channels, height, width] as unit vectors [n, D]."""
        rows = self.pooled(maps)
        return F.normalize(rows if self.centre is None else rows - self.centre)


def _make_room_for_centre(layer: UnitVector, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Creates the buffer for a saved centre, since torch loads nothing into a buffer that is None."""
    if layer.centre is None and prefix + "centre" in weights:
        layer.centre = torch.empty_like(weights[prefix + "centre"])


def unit_vector_layer(network: nn.Module) -> UnitVector | None:
    """Returns the last layer of one of lowshot's own networks, and None for any other `network`."""
    return network[-1] if isinstance(network, nn.Sequential) and isinstance(network[-1], UnitVector) else None


def conv4(widths: tuple[int, ...] = (64, 64, 64, 64), side: int = 2) -> nn.Module:
    """The Conv-4 of Vinyals et al. (2016), with the given channels in each block, and maps averaged to `side`."""
    blocks = []
    for inputs, outputs in pairwise((3, *widths)):
        convolution, norm = _convolution_and_norm(inputs, outputs)
        # Pooling comes before batch norm and ReLU, which then have a quarter of the work.
        blocks.append(nn.Sequential(convolution, nn.MaxPool2d(2), norm, nn.ReLU(inplace=True)))
    return nn.Sequential(*blocks, UnitVector(side))


def resnet10() -> nn.Module:
    """ResNet-18 with one block in each stage, for larger images. It gives 512 features."""
    stem = [*_convolution_and_norm(3, 64, size=7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)]
    blocks = [
        _ResidualBlock(inputs, outputs, depth=2, slope=0, stride=outputs // inputs)
        for inputs, outputs in pairwise((64, 64, 128, 256, 512))
    ]
    return nn.Sequential(*stem, *blocks, UnitVector(1))


def resnet12() -> nn.Module:
    """The ResNet-12 of few-shot papers. It gives 640 features."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 64, 160, 320, 640)):
        layers += [_ResidualBlock(inputs, outputs, depth=3, slope=0.1), nn.MaxPool2d(2)]
    # The last block is pooled by averaging instead.
    return nn.Sequential(*layers[:-1], UnitVector(1))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "conv4": conv4,
    # The same work as conv4, with less of it on the largest maps, and 3.4 times the weights.
    "conv4-tapered": lambda: conv4((32, 64, 128, 256), side=1),
    "conv4-wide": lambda: conv4((96, 192, 384, 512)),
    "resnet10": resnet10,
    "resnet12": resnet12,
}
