"""What was built, and what will run."""

import platform
from importlib import metadata
from typing import Any

import torch

from lowshot_ext._backends import default_backend
from lowshot_ext._native import CUDA_PROBLEM, LOAD_PROBLEM, C
from lowshot_ext.ops import OPS


def _triton_version() -> str | None:
    return next((found.version for found in metadata.distributions(name="triton")), None)


def build_info() -> dict[str, Any]:
    """What was built, and what will run. With a GPU, the first call checks every op's kernels.

    Returns:
        A dict with these keys:

        - "python", "torch", "triton": versions. Triton's is None if it is not installed.
        - "threads": how many the CPU kernels use.
        - "extension": how the C++ was built, or why it is missing.
        - "instruction_set": "avx512", "avx2" or "portable"; None without the extension.
        - "cuda_kernels": the GPUs that they were built for, or None.
        - "cuda_problem": why there are no CUDA kernels, such as the compiler's first error, or None.
        - "gpu": the current GPU's name, or None.
        - "backends": what `backend="auto"` picks, by op and then by "cpu" or "cuda".

    Example:
        >>> from lowshot_ext import build_info
        >>> build_info()["backends"]["covariance_distance"]["cpu"]
        'native'
    """
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "extension": LOAD_PROBLEM or f"built by compiler {C.compiler}, {'with' if C.openmp else 'without'} OpenMP",
        "instruction_set": None if LOAD_PROBLEM else C.active_isa(),
        "cuda_kernels": None if CUDA_PROBLEM else f"built for {C.cuda} and newer",
        "cuda_problem": CUDA_PROBLEM,
        "triton": _triton_version(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "backends": {op: {device: default_backend(op, device) for device in ("cpu", "cuda")} for op in OPS},
    }
