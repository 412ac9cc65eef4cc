"""Measures the memory and the time that training a network takes on a GPU, before a run is planned."""

import copy
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lowshot.images.networks import NETWORKS
from lowshot.orthoshot.learner import raw_features

# The rest of the free memory is for the images, the backward pass's own buffers and validation.
_MEMORY_SHARE_FOR_TRAINING = 0.5
# Each weight has a gradient, and AdamW keeps two averages of it.
_COPIES_OF_A_WEIGHT = 4
_WARM_UP_STEPS = 2
_TIMED_STEPS = 3


@dataclass(frozen=True)
class GpuTrial:
    """Tries networks on blank images. Each is a new one or a copy, so the run's own is left as it was.

    Args:
        device: the GPU.
        size: the side of the images.
        pretrained: the network to fine-tune, if there is one. It is tried whatever backbone is named.
    """

    device: torch.device
    size: int
    pretrained: nn.Module | None = None

    def max_batch(self, backbone: str) -> int:
        """Returns the most images that a step of `backbone` has room for in the GPU's free memory."""
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        network = self._network(backbone)
        weight_bytes = _COPIES_OF_A_WEIGHT * sum(weight.nbytes for weight in network.parameters())
        # The difference leaves out what does not grow with the batch. Batch norm needs at least two images.
        bytes_per_image = self._bytes_kept_for_backward(network, 3) - self._bytes_kept_for_backward(network, 2)
        return int((_MEMORY_SHARE_FOR_TRAINING * free_bytes - weight_bytes) / bytes_per_image)

    @torch.enable_grad()
    def images_per_second(self, backbone: str, batch: int) -> float:
        """Returns the speed of the forward and backward passes of `backbone`, in steps of `batch` images."""
        network = self._network(backbone)
        images = self._blank_images(batch)

        def seconds_for(steps: int) -> float:
            started = time.perf_counter()
            for _ in range(steps):
                raw_features(network, images).sum().backward()
            torch.cuda.synchronize(self.device)
            return time.perf_counter() - started

        seconds_for(_WARM_UP_STEPS)
        speed = _TIMED_STEPS * batch / seconds_for(_TIMED_STEPS)
        # Whether the images are kept on the GPU depends on its free memory, which does not count torch's cache.
        torch.cuda.empty_cache()
        return speed

    def _network(self, backbone: str) -> nn.Module:
        network = NETWORKS[backbone]() if self.pretrained is None else copy.deepcopy(self.pretrained)
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network.train().requires_grad_()

    def _blank_images(self, count: int) -> Tensor:
        return torch.zeros(count, self.size, self.size, 3, device=self.device).permute(0, 3, 1, 2)

    @torch.enable_grad()
    def _bytes_kept_for_backward(self, network: nn.Module, count: int) -> int:
        storages = {}

        def note_storage(tensor: Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        # No backward pass follows, so nothing is ever unpacked.
        with torch.autograd.graph.saved_tensors_hooks(note_storage, lambda packed: packed):
            raw_features(network, self._blank_images(count))
        return sum(storage.nbytes() for storage in storages.values())
