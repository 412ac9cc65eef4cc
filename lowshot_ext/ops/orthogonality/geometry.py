"""Checks a convolution's settings and reduces them to what the penalty depends on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowshot_ext import _validation as check

PerAxis = int | Sequence[int]
# A convolution's stride, dilation and groups.
Settings = tuple[PerAxis, PerAxis, int]
_MOST_REMEMBERED = 256


class LayerShape(NamedTuple):
    """On each of three axes, tap t belongs to phase t % phases, which is the stride offset that it lands on.

    Dilation changes nothing else, since it only spreads the lags apart.
    """

    groups: int
    filters: int  # in each group
    channels: int
    kernel: tuple[int, ...]
    phases: tuple[int, ...]

    @property
    def taps(self) -> tuple[int, ...]:
        """The size of each phase's kernel."""
        return tuple([check.ceil_div(size, count) for size, count in zip(self.kernel, self.phases, strict=True)])

    @property
    def lags(self) -> int:
        """How many lags the self-convolution has, which is also how many real planes its transform has."""
        return math.prod([2 * taps - 1 for taps in self.taps])

    @property
    def columns(self) -> int:
        """Each phase acts as a channel of its own."""
        return self.channels * math.prod(self.phases)

    @property
    def singular_values(self) -> int:
        """How many the convolution has for each output position."""
        return self.groups * min(self.filters, self.columns)


def _per_axis(name: str, value: PerAxis, axes: int) -> list[int]:
    if not isinstance(value, (tuple, list)):
        return [check.positive_int(name, value)] * axes  # type: ignore[arg-type]
    if len(value) not in (1, axes):
        raise ValueError(f"{name} must be one integer or {axes}, one for each axis of the kernel, got {value}")
    return [check.positive_int(name, item) for item in value] * (axes // len(value))


def _numbers(weight: Tensor, stride: PerAxis, dilation: PerAxis, groups: int) -> list[int]:
    check.check_real("weight", weight, "[N, C / groups, *kernel]", 3)
    axes, groups = weight.dim() - 2, check.positive_int("groups", groups)
    if axes > 3 or weight.numel() == 0:
        raise ValueError(f"weight must be a 1-D, 2-D or 3-D convolution's, and not empty; got {tuple(weight.shape)}")
    filters, channels, *kernel = weight.shape
    if filters % groups:
        raise ValueError(f"groups must divide the weight's {filters} filters, got {groups}")
    phases = []
    for size, step, gap in zip(
        kernel, _per_axis("stride", stride, axes), _per_axis("dilation", dilation, axes), strict=True
    ):
        phases.append(min(size, step if gap == 1 else step // math.gcd(int(step), int(gap))))
    missing = [1] * (3 - axes)
    return [groups, filters // groups, channels, *missing, *kernel, *missing, *phases]


def _checked_numbers(weights: Sequence[Tensor], settings: Sequence[Settings]) -> list[int]:
    for weight in weights[1:]:
        check.check_tensor("each weight", weight, weights[0])
    return [number for weight, setting in zip(weights, settings, strict=True) for number in _numbers(weight, *setting)]


_remembered: dict[Any, list[int]] = {}


def describe(weights: Sequence[Tensor], settings: Sequence[Settings]) -> list[int]:
    """Checks layers, and returns their shapes as the nine numbers of each, end to end, which is how kernels take them.

    A training loop asks about the same layers at every step, so answers are remembered.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return _checked_numbers(weights, settings)
    try:
        key = (*[(weight.shape, weight.dtype, weight.device, weight.layout) for weight in weights], *settings)
        numbers = _remembered.get(key)
    except (AttributeError, TypeError):  # A weight is not a tensor, or a setting is a list.
        return _checked_numbers(weights, settings)
    if numbers is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        numbers = _remembered[key] = _checked_numbers(weights, settings)
    return numbers


NUMBERS_PER_LAYER = 9


def layer_shapes(numbers: Sequence[int]) -> list[LayerShape]:
    """Reads what `describe` returns."""
    layers = [numbers[first : first + NUMBERS_PER_LAYER] for first in range(0, len(numbers), NUMBERS_PER_LAYER)]
    return [LayerShape(layer[0], layer[1], layer[2], tuple(layer[3:6]), tuple(layer[6:])) for layer in layers]
