"""Chooses the device to compute on, and replays training steps on a GPU."""

from collections.abc import Callable

import torch

from lowshot.errors import InputError


def choose_device(name: str | torch.device) -> torch.device:
    """The name "auto" is a CUDA GPU if there is one, and otherwise the CPU."""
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


class GraphedStep:
    """Runs `step` a few times, then as one CUDA graph. It must have static shapes and never wait for the GPU."""

    def __init__(self, step: Callable[[], torch.Tensor], device: torch.device, eager_calls: int) -> None:
        self.step, self.device, self.eager_calls = step, device, eager_calls
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> torch.Tensor:
        """The result is overwritten by the next call."""
        with torch.cuda.device(self.device):
            if self.eager_calls > 0:
                self.eager_calls -= 1
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    self.result = self.step()
                torch.cuda.current_stream().wait_stream(self.stream)
                return self.result
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.result = self.step()
            self.graph.replay()
            return self.result
