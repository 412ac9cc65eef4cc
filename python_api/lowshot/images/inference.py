"""Runs a network over decoded pixels, at the quickest precision that keeps its accuracy."""

import copy
import os
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.errors import InputError, check_choice
from lowshot.images.backbone import DEFAULT_NETWORK, Backbone
from lowshot.images.networks import unit_vector_layer
from lowshot.images.preprocessing import Preprocessing, normaliser

PRECISIONS = ("auto", "float32", "float16", "bfloat16")
# A batch has this many pixels. On a CPU they are few, so that the work divides evenly among the cores.
_BATCH_PIXELS = {"cpu": 1 << 17, "cuda": 1 << 23}

# Each network's copies are kept by device and precision, for as long as the network exists.
_prepared_copies: WeakKeyDictionary[nn.Module, dict[tuple[torch.device, str], nn.Module]] = WeakKeyDictionary()


def batch_size(preprocessing: Preprocessing, device: torch.device) -> int:
    """Returns how many images go through a network at once."""
    return max(1, _BATCH_PIXELS[device.type] // preprocessing.size**2)


def choose_precision(backbone: Backbone, device: torch.device) -> str:
    """Returns the name of the type in which to multiply. The variable LOWSHOT_PRECISION overrides it."""
    chosen = os.environ.get("LOWSHOT_PRECISION") or "auto"
    check_choice("LOWSHOT_PRECISION", chosen, PRECISIONS)
    if chosen != "auto":
        return chosen
    if device.type == "cuda":
        return "float16"
    # bfloat16 has three bits fewer than float16, so it is used only for the network whose accuracy was measured.
    capabilities = torch.cpu.get_capabilities()
    has_bfloat16 = capabilities.get("amx_bf16") or capabilities.get("avx512_bf16")
    return "bfloat16" if has_bfloat16 and backbone.name == DEFAULT_NETWORK else "float32"


def _inference_copy(network: nn.Module, device: torch.device, precision: str) -> nn.Module:
    """Returns a copy of a network on a device and at a precision. It shares each weight that needs no change."""
    copies = _prepared_copies.setdefault(network, {})
    if (device, precision) not in copies:
        shared = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in network.parameters()}
        prepared: Any = copy.deepcopy(network, memo=shared)
        if precision == "float32" and type(network).__module__.startswith("timm."):
            from lowshot.images.lean_transformer import make_lean

            make_lean(prepared)
        for layer in prepared.modules():
            # Autocast would convert these for every batch. Norms and residual sums stay in float32.
            if type(layer) in (nn.Linear, nn.Conv2d):
                layer.to(getattr(torch, precision))
        copies[device, precision] = prepared.to(device, memory_format=torch.channels_last).eval()
    return copies[device, precision]


@torch.no_grad()
def run_network(network: nn.Module, pixels: Tensor, preprocessing: Preprocessing, device: torch.device) -> np.ndarray:
    """Computes features with a network as it is.

    Args:
        network: on `device`, and in evaluation mode, so that no image affects another.
        pixels: uint8 [n, size, size, 3], on any device.
        preprocessing: says how to normalise them, and whether to average with the mirror image.
        device: where to compute.

    Returns:
        float32 [n, D].
    """
    normalise = normaliser(preprocessing, device)
    gives_unit_vectors = unit_vector_layer(network) is not None
    parts = []
    for batch in pixels.split(batch_size(preprocessing, device)):
        inputs = normalise(batch.to(device, non_blocking=device.type == "cuda"))
        features = network(inputs).flatten(1).float()
        if preprocessing.mirror:
            features = (features + network(inputs.flip(3)).flatten(1)) / 2
            if gives_unit_vectors:
                features = F.normalize(features)
        parts.append(features)
    return torch.cat(parts).numpy(force=True)


class Inference:
    """A backbone that is ready to run. Several threads may call it at once.

    Args:
        backbone: its network is built now, if it has not been.
        device: where to compute.
        precision: from `choose_precision`.
    """

    def __init__(self, backbone: Backbone, device: torch.device, precision: str) -> None:
        self._backbone = backbone
        self._device = device
        self._precision = precision
        self._network = _inference_copy(backbone.network, device, precision)

    def __call__(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the float32 features [n, D] of uint8 images [size, size, 3]."""
        device = self._device
        preprocessing = self._backbone.preprocessing
        pixels = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=device.type == "cuda")
        np.stack(images, out=pixels.numpy())
        if self._precision == "float32":
            features = run_network(self._network, pixels, preprocessing, device)
        else:
            with torch.autocast(device.type, getattr(torch, self._precision), cache_enabled=False):
                features = run_network(self._network, pixels, preprocessing, device)
            # float16 ends at 65,504, which some networks pass on some images.
            overflowed = ~np.isfinite(features).all(1)
            if overflowed.any():
                in_float32 = _inference_copy(self._backbone.network, device, "float32")
                features[overflowed] = run_network(in_float32, pixels[overflowed], preprocessing, device)
        if not np.isfinite(features).all():
            raise InputError(f"backbone {self._backbone.name!r} gives features that are not finite")
        return features
