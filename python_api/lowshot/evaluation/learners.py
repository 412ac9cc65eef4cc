"""Classifiers that carry nothing over from base classes, and so are fitted anew for each episode or trial."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from lowshot.data.arrays import to_numpy
from lowshot.data.classes import ClassRows
from lowshot.errors import InputError
from lowshot.evaluation.fitted_method import FittedMethod
from lowshot.methods.interface import Run
from lowshot.methods.registry import Choice


class Predictor(NamedTuple):
    """A fitted learner, as two functions. Both take features [rows, D], and answer on the CPU.

    Attributes:
        predict: gives class numbers [rows].
        scores: gives [rows, classes], higher for likelier classes, and NaN where it cannot say.
    """

    predict: Callable[[Tensor], Tensor]
    scores: Callable[[Tensor], Tensor]


def check_scores(scores: Tensor, rows: int, classes: int) -> None:
    """Refuse a method's scores if they cannot be ranked. NaN loses no comparison, and would count as correct.

    Args:
        scores: what the method gave.
        rows: the number of queries.
        classes: the number of classes.
    """
    if scores.shape != (rows, classes):
        raise InputError(f"gave scores of shape {tuple(scores.shape)} for {rows} queries and {classes} classes")
    if scores.amax().isnan():
        raise InputError("gave NaN as a score")


def is_estimator(candidate: object) -> bool:
    """Whether `candidate` has scikit-learn's `fit` and `predict`."""
    return hasattr(candidate, "fit") and hasattr(candidate, "predict")


def _as_float64(features: Tensor) -> np.ndarray:
    """Features for an estimator, in float64 so that its own rounding does not decide between two near classes."""
    return features.double().numpy()


@dataclass(frozen=True)
class EstimatorLearner:
    """A scikit-learn classifier. Copies are fitted, so the user's object stays as it is.

    Attributes:
        estimator: anything with `fit` and `predict`.
        seed: for each `random_state` of the estimator that is None.
    """

    estimator: Any
    seed: int

    # The estimator may train a network of its own.
    @torch.enable_grad()
    def fit(self, rows: ClassRows) -> Predictor:
        """Fit a copy to all of `rows`, with class numbers as its labels, and return its predictor."""
        estimator = clone(self.estimator, safe=False)
        if hasattr(estimator, "get_params") and hasattr(estimator, "set_params"):
            unset = [key for key, value in estimator.get_params().items() if value is None]
            estimator.set_params(**{key: self.seed for key in unset if key.split("__")[-1] == "random_state"})
        estimator.fit(_as_float64(rows.rows()), rows.labels.numpy().copy())
        return Predictor(
            partial(_estimator_predictions, estimator, len(rows)), partial(_estimator_scores, estimator, len(rows))
        )


def _estimator_predictions(estimator: Any, classes: int, features: Tensor) -> Tensor:
    """The class numbers [rows] that a fitted estimator predicts, after checking that they are such."""
    predicted = np.asarray(to_numpy(estimator.predict(_as_float64(features))))
    if predicted.shape != (len(features),) or not np.isin(predicted, np.arange(classes)).all():
        raise InputError("its predict must give, for each row, one of the labels that fit was given")
    return torch.from_numpy(predicted.astype(np.int64))


def _estimator_scores(estimator: Any, classes: int, features: Tensor) -> Tensor:
    """A fitted estimator's scores [rows, classes], or NaN if it has no way to give them."""
    for name in ("decision_function", "predict_proba"):
        if hasattr(estimator, name):
            scores = np.array(to_numpy(getattr(estimator, name)(_as_float64(features))), dtype=np.float64)
            if scores.ndim == 1:  # With two classes, scikit-learn scores only the second.
                scores = np.stack([-scores, scores], axis=1)
            if scores.shape == (len(features), classes):
                return torch.from_numpy(scores)
    return torch.full((len(features), classes), torch.nan)


@dataclass(frozen=True)
class MethodLearner:
    """A method with no base classes, fitted to each set of shots. All the novel rows would include the queries.

    Attributes:
        choice: the method and its settings.
        seed: for its fitting.
        device: where it runs.
    """

    choice: Choice
    seed: int
    device: torch.device

    def fit(self, rows: ClassRows) -> Predictor:
        """Fit the method to `rows` alone, as the classifier would, and return its predictor."""
        model = FittedMethod.fit(self.choice, rows, False, Run(self.seed), self.device)

        def scores(features: Tensor) -> Tensor:
            logits = model.scores(features).cpu()
            check_scores(logits, len(features), len(rows))
            return logits

        return Predictor(lambda features: scores(features).argmax(1), scores)


Learner = EstimatorLearner | MethodLearner
