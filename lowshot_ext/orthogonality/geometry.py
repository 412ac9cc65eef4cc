"""Checks a convolution's settings and reduces them to what the penalty depends on."""

import math
from collections.abc import Sequence

from torch import Tensor

from lowshot_ext import _validation as check

PerAxis = int | Sequence[int]
# The groups, then the period of each of three axes: tap t lands on stride offset t % period.
# Dilation changes nothing else, since it only spreads the lags apart.
Geometry = tuple[int, int, int, int]


def _per_axis(name: str, value: PerAxis, axes: int) -> list[int]:
    if not isinstance(value, (tuple, list)):
        return [check.positive_int(name, value)] * axes  # type: ignore[arg-type]
    if len(value) not in (1, axes):
        raise ValueError(f"{name} must be one integer or {axes}, one for each axis of the kernel, got {value}")
    return [check.positive_int(name, item) for item in value] * (axes // len(value))


def geometry(weight: Tensor, stride: PerAxis, dilation: PerAxis, groups: int) -> Geometry:
    check.check_real("weight", weight, "[N, C / groups, *kernel]", 3)
    axes, groups = weight.dim() - 2, check.positive_int("groups", groups)
    if axes > 3 or weight.numel() == 0:
        raise ValueError(f"weight must be a 1-D, 2-D or 3-D convolution's, and not empty; got {tuple(weight.shape)}")
    if weight.shape[0] % groups:
        raise ValueError(f"groups must divide the weight's {weight.shape[0]} filters, got {groups}")
    periods = [1] * (3 - axes)
    for step, gap in zip(_per_axis("stride", stride, axes), _per_axis("dilation", dilation, axes), strict=True):
        periods.append(step if gap == 1 else step // math.gcd(int(step), int(gap)))
    return groups, periods[0], periods[1], periods[2]


def layer_shape(weight: Tensor, layout: Sequence[int]) -> tuple[int, int, int, list[int], list[int]]:
    """Groups, filters per group, channels, and the kernel and the phases on three axes."""
    filters, channels, *kernel = weight.shape
    kernel = [1] * (3 - len(kernel)) + kernel
    phases = [min(size, period) for size, period in zip(kernel, layout[1:], strict=True)]
    return layout[0], filters // layout[0], channels, kernel, phases
