"""Runs the prototype ops' CUDA code on CPU tensors, and rounds products of halves as tensor cores do."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pybind11
import torch

from lowshot_ext._digest import source_digest
from lowshot_ext.ops.prototypes.native_backend import RUNNERS, cuda

FIBERS = Path(__file__).parent / "fibers"
ROOT = Path(__file__).parents[2]
TENSOR_CORE_DEPTH = 16


@functools.cache
def simulated_cuda():
    """Builds the module once for each state of the sources, however many test processes ask."""
    extra = os.environ.get("SIMULATOR_FLAGS", "").split()
    state = [source_digest(ROOT / "csrc"), source_digest(FIBERS), sysconfig.get_config_var("SOABI"), *extra]
    library = ROOT / "build" / "simulator" / f"{hashlib.sha256(str(state).encode()).hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            folders = [FIBERS, ROOT / "csrc", pybind11.get_include(), sysconfig.get_paths()["include"]]
            # Fortified builds refuse a jump to another stack.
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", *extra]
            flags += [f"-I{folder}" for folder in folders]
            partial = library.with_suffix(".partial")
            subprocess.run([os.environ.get("CXX", "c++"), *flags, FIBERS / "module.cpp", "-o", partial], check=True)
            partial.rename(library)
    spec = importlib.util.spec_from_file_location("simulated_cuda", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tensor_core_product(a, b, total=None):
    """total + a @ b for float16 arrays. Each run of 16 products is added exactly, and the sum is then truncated."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    total = np.zeros((*a.shape[:-1], b.shape[-1])) if total is None else total.astype(np.float64)
    keep_24_bits = np.int64(-1 << 29)
    with np.errstate(invalid="ignore"):
        for start in range(0, a.shape[-1], TENSOR_CORE_DEPTH):
            total += a[..., start : start + TENSOR_CORE_DEPTH] @ b[..., start : start + TENSOR_CORE_DEPTH, :]
            total.view(np.int64)[...] &= keep_24_bits
    return total.astype(np.float32)


def simulate_cuda(patch):
    """Sends the prototype ops on CPU tensors to their CUDA kernels, for as long as `patch` lasts."""
    patch.setitem(RUNNERS, True, cuda)
    patch.setattr(cuda, "C", simulated_cuda())
    patch.setattr(cuda, "_max_cells", lambda device: 1 << 26)
    patch.setattr(cuda, "stream_of", lambda tensor: (0, 0))
    patch.setattr(cuda, "product_of_halves", lambda a, b: torch.from_numpy(tensor_core_product(a.numpy(), b.numpy())))
