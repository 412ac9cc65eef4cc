"""95% intervals, over classes and over episodes.

Episodes and trials reuse the same rows, so an interval over them says only how well they measure those rows.
Each class's accuracy rests on rows of its own, so the spread among classes holds the chance of the rows too.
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


def _interval(shares: np.ndarray, standard_errors: float) -> Interval:
    mean = 100 * float(shares.mean())
    if len(shares) < 2 or np.isnan(mean):
        return Interval(mean, None)
    return Interval(mean, 100 * float(standard_errors * shares.std(ddof=1) / np.sqrt(len(shares))))


def estimate(shares: np.ndarray) -> Interval:
    """Student's t-interval, which holds for few values too.

    Args:
        shares: each class's or each trial's accuracy from 0 to 1, or its difference between two methods.

    Returns:
        Their mean and its margin, in percent.
    """
    return _interval(shares, stats.t.ppf(0.975, max(1, len(shares) - 1)))


def conventional_estimate(shares: np.ndarray) -> Interval:
    """The interval that few-shot papers report: 1.96 standard errors.

    Args:
        shares: each episode's accuracy from 0 to 1, or its difference between two methods.

    Returns:
        Their mean and its margin, in percent.
    """
    return _interval(shares, _CONVENTIONAL_FACTOR)
