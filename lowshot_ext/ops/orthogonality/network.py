"""The penalty of a whole network."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowshot_ext._backends import Backend
from lowshot_ext._torch_compat import children_of, own_weight
from lowshot_ext.ops.orthogonality.layers import current_weight, find_layers, matching, settings_of
from lowshot_ext.ops.orthogonality.penalty import penalties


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
        self._model, self._linear = model, linear
        self._exclude = [exclude] if isinstance(exclude, (str, nn.Module)) else list(exclude)
        for entry in self._exclude:
            if not matching(model, entry):
                raise ValueError(f"exclude names {entry!r}, which is not among the model's named_modules()")
        self.squared, self.scale_free, self.backend = squared, scale_free, backend
        self._scan()

    def _scan(self) -> None:
        layers, left_out = find_layers(self._model, self._exclude, self._linear)
        if not layers:
            reasons = sorted(set(left_out.values()))
            raise ValueError("model has no convolution to penalise" + (f" ({'; '.join(reasons)})" if reasons else ""))
        self._layers, self._left_out = layers, left_out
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
        elif children_of(self._modules) != self._children or not all(
            map(operator.is_, map(own_weight, self._weighted), self._weights)
        ):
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
        """One kernel call for each device."""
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
            (names, penalties(weights, settings, self.squared, self.scale_free, self.backend))
            for names, weights, settings in by_device.values()
        ]

    def __call__(self) -> Tensor:
        """The penalty, as a scalar on the first layer's device."""
        first, *others = [values for _, values in self._values()]
        values = torch.cat([first, *[other.to(first.device) for other in others]]) if others else first
        return values.mean() if self.scale_free else values.sum()

    def per_layer(self) -> dict[str, Tensor]:
        """Each layer's penalty by name, with gradients, so that layers can be weighted."""
        return {name: value for names, values in self._values() for name, value in zip(names, values, strict=True)}

    def __repr__(self) -> str:
        return f"OrthogonalityPenalty({len(self.layers)} layers, left_out={self.left_out})"
