"""Real features for the cases whose speed depends on the data."""

import numpy as np
import pytest
import torch
from torch import Tensor

from benchmarks.cases import Setting


def real_classes(setting: Setting, classes: int, rows: int) -> Tensor:
    """[classes, rows, D]"""
    if setting.features is None:
        pytest.skip("needs --features")
    with np.load(setting.features) as data:
        features, labels = data["features"], data["labels"]
    chosen = np.stack([features[labels == name][:rows] for name in np.unique(labels)[:classes]])
    return torch.from_numpy(chosen).float().to(setting.device)
