"""How a model did on training rows that were held out."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from lowshot.model.calibration import balanced_weights
from lowshot.model.held_out_rows import HeldOutRows


class Estimate(NamedTuple):
    """How a model did on training rows that were held out.

    Attributes:
        accuracy: from 0 to 1, with classes counting equally.
        rows: the held-out rows' numbers in the training data.
        predicted: the label that each was given.
        own_probability: the probability that each one's own label was given.
    """

    accuracy: float
    rows: np.ndarray
    predicted: np.ndarray
    own_probability: np.ndarray

    def likeliest_misfiled(self, count: int = 10) -> np.ndarray:
        """Finds the rows whose labels are most in doubt.

        Args:
            count: the most to return.

        Returns:
            Their numbers in the training data, with the lowest `own_probability` first.
        """
        return self.rows[self.own_probability.argsort(stable=True)[:count]]


def balanced_accuracy(predicted: Tensor, labels: Tensor) -> float:
    """The share of right answers, with classes counting equally."""
    return ((predicted == labels).double() @ balanced_weights(labels)).item()


def estimate_of(held: HeldOutRows, scale: float, labels: np.ndarray, row_numbers: np.ndarray) -> Estimate:
    """`labels` names the classes, and `row_numbers` is each example's place in the user's data."""
    predicted = held.scores.argmax(1)
    own_probability = (scale * held.scores.double()).softmax(1).gather(1, held.labels[:, None])[:, 0]
    return Estimate(
        accuracy=balanced_accuracy(predicted, held.labels),
        rows=row_numbers[held.rows.numpy()],
        predicted=labels[predicted.numpy()],
        own_probability=own_probability.numpy(),
    )
