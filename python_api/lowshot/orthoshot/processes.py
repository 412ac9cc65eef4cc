"""This process's place among those that `torchrun` started."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lowshot.runtime.devices import choose_device

Value = TypeVar("Value")


@dataclass(frozen=True)
class Process:
    """One of `count` processes that train together. Alone, it communicates nothing."""

    device: torch.device
    rank: int = 0
    count: int = 1
    host_group: Any = None  # Carries Python values between the processes without waiting for their GPUs.

    @property
    def is_first(self) -> bool:
        """Only the first process validates, reports and saves."""
        return self.rank == 0

    def agreed(self, value: Value) -> Value:
        """Returns the first process's `value`, in every process."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each of `tensors` with its mean over the processes, in one exchange."""
        if self.count == 1:
            return
        tensors = list(tensors)
        joined = torch.cat([tensor.flatten() for tensor in tensors]) / self.count
        dist.all_reduce(joined)
        for tensor, mean in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def _own_device(name: str) -> torch.device:
    """Under torchrun, each process of a machine takes the GPU of its own number."""
    if name in ("auto", "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return choose_device(name)


@contextmanager
def join_processes(device_name: str) -> Iterator[Process]:
    """Joins the other processes, if there are any, and makes this one's GPU the current one.

    Args:
        device_name: auto, cpu, cuda or cuda:N.

    Yields:
        This process. A process group that the caller has set up is used, and left as it was.
    """
    device = _own_device(device_name)
    with ExitStack() as cleanup:
        if device.type == "cuda":
            cleanup.enter_context(torch.cuda.device(device))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            cleanup.callback(dist.destroy_process_group)
        if not dist.is_initialized():
            yield Process(device)
            return
        host_group = dist.new_group(backend="gloo")
        cleanup.callback(dist.destroy_process_group, host_group)
        yield Process(device, dist.get_rank(), dist.get_world_size(), host_group)
