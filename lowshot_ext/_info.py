"""What was built, and what will run."""

import platform
from importlib import metadata
from typing import Any

import torch

from lowshot_ext._backends import OPS, default_backend
from lowshot_ext._native import LOAD_PROBLEM, C


def _triton_version() -> str | None:
    return next((found.version for found in metadata.distributions(name="triton")), None)


def build_info() -> dict[str, Any]:
    """Versions, compiled features, and the backend that `auto` picks for each op on each type of device."""
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "extension": LOAD_PROBLEM or f"built by compiler {C.compiler}, {'with' if C.openmp else 'without'} OpenMP",
        "instruction_set": C and C.active_isa(),
        "cuda_kernels": f"built for {C.cuda} and newer" if C and C.cuda else None,
        "triton": _triton_version(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "backends": {op: {device: default_backend(op, device) for device in ("cpu", "cuda")} for op in OPS},
    }
