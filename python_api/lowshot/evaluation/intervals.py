"""95% intervals, over classes and over episodes.

Episodes and trials reuse the same rows, so an interval over them says only how well they measure those rows.
Each class's accuracy rests on rows of its own, so an interval over classes also covers the choice of rows.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

# The standard errors in the half-width of a 95% interval, as few-shot papers round it.
_CONVENTIONAL_FACTOR = 1.96


class Interval(NamedTuple):
    """An estimate in percent. It prints as `56.9 ± 0.6`, and the format `+` gives it a sign.

    Attributes:
        mean: the estimate. It is NaN for the top-5 accuracy of an estimator that gives no scores.
        margin: the half-width of its 95% interval, or None if it rests on a single value.
    """

    mean: float
    margin: float | None

    def text(self, sign: str = "", decimals: int = 1) -> str:
        """The interval as it is printed.

        Args:
            sign: "+" to give a positive mean a sign.
            decimals: digits after the point.

        Returns:
            Such as `56.9 ± 0.6`, or `n/a` if there is no estimate.
        """
        if np.isnan(self.mean):
            return "n/a"
        mean = f"{self.mean:{sign}.{decimals}f}"
        return mean if self.margin is None else f"{mean} ± {self.margin:.{decimals}f}"

    def __format__(self, sign: str) -> str:
        return self.text(sign)


def _interval(accuracies: np.ndarray, standard_errors: float) -> Interval:
    """The mean of the values, with a margin of so many standard errors, in percent."""
    mean = 100 * float(accuracies.mean())
    if len(accuracies) < 2 or np.isnan(mean):
        return Interval(mean, None)
    return Interval(mean, 100 * float(standard_errors * accuracies.std(ddof=1) / np.sqrt(len(accuracies))))


def estimate(accuracies: np.ndarray) -> Interval:
    """Student's t-interval, which holds for few values too.

    Args:
        accuracies: each class's or each trial's accuracy from 0 to 1, or its difference between two methods.

    Returns:
        Their mean and its margin, in percent.
    """
    return _interval(accuracies, stats.t.ppf(0.975, max(1, len(accuracies) - 1)))


def conventional_estimate(accuracies: np.ndarray) -> Interval:
    """The interval that few-shot papers report: 1.96 standard errors.

    Args:
        accuracies: each episode's accuracy from 0 to 1, or its difference between two methods.

    Returns:
        Their mean and its margin, in percent.
    """
    return _interval(accuracies, _CONVENTIONAL_FACTOR)
