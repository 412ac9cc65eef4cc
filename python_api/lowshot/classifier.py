"""The scikit-learn estimator."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from lowshot.data.arrays import as_features, as_labels, encode_labels, tensor_of
from lowshot.data.atomic import PathLike
from lowshot.data.classes import ClassRows, find_base_classes
from lowshot.devices import choose_device
from lowshot.errors import InputError, check_integer
from lowshot.fitting import fit_model
from lowshot.method import Run
from lowshot.methods import choose_method, spell
from lowshot.model import Model, read_model, write_model

_SCORES_AT_ONCE = 1 << 21


class LowShotClassifier(ClassifierMixin, BaseEstimator):
    """A classifier over feature vectors, for data in which some classes have only a few rows.

    Args:
        method: "auto", or a name from `lowshot.methods.METHODS`. Settings may follow it: "cpaan:head=linear".
        random_state: the seed. The same seed, data and machine give the same model.
        recipe: CP-AAN's settings, "default" or "paper".
        episodes: how long a method that trains does so, if not its usual number.
        checkpoint: a file that CP-AAN saves its training to, and resumes from if it exists.
        device: "auto", "cpu", "cuda" or "cuda:N".
        verbose: show progress on standard error.

    Attributes:
        classes_: the labels, sorted. Score columns follow them.
        base_classes_: the labels that had many rows in `fit`.
        class_counts_: the rows seen of each class.
        method_: the method in use, `specification_` the same with its settings, and `reason_` why.
    """

    def __init__(
        self,
        method: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
        *,
        recipe: str = "default",
        episodes: int | None = None,
        checkpoint: PathLike | None = None,
        device: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.random_state = random_state
        self.recipe = recipe
        self.episodes = episodes
        self.checkpoint = checkpoint
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from features [rows, D] and their labels. Classes with many rows become the base classes."""
        choice, device = choose_method(self.method, self.recipe, self.episodes), choose_device(self.device)
        run = Run(self._seed(), self.verbose, self.checkpoint)
        features = as_features(X)
        labels, numbers = encode_labels(as_labels(y, len(features)))
        if len(labels) < 2:
            raise InputError(f"labels name only one class, {labels[0].item()!r}; a classifier needs two")
        data = ClassRows.group(features, numbers, len(labels))
        return self._adopt(fit_model(choice, data, find_base_classes(data.counts), run, device), labels)

    def add_classes(self, X: Any, y: Any) -> Self:
        """Take in new classes, or more rows of known ones, without the old data and without training."""
        features = self._checked(X)
        given = as_labels(y, len(features))
        if (given.dtype.kind == "U") != (self._labels.dtype.kind == "U"):
            raise InputError(
                f"the model's labels are like {self._labels[0].item()!r}, but these are like {given[0].item()!r}"
            )
        labels = np.concatenate([self._labels, np.setdiff1d(given, self._labels)])
        numbers = np.argsort(labels)[np.searchsorted(encode_labels(labels)[0], given)]
        return self._adopt(self._model.grown(ClassRows.group(features, numbers, len(labels))), labels)

    def decision_function(self, X: Any) -> np.ndarray:
        """Logits [rows, classes]. With two classes, as scikit-learn has it: the second's less the first's, [rows]."""
        logits = self._map_logits(X, lambda logits: logits[:, self._columns])
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities [rows, classes], with all classes taken as equally common."""
        return self._map_logits(X, lambda logits: logits[:, self._columns].double().softmax(1))

    def predict(self, X: Any) -> np.ndarray:
        places = self._map_logits(X, lambda logits: logits[:, self._columns].argmax(1))
        return self.classes_[places]

    def predict_with_probability(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each row's label and its probability, without holding rows x classes."""
        best = self._map_logits(X, lambda logits: torch.stack(logits[:, self._columns].double().softmax(1).max(1), 1))
        return self.classes_[best[:, 1].astype(int)], best[:, 0]

    def generate(self, label: Any, count: int) -> np.ndarray:
        """`count` synthetic feature rows of a known class, from a method that generates, such as CP-AAN."""
        check_is_fitted(self)
        check_integer("count", count, 1)
        which = torch.tensor([label == known for known in self._labels.tolist()])
        if not which.any():
            raise InputError(f"label {label!r} is not one of the model's classes")
        return self._model.generate(which, count)[0].numpy()

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is complete."""
        check_is_fitted(self)
        kept = {name: getattr(self, name) for name in ("method", "random_state", "recipe", "episodes")}
        plain = {k: v if isinstance(v, str) else int(v) if isinstance(v, Integral) else None for k, v in kept.items()}
        write_model(path, self._model, self._labels, plain)

    @classmethod
    def load(cls, path: PathLike, device: str = "auto") -> Self:
        target = choose_device(device)
        model, labels, parameters = read_model(path)
        model.method.to(target)
        return cls(**parameters, device=device)._adopt(model, labels)

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            return int(check_random_state(self.random_state).randint(2**31))
        check_integer("random_state", self.random_state, 0, 2**32 - 1)
        return int(self.random_state)

    def _adopt(self, model: Model, labels: np.ndarray) -> Self:
        order = np.argsort(labels)
        self._model, self._labels = model, labels
        self._columns: Any = slice(None) if (np.diff(order) > 0).all() else torch.from_numpy(order)
        self.classes_, self.class_counts_ = labels[order], model.memory.counts.numpy()[order]
        self.base_classes_ = np.sort(labels[model.memory.is_base.numpy()])
        self.method_, self.reason_, self.n_features_in_ = model.name, model.reason, model.memory.means.shape[1]
        self.specification_ = spell(model.name, model.method.settings)
        return self

    def _checked(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        features = as_features(X)
        if features.shape[1] != self.n_features_in_:
            raise InputError(f"features have {features.shape[1]} dimensions, but the model has {self.n_features_in_}")
        return features

    def _map_logits(self, X: Any, reduce: Callable[[Tensor], Tensor]) -> np.ndarray:
        features, result = self._checked(X), None
        step = 1 + _SCORES_AT_ONCE // max(len(self.classes_), self.n_features_in_)
        for first in range(0, len(features), step):
            part = reduce(self._model.logits(tensor_of(features[first : first + step]))).numpy(force=True)
            if result is None:
                result = np.empty((len(features), *part.shape[1:]), part.dtype)
            result[first : first + step] = part
        assert result is not None
        return result
