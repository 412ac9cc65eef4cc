"""Checks a convolution's settings and reduces them to what the penalty depends on.

The module `layers` finds those settings, and the weights, in a model.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowshot_ext import _validation as check

PerAxis = int | Sequence[int]
# A convolution's stride, dilation and groups.
Settings = tuple[PerAxis, PerAxis, int]

_MAX_AXES = 3
_NUMBERS_PER_LAYER = 3 + 2 * _MAX_AXES  # groups, filters and channels; then each axis's size and phases
_MAX_REMEMBERED = 256


class LayerShape(NamedTuple):
    """All that the penalty needs to know of a convolution, with its kernel padded to three axes.

    On each axis, tap t belongs to phase t % phases, which is the stride offset that it lands on.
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
        """The input channels of a group, with each phase counted as a channel of its own."""
        return self.channels * math.prod(self.phases)

    @property
    def singular_values(self) -> int:
        """How many singular values the convolution has for each output position."""
        return self.groups * min(self.filters, self.columns)


def _per_axis(name: str, value: PerAxis, axes: int) -> list[int]:
    if not isinstance(value, (tuple, list)):
        return [check.positive_int(name, value)] * axes  # type: ignore[arg-type]
    if len(value) not in (1, axes):
        raise ValueError(f"{name} must be one integer or {axes}, one for each axis of the kernel, got {value}")
    return [check.positive_int(name, item) for item in value] * (axes // len(value))


def _phase_count(size: int, stride: int, dilation: int) -> int:
    """How many stride offsets the taps of one axis land on."""
    if dilation == 1:
        return min(size, stride)
    return min(size, stride // math.gcd(int(stride), int(dilation)))


def _flat_shape(weight: Tensor, stride: PerAxis, dilation: PerAxis, groups: int) -> list[int]:
    """The fields of the layer's `LayerShape`, end to end."""
    check.check_real("weight", weight, "[N, C / groups, *kernel]", 3)
    groups = check.positive_int("groups", groups)
    axes = weight.dim() - 2
    if axes > _MAX_AXES or weight.numel() == 0:
        raise ValueError(f"weight must be a 1-D, 2-D or 3-D convolution's, and not empty; got {tuple(weight.shape)}")
    filters, channels, *kernel = weight.shape
    if filters % groups:
        raise ValueError(f"groups must divide the weight's {filters} filters, got {groups}")
    strides = _per_axis("stride", stride, axes)
    dilations = _per_axis("dilation", dilation, axes)
    phases = [_phase_count(*axis) for axis in zip(kernel, strides, dilations, strict=True)]
    missing_axes = [1] * (_MAX_AXES - axes)
    return [groups, filters // groups, channels, *missing_axes, *kernel, *missing_axes, *phases]


def _flat_shapes(weights: Sequence[Tensor], settings: Sequence[Settings]) -> list[int]:
    for weight in weights[1:]:
        check.check_tensor("each weight", weight, weights[0])
    numbers = []
    for weight, (stride, dilation, groups) in zip(weights, settings, strict=True):
        numbers += _flat_shape(weight, stride, dilation, groups)
    return numbers


def _are_plain_integers(settings: Sequence[Settings]) -> bool:
    """Whether all settings are ints. As keys, 1.0 and True equal 1, and would skip the checks by finding its entry."""
    for setting in settings:
        for value in setting:
            if type(value) is tuple:
                for item in value:
                    if type(item) is not int:
                        return False
            elif type(value) is not int:
                return False
    return True


_remembered: dict[Any, list[int]] = {}


def describe(weights: Sequence[Tensor], settings: Sequence[Settings]) -> list[int]:
    """Checks layers, and returns their shapes as one flat list, which is how kernels take them.

    A training loop asks about the same layers at every step, so answers are remembered.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not _are_plain_integers(settings):
        return _flat_shapes(weights, settings)
    try:
        key = (*[(weight.shape, weight.dtype, weight.device, weight.layout) for weight in weights], *settings)
        numbers = _remembered.get(key)
    except (AttributeError, TypeError):  # A weight is not a tensor, or a layer's settings are a list.
        return _flat_shapes(weights, settings)
    if numbers is None:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        numbers = _remembered[key] = _flat_shapes(weights, settings)
    return numbers


def layer_shapes(numbers: Sequence[int]) -> list[LayerShape]:
    """Each layer's `LayerShape`, from the flat list that `describe` returns."""
    shapes = []
    for first in range(0, len(numbers), _NUMBERS_PER_LAYER):
        groups, filters, channels, *per_axis = numbers[first : first + _NUMBERS_PER_LAYER]
        kernel = tuple(per_axis[:_MAX_AXES])
        phases = tuple(per_axis[_MAX_AXES:])
        shapes.append(LayerShape(groups, filters, channels, kernel, phases))
    return shapes
