"""Chooses the device to compute on, and replays training steps on a GPU."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from lowshot.errors import InputError

# What CUDA and ROCm say when a library holds no code for the GPU.
_NO_CODE_MESSAGES = ("no kernel image is available", "invalid device function")


@functools.cache
def _torch_has_code_for(index: int) -> bool:
    """Launches one kernel, since torch counts a GPU as available whether or not it can run on it."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        if any(message in str(error) for message in _NO_CODE_MESSAGES):
            return False
        raise
    return True


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        for index in (torch.cuda.current_device(), *range(torch.cuda.device_count())):
            if _torch_has_code_for(index):
                return torch.device("cuda", index)
    return torch.device("cpu")


def _usable_gpu(device: torch.device) -> torch.device:
    """Returns `device` with its index, or raises if torch cannot compute on it."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise InputError(f"device {str(device)!r} is not available: torch finds {count} CUDA GPUs")
    index = torch.cuda.current_device() if device.index is None else device.index
    if not _torch_has_code_for(index):
        raise InputError(
            f"torch {torch.__version__} has no code for device {str(device)!r}, the "
            f"{torch.cuda.get_device_name(index)}; install a build of torch that has, or use device 'cpu'"
        )
    return torch.device("cuda", index)


def choose_device(name: str | torch.device) -> torch.device:
    """Turns a user's choice into a device that torch can compute on.

    Args:
        name: "cpu", "cuda", "cuda:N" or "auto". That is the current CUDA GPU, or else the first that this build of
            torch has code for, or else the CPU. torch itself warns of a GPU that it has no code for.

    Returns:
        The device. A GPU always has its index, because a bare "cuda" means another GPU in another thread.

    Example:
        >>> choose_device("cpu")
        device(type='cpu')
    """
    if name == "auto":
        return _best_device()
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N; got {name!r}")
    return _usable_gpu(device) if device.type == "cuda" else device


class GraphedStep:
    """Runs a training step a few times as it is, and from then on replays it as one CUDA graph.

    A failed capture raises, since torch may leave its allocator and its random generator unusable after one.
    So graph only a step that is known to suit.

    Args:
        step: has fixed shapes, never waits for the device, and reads its inputs from tensors that stay in place.
        device: where it runs. On the CPU every call is a plain call.
        eager_calls: how many calls come before the capture. Libraries and optimisers set themselves up in these.
    """

    def __init__(self, step: Callable[[], Tensor], device: torch.device, eager_calls: int) -> None:
        self.step = step
        self.device = device
        self.eager_calls = eager_calls
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Tensor:
        """Takes one step.

        Returns:
            The step's result, which the next call may overwrite.
        """
        if self.stream is None:
            return self.step()
        with torch.cuda.device(self.device):
            if self.eager_calls > 0:
                self.eager_calls -= 1
                self._warm_up(self.stream)
                return self.result
            if self.graph is None:
                self.graph = self._capture()
            self.graph.replay()
            return self.result

    def _warm_up(self, stream: torch.cuda.Stream) -> None:
        """Runs on the stream of the capture, because libraries keep a workspace for each stream."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            self.result = self.step()
        torch.cuda.current_stream().wait_stream(stream)

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call in any other thread, such as NCCL's watchdog, would spoil the capture.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            self.result = self.step()
        return graph
