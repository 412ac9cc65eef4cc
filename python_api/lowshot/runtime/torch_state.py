"""Keeps the caller's torch settings from changing a result, and lowshot's work from changing those settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _ProcessSettings:
    """The default dtype and the TF32 switches belong to the whole process.

    So the first call to enter sets them, and the last to leave puts the caller's back.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0

    def __enter__(self) -> None:
        with self.lock:
            if self.users == 0:
                self._save()
                torch.set_default_dtype(torch.float32)
                torch.set_float32_matmul_precision("highest")
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self._restore()

    def _save(self) -> None:
        self.dtype = torch.get_default_dtype()
        self.cuda_precision = torch.backends.cuda.matmul.fp32_precision
        self.cpu_precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        try:
            self.precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # torch refuses to say once the per-library switches have been used.
            self.precision = "highest"

    def _restore(self) -> None:
        torch.set_default_dtype(self.dtype)
        torch.set_float32_matmul_precision(self.precision)
        torch.backends.cuda.matmul.fp32_precision = self.cuda_precision
        torch.backends.mkldnn.matmul.fp32_precision = self.cpu_precision  # type: ignore[attr-defined]


_process_settings = _ProcessSettings()


@contextmanager
def standard_torch_state() -> Iterator[None]:
    """Runs in full float32, without autocast, inference mode or gradients.

    Every public call is wrapped in it, as `@standard_torch_state()`. Training turns gradients back on for itself.
    """
    with (
        _process_settings,
        torch.inference_mode(False),
        torch.no_grad(),
        # Autocast clears its cache of weights only at the outermost level, so one nested in these must have no cache.
        torch.autocast("cpu", enabled=False, cache_enabled=False),
        torch.autocast("cuda", enabled=False, cache_enabled=False),
    ):
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For building networks: their weights come from `seed`, and the global random state is put back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
