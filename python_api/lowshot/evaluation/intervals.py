"""Intervals that count classes, not draws.

Trials reuse the same rows, so more of them cannot make an estimate surer than those rows allow.
Each class's accuracy rests on rows of its own, and their spread has the chance of both shots and queries in it.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    """Percent, with the half-width of a 95% interval; None if there is only one class."""

    mean: float
    margin: float | None

    def __format__(self, sign: str) -> str:
        return f"{self.mean:{sign}.1f}" + ("" if self.margin is None else f" ± {self.margin:.1f}")


def estimate(per_class: np.ndarray) -> Estimate:
    """From each class's accuracy, or each class's difference between two methods."""
    count = len(per_class)
    margin = 100 * float(stats.t.ppf(0.975, count - 1) * stats.sem(per_class)) if count > 1 else None
    return Estimate(100 * float(per_class.mean()), margin)
