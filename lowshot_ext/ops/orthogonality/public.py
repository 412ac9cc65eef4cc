"""The orthogonality penalty of one convolution, and of a whole model."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowshot_ext._backends import Backend, choose_backend
from lowshot_ext._torch_compat import children_of, own_weight
from lowshot_ext.ops.orthogonality import arguments, functions, torch_backend
from lowshot_ext.ops.orthogonality.arguments import PerAxis, Settings
from lowshot_ext.ops.orthogonality.arguments.layers import current_weight, find_layers, matching, settings_of

_NOISE_IN_EPSILONS = 8  # A filter's residual that is no larger than this comes from rounding.


def _square_root(squares: Tensor, weights: Sequence[Tensor], scale_free: bool) -> Tensor:
    """The roots of squared penalties. Where only rounding is left, the value and the gradient are 0."""
    noise = (_NOISE_IN_EPSILONS * torch.finfo(squares.dtype).eps) ** 2
    if scale_free:
        is_zero = squares <= noise
    else:
        is_zero = squares <= torch.stack([squares.new_full((), weight.shape[0] * noise) for weight in weights])
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _squares_by_kernel(settings: Any, backend: str, weights: Sequence[Tensor], scale_free: bool) -> Tensor:
    function = functions.ScaleFreePenaltyFunction if scale_free else functions.OrthogonalityPenaltyFunction
    return function.apply(settings, backend, torch.is_grad_enabled(), *weights)


def _penalties(
    weights: Sequence[Tensor], settings: Sequence[Settings], squared: bool, scale_free: bool, backend: Backend
) -> Tensor:
    """[L] penalties, for weights on one device."""
    chosen = choose_backend("orthogonality_penalty", backend, *weights)
    if chosen == "torch":
        squares = torch_backend.penalties(weights, arguments.describe(weights, settings), scale_free)
    else:
        squares = _squares_by_kernel(settings, chosen, weights, scale_free)
    return squares if squared else _square_root(squares, weights, scale_free)


def orthogonality_penalty(
    weight: Tensor,
    stride: PerAxis = 1,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
    squared: bool = True,
    scale_free: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """How far a convolution is from orthogonal: 0 exactly when all its singular values are 1.

    With A the convolution's matrix under circular padding, this is |A A' - I|_F^2 per output
    position, less the smallest value that a layer of this shape can reach.

    Args:
        weight: [N, C / groups, *kernel] with 1 to 3 kernel axes. Pass a transposed convolution's as it is.
        stride: the convolution's: one integer, or one for each axis.
        dilation: the convolution's: one integer, or one for each axis.
        groups: the convolution's. It must divide N.
        squared: False gives the square root, whose gradient at 0 is 0.
        scale_free: True gives 1 - mean(s^2)^2 / mean(s^4) of the singular values s. That lies in [0, 1) at any
            width, ignores the weight's scale, and is 0 exactly when all singular values are equal.
        backend: "auto", "native" on the CPU, "triton" on a GPU, or "torch".

    Returns:
        A scalar.

    Example:
        >>> import torch
        >>> from lowshot_ext import orthogonality_penalty
        >>> identity = torch.nn.init.dirac_(torch.empty(4, 4, 3, 3))
        >>> round(orthogonality_penalty(identity).item(), 3)
        0.0
        >>> round(orthogonality_penalty(2 * identity).item(), 3)  # four singular values of 2 give 4 * (2^2 - 1)^2
        36.0
    """
    settings = (stride, dilation, groups)
    if squared:
        chosen = choose_backend("orthogonality_penalty", backend, weight)
        if chosen != "torch":
            return _squares_by_kernel(settings, chosen, (weight,), scale_free)
    return _penalties((weight,), (settings,), squared, scale_free, backend).sum()


class OrthogonalityPenalty:
    """Call it to get `orthogonality_penalty` over a model's convolutions: their sum, or if scale-free their mean.

    It reads the model's layers and weights at each call. It is not a module, so it adds nothing to a state dict.

    Args:
        model: any module with convolutions, plain or transposed.
        exclude: modules, or their names with shell wildcards. Everything inside them is left out.
        squared: False takes each layer's square root.
        scale_free: True takes each layer's scale-free form. The result then lies in [0, 1) for any model.
        linear: whether `nn.Linear` layers count too.
        backend: "auto", "native" on the CPU, "triton" on a GPU, or "torch".

    Example:
        >>> from torch import nn
        >>> from lowshot_ext import OrthogonalityPenalty
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, stride=2), nn.Flatten(), nn.Linear(8, 2))
        >>> penalty = OrthogonalityPenalty(model, scale_free=True)
        >>> list(penalty.layers), penalty.left_out
        (['0', '1'], {'3': 'Linear layers need linear=True'})
        >>> (0.1 * penalty()).backward()
        >>> model[0].weight.grad.shape
        torch.Size([8, 3, 3, 3])
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        exclude: str | Iterable[str | nn.Module] = (),
        squared: bool = True,
        scale_free: bool = False,
        linear: bool = False,
        backend: Backend = "auto",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        self._model = model
        self._linear = linear
        self._exclude = [exclude] if isinstance(exclude, (str, nn.Module)) else list(exclude)
        for entry in self._exclude:
            if not matching(model, entry):
                raise ValueError(f"exclude names {entry!r}, which is not among the model's named_modules()")
        self.squared = squared
        self.scale_free = scale_free
        self.backend = backend
        self._scan()

    def _scan(self) -> None:
        layers, left_out = find_layers(self._model, self._exclude, self._linear)
        if not layers:
            reasons = sorted(set(left_out.values()))
            raise ValueError("model has no convolution to penalise" + (f" ({'; '.join(reasons)})" if reasons else ""))
        self._layers = layers
        self._left_out = left_out
        # A later call compares these with the model, which is far quicker than another scan.
        self._modules = list(self._model.modules())
        self._children = [dict(children) for children in children_of(self._modules)]
        self._weighted = [self._model.get_submodule(name) for name in (*layers, *left_out)]
        self._weights = [own_weight(module) for module in self._weighted]

    def _follow_model(self) -> None:
        """Scans again if a module has been added, removed or replaced, or a weight tied or untied."""
        if torch.compiler.is_compiling():
            modules = list(self._model.modules())
            if len(modules) != len(self._modules) or not all(map(operator.is_, modules, self._modules)):
                torch.compiler.disable(self._scan)()
            return
        has_same_modules = children_of(self._modules) == self._children
        if not (has_same_modules and all(map(operator.is_, map(own_weight, self._weighted), self._weights))):
            self._scan()

    @property
    def layers(self) -> dict[str, Any]:
        """The layers that count, by name."""
        self._follow_model()
        return self._layers

    @property
    def left_out(self) -> dict[str, str]:
        """The reason for each layer that looks like a convolution, or is Linear, and does not count."""
        self._follow_model()
        return self._left_out

    def _values(self) -> list[tuple[list[str], Tensor]]:
        """For each device, its layers' names and their penalties, which take one kernel call."""
        self._follow_model()
        is_compiling = torch.compiler.is_compiling()
        by_device: dict[torch.device, tuple[list[str], list[Tensor], list[Any]]] = {}
        for name, layer in self._layers.items():
            weight = current_weight(name, layer)
            names, weights, settings = by_device.setdefault(weight.device, ([], [], []))
            names.append(name)
            # One tensor may not enter a compiled Function twice.
            weights.append(weight.view_as(weight) if is_compiling else weight)
            settings.append(settings_of(layer))
        return [
            (names, _penalties(weights, settings, self.squared, self.scale_free, self.backend))
            for names, weights, settings in by_device.values()
        ]

    def __call__(self) -> Tensor:
        """The penalty of the model as it is now.

        Returns:
            A scalar on the first layer's device: the sum over the layers, or if scale-free their mean.
        """
        first, *others = [values for _, values in self._values()]
        values = torch.cat([first, *[other.to(first.device) for other in others]]) if others else first
        return values.mean() if self.scale_free else values.sum()

    def per_layer(self) -> dict[str, Tensor]:
        """Each layer's own penalty, so that layers can be weighted.

        Returns:
            A differentiable scalar for each name in `layers`.
        """
        return {name: value for names, values in self._values() for name, value in zip(names, values, strict=True)}

    def singular_value_counts(self) -> dict[str, int]:
        """How many singular values each layer has for each output position.

        A layer's penalty sums over those, so dividing by their count makes one loss weight suit any width.

        Returns:
            A count for each name in `layers`.
        """
        counts = {}
        for name, layer in self.layers.items():
            (shape,) = arguments.layer_shapes(arguments.describe([current_weight(name, layer)], [settings_of(layer)]))
            counts[name] = shape.singular_values
        return counts

    def __repr__(self) -> str:
        return f"OrthogonalityPenalty({len(self.layers)} layers, left_out={self.left_out})"
