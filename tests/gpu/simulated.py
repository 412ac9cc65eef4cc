"""Stands in for the extension's two distance kernels, and runs their CUDA source in the block simulator."""

import os
import platform
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

HERE = Path(__file__).parent
# ThreadSanitizer in GCC 13 and older cannot start under the address randomisation of newer kernels.
FIXED_ADDRESSES = ["setarch", platform.machine(), "--addr-no-randomize"]


def build(folder, warp, *flags):
    program = folder / "simulator"
    options = ["-std=c++20", "-O1", "-g", "-pthread", "-Wno-tsan", f"-DWARP={warp}", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *options, *flags, HERE / "simulator.cpp", "-o", program], check=True)
    return program


def _bytes(field):
    if isinstance(field, torch.Tensor):
        return field.detach().numpy().tobytes()
    return b"" if field is None else struct.pack("d" if isinstance(field, float) else "q", field)


@dataclass
class Simulated:
    program: Path
    file: Path
    warps: int
    shared_bytes: int
    skipped_barrier: int = 0
    reduced_rows: int | None = None  # by the eigensolver, in the latest forward call

    def covariance_workspace(self, **_):
        return 0

    def covariance_forward(self, is_double, shape, left, right, pairs, matrix_noise, values, factors, **_):
        printed = self._run([True, is_double, shape, left, right, pairs, matrix_noise], [values, factors])
        self.reduced_rows = int(printed)

    def covariance_backward(
        self, is_double, shape, for_left, factors, upstream, sorted_index, order, pairs, sets, gradient, **_
    ):
        self._run([False, is_double, shape, for_left, factors, upstream, sorted_index, order, pairs, sets], [gradient])

    def _run(self, arguments, results):
        """simulator.cpp reads the arguments in this order, and then the results' buffers."""
        for result in results:
            result.fill_(12345)
        fields = tree_leaves([arguments, results])
        self.file.write_bytes(b"".join(struct.pack("q", len(data)) + data for data in map(_bytes, fields)))
        command = [self.program, str(self.warps), str(self.shared_bytes), str(self.skipped_barrier), self.file]
        launcher = FIXED_ADDRESSES if subprocess.run([*FIXED_ADDRESSES, "true"], check=False).returncode == 0 else []
        options = os.environ | {"TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0", "ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            [*launcher, *command], env=options, capture_output=True, text=True, timeout=200, check=False
        )
        if done.returncode:
            raise RuntimeError(done.stderr)
        data = bytearray(self.file.read_bytes())
        for result in reversed(results):
            result.copy_(torch.frombuffer(data[-result.nbytes :], dtype=result.dtype).view(result.shape))
            del data[-result.nbytes :]
        return done.stdout
