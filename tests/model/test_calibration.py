import numpy as np
import torch

from lowshot.data.classes import ClassMemory
from lowshot.model.calibration import BaseNovelScores, Calibration


def test_a_known_shift_of_novel_scores_is_undone():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20_000, 10, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    scores = BaseNovelScores(
        logits[:, :6] / 4, (logits[None, :, 6:] / 4 - 0.3) / 1.5, labels, torch.full((20_000,), 5e-5), 4
    )
    line = scores.best_line()
    np.testing.assert_allclose(line, (1.5, 0.3), atol=0.05)
    assert scores.accuracy(*line) > scores.accuracy(1, 0) + 0.02


def test_calibration_fades_as_a_class_grows():
    counts = torch.tensor([1, 1, 2, 4, 10**6])
    memory = ClassMemory(None, counts, torch.arange(5) == 0, None, None)
    expected = [[2, 1, 1.6, 1.8, 2], [0, -2, -0.8, -0.4, 0]]
    np.testing.assert_allclose(Calibration(2, [1, 2], [0.5, 0.8], [-1, -0.4]).line(memory), expected, atol=1e-5)
