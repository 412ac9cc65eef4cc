"""A model whose classes have labels, and which takes a user's data. The classifier and the commands share it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.arrays import tensor_of
from lowshot.data.labels import match_labels
from lowshot.errors import InputError, check_integer
from lowshot.io.dataset import Dataset
from lowshot.methods.registry import spell
from lowshot.model import suggestions
from lowshot.model.examples import copied_rows, row_keys
from lowshot.model.fitted import Model
from lowshot.model.growth import TrainingData
from lowshot.model.inputs import ExpectedInput
from lowshot.runtime.torch_state import standard_torch_state

_SCORES_AT_ONCE = 1 << 21


class Predictions(NamedTuple):
    """The likeliest classes of each row.

    Attributes:
        labels: [rows, k], the likeliest first.
        probabilities: [rows, k].
    """

    labels: np.ndarray
    probabilities: np.ndarray


def check_accept(accept: Any) -> None:
    """Refuses a share of known rows that is not one."""
    if isinstance(accept, bool) or not isinstance(accept, (int, float, np.floating)) or not 0 < accept <= 1:
        raise InputError(f"accept must be a share above 0 and up to 1, such as 0.9; got {accept!r}")


@dataclass(frozen=True)
class NamedModel:
    """It never changes: model/editing.py makes new ones. So a prediction always comes from one whole model.

    Attributes:
        model: what scores the classes.
        labels: [classes], in the model's order. That is sorted, except in a version 1 model that had grown.
        expects: the input that it takes.
        parameters: the classifier's own arguments, to give back when it is loaded.
        training: None in a version 1 model, and in one that is for prediction only.
        prediction_only: whether it was saved without what growing needs.
    """

    model: Model
    labels: np.ndarray
    expects: ExpectedInput
    parameters: dict[str, Any]
    training: TrainingData | None = None
    prediction_only: bool = False

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.labels)

    @cached_property
    def classes(self) -> np.ndarray:
        """The labels, sorted. Every result's columns follow them."""
        return self.labels[self._order]

    @property
    def counts(self) -> np.ndarray:
        """Each class's number of labelled rows."""
        return self.model.memory.counts.numpy()[self._order]

    @property
    def is_base(self) -> np.ndarray:
        """Whether each class is a base class."""
        return self.model.memory.is_base.numpy()[self._order]

    @property
    def specification(self) -> str:
        """The method with its settings, as a user would write it."""
        return spell(self.model.name, self.model.method.settings)

    def to(self, device: torch.device) -> "NamedModel":
        """The same model on another device."""
        return replace(self, model=self.model.to(device))

    def labels_of(self, dataset: Dataset) -> np.ndarray:
        """The data's labels, spelled as the model's are."""
        return match_labels(dataset.labelled[1], self.labels, dataset.labels_are_text)

    def class_numbers(self, labels: Any, from_text: bool = False) -> list[int]:
        """The model's numbers for some of its labels. Any other label is refused."""
        numbers = {label: number for number, label in enumerate(self.labels.tolist())}
        given = match_labels(labels, self.labels, from_text).tolist()
        for label in given:
            if label not in numbers:
                raise InputError(f"label {label!r} is not one of the model's classes")
        return [numbers[label] for label in given]

    def _sorted(self, scores: Tensor) -> Tensor:
        is_sorted = (np.diff(self._order) > 0).all()
        return scores if is_sorted else scores[:, torch.from_numpy(self._order)]

    def _logits(self, rows: Tensor) -> Tensor:
        return self._sorted(self.model.logits(rows))

    @standard_torch_state()
    def _map(self, dataset: Dataset, function: Callable[[Tensor], list[Tensor]]) -> list[np.ndarray]:
        """`function`'s results for all rows, a few megabytes at a time."""
        features = self.expects.features(dataset)
        step = 1 + _SCORES_AT_ONCE // max(len(self.labels), self.expects.width)
        results: list[np.ndarray] = []
        for first in range(0, len(features), step):
            parts = [part.numpy(force=True) for part in function(tensor_of(features[first : first + step]))]
            results = results or [np.empty((len(features), *part.shape[1:]), part.dtype) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[first : first + step] = part
        return results

    def logits(self, dataset: Dataset) -> np.ndarray:
        """[rows, classes]"""
        return self._map(dataset, lambda rows: [self._logits(rows)])[0]

    def probabilities(self, dataset: Dataset) -> np.ndarray:
        """[rows, classes]"""
        return self._map(dataset, lambda rows: [self._logits(rows).double().softmax(1)])[0]

    def predict(self, dataset: Dataset) -> np.ndarray:
        """[rows] labels."""

        def best(rows: Tensor) -> list[Tensor]:
            scores = self._sorted(self.model.ranking(rows))
            # numpy's argmax is several times quicker than torch's.
            return [torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)]

        return self.classes[self._map(dataset, best)[0]]

    def predict_top(self, dataset: Dataset, k: int) -> Predictions:
        """The k likeliest classes, without holding rows x classes."""
        check_integer("k", k, 1)

        def top(rows: Tensor) -> list[Tensor]:
            logits = self._logits(rows)
            _, places = logits.topk(min(k, logits.shape[1])) if k > 1 else logits.max(1, keepdim=True)
            return [places, logits.softmax(1).gather(1, places)]

        places, probabilities = self._map(dataset, top)
        return Predictions(self.classes[places], probabilities)

    def novelty(self, dataset: Dataset) -> np.ndarray:
        """[rows], from 0 to 1."""
        return self._map(dataset, lambda rows: [self.model.novelty(rows)])[0]

    def is_known(self, dataset: Dataset, accept: float) -> np.ndarray:
        """bool [rows]"""
        check_accept(accept)
        return self._map(dataset, lambda rows: [self.model.is_known(rows, accept)])[0]

    @standard_torch_state()
    def suggest(self, dataset: Dataset, count: int) -> np.ndarray:
        """Up to `count` row numbers, the most useful to label first. Repeats and labelled rows are passed over."""
        check_integer("count", count, 1, suggestions.MAX_CANDIDATES)
        features = self.expects.features(dataset)
        keys, rows = np.unique(row_keys(features).numpy(), return_index=True)
        if self.training:
            rows = rows[~np.isin(keys, self.training.examples.keys.numpy())]
        # The rows are in the order of their hashes, so the first are a fair sample.
        rows = np.sort(rows[: suggestions.MAX_CANDIDATES])
        if not len(rows):
            return rows
        candidates = copied_rows(features, torch.from_numpy(rows))
        return rows[suggestions.most_useful(self.model, candidates, min(count, len(rows))).numpy()]

    @standard_torch_state()
    def generate(self, label: Any, count: int) -> np.ndarray:
        """Synthetic features [count, D] of one class."""
        check_integer("count", count, 1)
        self.check_can_change("generate")
        (number,) = self.class_numbers([label])
        return self.model.generate(torch.arange(len(self.labels)) == number, count)[0].numpy()

    def check_can_change(self, action: str) -> None:
        """Refuses a model that is for prediction only. `action` is a verb, for the message."""
        if self.prediction_only:
            raise InputError(f"this model was saved for prediction only, so it cannot {action}; use the full one")
