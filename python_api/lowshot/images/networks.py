"""The usual few-shot backbones. Each maps images of any size from 16 pixels to unit vectors."""

from collections.abc import Callable
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

LEAST_SIZE = 16


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int, slope: float, stride: int = 1) -> None:
        super().__init__()
        self.slope, self.body = slope, nn.Sequential(*_convolution(inputs, outputs, 3, stride))
        for _ in range(depth - 1):
            self.body.extend(nn.Sequential(nn.LeakyReLU(slope, True), *_convolution(outputs, outputs)))
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Sequential(*([] if same else _convolution(inputs, outputs, 1, stride)))

    def forward(self, maps: Tensor) -> Tensor:
        return F.leaky_relu(self.body(maps) + self.shortcut(maps), self.slope, True)


class _UnitVector(nn.Module):
    """Averages the last maps down to at most `side` x `side`."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, maps: Tensor) -> Tensor:
        return F.normalize(F.adaptive_avg_pool2d(maps, min(self.side, maps.shape[-1])).flatten(1).float())


def conv4(widths: tuple[int, ...] = (64, 64, 64, 64)) -> nn.Module:
    """Pooling comes before batch norm and ReLU, which then have a quarter of the work."""
    layers = (_convolution(*pair) for pair in pairwise((3, *widths)))
    blocks = (nn.Sequential(convolution, nn.MaxPool2d(2), norm, nn.ReLU(True)) for convolution, norm in layers)
    return nn.Sequential(*blocks, _UnitVector(2))


def resnet10() -> nn.Module:
    blocks = (
        _Residual(inputs, outputs, 2, 0, outputs // inputs) for inputs, outputs in pairwise((64, 64, 128, 256, 512))
    )
    return nn.Sequential(*_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), *blocks, _UnitVector(1))


def resnet12() -> nn.Module:
    layers = [part for pair in pairwise((3, 64, 160, 320, 640)) for part in (_Residual(*pair, 3, 0.1), nn.MaxPool2d(2))]
    return nn.Sequential(*layers[:-1], _UnitVector(1))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "conv4": conv4,
    "conv4-wide": lambda: conv4((96, 192, 384, 512)),
    "resnet10": resnet10,
    "resnet12": resnet12,
}
