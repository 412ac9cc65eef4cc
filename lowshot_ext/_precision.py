"""Products that keep their inputs' precision inside an autocast region."""

import torch
from torch import Tensor


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    device = a.device.type
    if not torch.is_autocast_enabled(device):
        return a @ b
    with torch.autocast(device, enabled=False):
        return a @ b
