"""This process's place among those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from lowshot.runtime.devices import choose_device

Value = TypeVar("Value")


@dataclass(frozen=True)
class Process:
    device: torch.device
    rank: int = 0
    count: int = 1

    def agreed(self, value: Value) -> Value:
        """The first process's value."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, device=self.device)
        return box[0]


@contextmanager
def joined(device_name: str) -> Iterator[Process]:
    device, is_ours = choose_device(device_name), int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if device.type == "cuda" and device.index is None:
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}")
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if is_ours:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield Process(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Process(device)
        finally:
            if is_ours:
                dist.destroy_process_group()
