"""Keeps the caller's torch settings from changing a result, and lowshot's work from changing those settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch


def _precision_switches() -> list[Any]:
    """torch's switches that let float32 products and convolutions use TF32 or bfloat16."""
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv]


class _ProcessSettings:
    """The default dtype and the TF32 switches belong to the whole process.

    So the first call to enter sets them, and the last to leave puts the caller's back.
    torch has an older and a newer set of TF32 switches, and raises if they disagree, so both are set.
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
                torch.backends.cudnn.allow_tf32 = False
                for switch in _precision_switches():
                    switch.fp32_precision = "ieee"
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self._restore()

    def _save(self) -> None:
        self.dtype = torch.get_default_dtype()
        self.precisions = [switch.fp32_precision for switch in _precision_switches()]
        # torch refuses to read an older switch once a newer one has been changed. It then still has its default.
        self.matmul_precision = "highest"
        self.cudnn_allows_tf32 = True
        with suppress(RuntimeError):
            self.matmul_precision = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            self.cudnn_allows_tf32 = torch.backends.cudnn.allow_tf32

    def _restore(self) -> None:
        torch.set_default_dtype(self.dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        torch.backends.cudnn.allow_tf32 = self.cudnn_allows_tf32
        for switch, precision in zip(_precision_switches(), self.precisions, strict=True):
            switch.fp32_precision = precision


_process_settings = _ProcessSettings()


@contextmanager
def standard_torch_state() -> Iterator[None]:
    """Runs in full float32, without autocast, inference mode or gradients, and with the CPU as the default device.

    Every public call is wrapped in it, as `@standard_torch_state()`. Training turns gradients back on for itself.
    """
    with (
        _process_settings,
        # A device context slows every torch call, so it is entered only to override the caller's.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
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
