"""The settings that turn an image into a network's input. Nothing here needs Pillow or timm."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MIN_SIZE = 16
MAX_SIZE = 1024
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
CROP_MODES = ("center", "squash", "border")


@dataclass(frozen=True)
class Preprocessing:
    """How images are prepared for a backbone. It is saved with the backbone.

    A new field's default must be what older files did, since they lack it.

    Args:
        size: the side, in pixels, of the square that the network sees.
        crop: the share of each side of the square that is kept, about its centre.
        mean: subtracted from red, green and blue, on a scale of 0 to 1.
        std: what they are then divided by.
        interpolation: the filter for resizing, one of `INTERPOLATIONS`.
        crop_mode: how an image becomes square, in timm's words. "center" cuts the longer side, "squash" changes the
            aspect ratio, and "border" pads the shorter side with `mean`.
        mirror: whether an image's features are averaged with its mirror image's, which doubles the network's work.
    """

    size: int
    crop: float = 1.0
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    mirror: bool = False


def normaliser(preprocessing: Preprocessing, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Makes the function that scales pixels as a network expects. That function never waits for the device.

    Args:
        preprocessing: gives the mean and the standard deviation.
        device: where the pixels will be.

    Returns:
        A function from uint8 [n, height, width, 3] to float32 [n, 3, height, width], with channels last in memory.
    """
    mean = 255 * torch.tensor(preprocessing.mean, device=device)
    std = 255 * torch.tensor(preprocessing.std, device=device)
    return lambda pixels: pixels.float().sub_(mean).div_(std).permute(0, 3, 1, 2)
