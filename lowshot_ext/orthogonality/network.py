"""The penalty of a whole network."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from lowshot_ext._backends import Backend
from lowshot_ext.orthogonality.penalty import penalties

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _excluded(model: nn.Module, exclude: Iterable[str | nn.Module]) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    found: set[nn.Module] = set()
    for entry in exclude:
        matches = [m for name, m in named if (fnmatchcase(name, entry) if isinstance(entry, str) else m is entry)]
        if not matches:
            raise ValueError(f"exclude names {entry!r}, which is not among the model's named_modules()")
        found.update(inner for module in matches for inner in module.modules())
    return found


class OrthogonalityPenalty:
    """Call it to get the sum of `orthogonality_penalty` over a model's convolutions.

    It reads the weights at each call and is not a module, so it adds nothing to a state dict.

    Args:
        model: any module with convolutions, plain or transposed.
        exclude: modules, or their names with shell wildcards. Everything inside them is left out.
        squared: False sums each layer's square root.

    Attributes:
        layers: the convolutions that count, by name.
        left_out: the reason for each layer that looks like a convolution and does not count.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        exclude: str | Iterable[str | nn.Module] = (),
        squared: bool = True,
        backend: Backend = "auto",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        excluded = _excluded(model, [exclude] if isinstance(exclude, (str, nn.Module)) else exclude)
        self.squared, self.backend = squared, backend
        self.layers: dict[str, Any] = {}
        self.left_out: dict[str, str] = {}
        owners: dict[tuple[Any, ...], str] = {}
        for name, module in model.named_modules():
            weight = module._parameters.get("weight")
            if not isinstance(module, _CONVOLUTIONS):
                shaped = weight is not None and not isinstance(weight, nn.UninitializedParameter) and weight.dim() > 2
                if shaped or (hasattr(module, "kernel_size") and hasattr(module, "weight")):
                    self.left_out[name] = f"{type(module).__name__} is not a torch.nn convolution"
                continue
            use = (id(module if weight is None else weight), module.stride, module.dilation, module.groups)
            if module in excluded:
                self.left_out[name] = "excluded"
            elif owners.setdefault(use, name) != name:
                self.left_out[name] = f"shares its weight with {owners[use]}"
            else:
                self.layers[name] = module
        if not self.layers:
            raise ValueError("model has no convolution to penalise" + (" outside exclude" if excluded else ""))

    def _values(self) -> list[tuple[list[str], Tensor]]:
        """One kernel call for each device."""
        by_device: dict[torch.device, list[tuple[str, Tensor, Any]]] = {}
        for name, layer in self.layers.items():
            weight = layer.weight
            if isinstance(weight, nn.UninitializedParameter):
                raise RuntimeError(f"layer {name!r} has no weight yet; run the model once first")
            # One tensor may not enter a compiled Function twice.
            weight = weight.view_as(weight) if torch.compiler.is_compiling() else weight
            by_device.setdefault(weight.device, []).append((name, weight, (layer.stride, layer.dilation, layer.groups)))
        return [
            (
                [e[0] for e in entries],
                penalties([e[1] for e in entries], [e[2] for e in entries], self.squared, self.backend),
            )
            for entries in by_device.values()
        ]

    def __call__(self) -> Tensor:
        first, *others = [values.sum() for _, values in self._values()]
        return sum([other.to(first.device) for other in others], first)

    def per_layer(self) -> dict[str, Tensor]:
        """Each layer's penalty by name, with gradients, so that layers can be weighted."""
        return {name: value for names, values in self._values() for name, value in zip(names, values, strict=True)}

    def __repr__(self) -> str:
        return f"OrthogonalityPenalty({len(self.layers)} layers, left_out={self.left_out})"
