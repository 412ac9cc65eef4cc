"""Chooses the device to compute on."""

import torch

from lowshot.errors import InputError


def choose_device(name: str | torch.device) -> torch.device:
    """ "auto" is a CUDA GPU if there is one, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N; got {name!r}")
    if device.type == "cuda" and not (torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()):
        raise InputError(f"device {str(name)!r} is not available: torch finds {torch.cuda.device_count()} CUDA GPUs")
    return device
