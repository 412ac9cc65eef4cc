"""Chooses the unlabelled rows that are most worth labelling."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Candidates are compared in pairs, so more than this are sampled.
MAX_CANDIDATES = 5000
_POWER = 2


@torch.no_grad()
def most_useful(points: Tensor, probabilities: Tensor, class_counts: Tensor, count: int) -> Tensor:
    """Greedy facility location: each choice is the row that best stands for rows that nothing yet stands for.

    A row's need is the model's doubt about it, times how little is known of its likely classes.

    Args:
        points: [rows, D], the candidates in the model's space.
        probabilities: [rows, classes], the model's.
        class_counts: [classes], their labelled rows.
        count: how many to choose, at most `rows`.

    Returns:
        Their numbers, the most useful first.
    """
    directions = F.normalize(points - points.mean(0), dim=1)
    coverage = (directions @ directions.T).clamp_(min=0).fill_diagonal_(0).pow_(_POWER)
    ignorance = probabilities @ class_counts.to(probabilities).reciprocal()
    needs = (1 - probabilities.amax(1)) * ignorance + torch.finfo(torch.float32).eps

    covered = torch.zeros_like(needs)
    # A row's gain can only fall, so old gains are upper bounds, and only the best of them need be brought up to date.
    gains = coverage @ needs
    chosen: list[int] = []
    while len(chosen) < count:
        best = int(gains.argmax())
        gain = (coverage[best] - covered).clamp(min=0) @ needs
        gains[best] = gain
        if gain >= gains.max():
            chosen.append(best)
            gains[best] = -1
            covered = covered.maximum(coverage[best])
            covered[best] = 1
    return torch.tensor(chosen, dtype=torch.int64)
