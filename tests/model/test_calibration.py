import numpy as np
import torch

from lowshot.data.classes import ClassMemory
from lowshot.model.calibration import Calibration


def test_calibration_fades_as_a_class_grows():
    counts = torch.tensor([1, 1, 2, 4, 10**6])
    memory = ClassMemory(None, counts, torch.arange(5) == 0, None, None)
    expected = [[2, 1, 1.6, 1.8, 2], [0, -2, -0.8, -0.4, 0]]
    np.testing.assert_allclose(Calibration(2, [1, 2], [0.5, 0.8], [-1, -0.4]).line(memory), expected, atol=1e-5)
