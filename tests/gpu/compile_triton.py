"""Compiles every launch that the ops make, for each compute capability given, and prints what each kernel needs.

A stand-in driver lets Triton's own launcher bind and specialise the arguments, as it would on a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

import lowshot_ext as ext
from lowshot_ext import _backends, _sizing
from lowshot_ext.ops.orthogonality import triton_backend


class NoGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps a compiler and a cache for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def every_launch():
    def leaf(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, requires_grad=True)

    yield ext.covariance(leaf(8, 512), backend="triton")
    yield ext.covariance(leaf(8, 33, dtype=torch.float64), mask=torch.ones(8) > 0, backend="triton")
    for dtype, large in ((torch.float32, False), (torch.float32, True), (torch.float64, False)):
        with _sizing.as_if_large(large):
            yield ext.orthogonality_penalty(leaf(4, 4, 3, 3, dtype=dtype), backend="triton")


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "target": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "halves": ".f16.f16" in ptx,
        "mma": ptx.count("mma."),
        "wgmma": ptx.count("wgmma.mma"),
        "cp.async": len(re.findall(r"cp\.async\.c[ag]", ptx)),
    }


def kernels_for(capability):
    kernels = {}
    run = JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = describe(kernel)

    driver.set_active(NoGpu(capability))
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(_backends, "_obstacle", return_value=None),
        mock.patch.multiple(triton_backend, _networks={}, _capability=lambda device: divmod(capability, 10)),
    ):
        for value in every_launch():
            value.sum().backward()
    return list(kernels.values())


if __name__ == "__main__":
    print(json.dumps({capability: kernels_for(int(capability)) for capability in sys.argv[1:]}))
