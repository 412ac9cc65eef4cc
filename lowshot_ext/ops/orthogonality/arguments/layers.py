"""Which of a model's layers the penalty covers, and the weight that each one applies."""

import types
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from lowshot_ext._torch_compat import forward_pre_hooks, own_weight, pruned_name
from lowshot_ext.ops.orthogonality.arguments import Settings

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTION_FUNCTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_TRIAL_IMAGE_SIDE = 64


def matching(model: nn.Module, entry: str | nn.Module) -> list[nn.Module]:
    """The modules that an entry of `exclude` names."""
    named = model.named_modules(remove_duplicate=False)
    if isinstance(entry, str):
        return [module for name, module in named if fnmatchcase(name, entry)]
    return [module for _, module in named if module is entry]


class _Convolved(Exception):
    """Carries the weight of the first convolution out of a forward pass."""


class _StopAtConvolution(TorchFunctionMode):
    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _CONVOLUTION_FUNCTIONS:
            raise _Convolved(args[1] if len(args) > 1 else kwargs["weight"])
        return function(*args, **(kwargs or {}))


def _changes_its_weight(layer: Any) -> bool:
    """Whether a subclass convolves with something other than its `weight`, as timm's StdConv2d does.

    Its forward is tried on meta tensors, which hold no values, so the layer's state cannot change.
    """
    kind: Any = parametrize.type_before_parametrizations(layer)
    if any(kind.forward is plain.forward for plain in _CONVOLUTIONS) or own_weight(layer) is None:
        return False
    try:
        state = {name: tensor.to("meta") for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}
        shape = (1, layer.in_channels, *[_TRIAL_IMAGE_SIDE] * len(layer.kernel_size))
        images = torch.empty(shape, dtype=state["weight"].dtype, device="meta")
        with _StopAtConvolution():
            torch.func.functional_call(_ForwardOnly(layer), {f"layer.{k}": v for k, v in state.items()}, images)
    except _Convolved as stop:
        return stop.args[0] is not state["weight"]
    except Exception:  # A forward with other arguments cannot be tried, and most such use the weight as it is.
        return False
    return False


class _ForwardOnly(nn.Module):
    """Runs a layer without its hooks, which belong to the user and expect real inputs."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, images: Tensor) -> Tensor:
        return self.layer.forward(images)


def settings_of(layer: Any) -> Settings:
    """A covered layer's stride, dilation and groups."""
    return (1, 1, 1) if isinstance(layer, nn.Linear) else (layer.stride, layer.dilation, layer.groups)


def _why_not_covered(module: nn.Module, linear: bool) -> str | None:
    """None for a layer that is covered, and an empty string for a module that looks like no such layer."""
    if isinstance(module, nn.Linear):
        return None if linear else "Linear layers need linear=True"
    if isinstance(module, _CONVOLUTIONS):
        return f"{type(module).__name__} changes its weight before using it" if _changes_its_weight(module) else None
    weight = own_weight(module)
    has_kernel_axes = weight is not None and not isinstance(weight, nn.UninitializedParameter) and weight.dim() > 2
    if has_kernel_axes or (hasattr(module, "kernel_size") and hasattr(module, "weight")):
        return f"{type(module).__name__} is not a torch.nn convolution"
    return ""


def find_layers(
    model: nn.Module, exclude: Iterable[str | nn.Module], linear: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """The layers that count by name, and the reason for each that is left out."""
    excluded = {inner for entry in exclude for module in matching(model, entry) for inner in module.modules()}
    layers: dict[str, Any] = {}
    left_out: dict[str, str] = {}
    first_users: dict[tuple[Any, ...], str] = {}  # by a weight and the settings that it is used with
    for name, module in model.named_modules():
        reason = _why_not_covered(module, linear)
        if reason is None:
            weight = own_weight(module)
            use = (id(module if weight is None else weight), *settings_of(module))
            if module in excluded:
                reason = "excluded"
            elif first_users.setdefault(use, name) != name:
                reason = f"shares its weight with {first_users[use]}"
            else:
                layers[name] = module
        if reason:
            left_out[name] = reason
    return layers, left_out


def _weight_from_hooks(layer: Any) -> Tensor:
    """The weight that the layer's next forward pass would use.

    Old-style weight_norm, spectral_norm and pruning refresh `weight` in a hook before each forward pass.
    Between passes it is stale, and its graph may have been freed. So the hooks are replayed on a stand-in.
    """
    tensors = dict((*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)))
    stand_in: Any = types.SimpleNamespace(**tensors)
    hooks = forward_pre_hooks(layer)
    for hook in hooks:
        if isinstance(hook, BasePruningMethod):
            setattr(stand_in, pruned_name(hook), hook.apply_mask(stand_in))
    for hook in hooks:
        if isinstance(hook, WeightNorm) and hook.name == "weight":
            return hook.compute_weight(stand_in)
        if isinstance(hook, SpectralNorm) and hook.name == "weight":
            # The power iteration writes to these two, and that step is the forward pass's to take.
            stand_in.weight_u = stand_in.weight_u.clone()
            stand_in.weight_v = stand_in.weight_v.clone()
            return hook.compute_weight(stand_in, do_power_iteration=layer.training)
    return stand_in.weight if hasattr(stand_in, "weight") else layer.weight


def current_weight(name: str, layer: Any) -> Tensor:
    """The weight as a convolution's: a Linear layer is one of size 1."""
    weight = own_weight(layer)
    if weight is None:
        weight = _weight_from_hooks(layer) if forward_pre_hooks(layer) else layer.weight
    elif type(weight) is nn.UninitializedParameter:
        raise RuntimeError(f"layer {name!r} has no weight yet; run the model once first")
    return weight[:, :, None] if weight.dim() == 2 else weight
