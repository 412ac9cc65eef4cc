"""The model, and all that it answers. model/fitting.py makes one, and model/editing.py makes one from another."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.arrays import tensor_of
from lowshot.data.classes import ClassMemory
from lowshot.data.labels import match_labels
from lowshot.errors import InputError, check_integer
from lowshot.io.dataset import Dataset
from lowshot.methods.augmenting import generate_features
from lowshot.methods.interface import Method
from lowshot.methods.registry import Choice, spell
from lowshot.model import suggestions
from lowshot.model.calibration import Calibration
from lowshot.model.examples import Examples, copied_rows
from lowshot.model.head import Head
from lowshot.model.inputs import ExpectedInput
from lowshot.model.novelty import DEFAULT_ACCEPT, Thresholds, anchors, novelty_scores, similarity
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


class FitOptions(NamedTuple):
    """What the user asked for.

    Attributes:
        choice: the method, which may be "auto".
        seed: for all that is random.
        parameters: the classifier's own arguments, to give back when it is loaded.
    """

    choice: Choice
    seed: int
    parameters: dict[str, Any]


def check_accept(accept: Any) -> None:
    """Refuses a share of known rows that is not one."""
    if isinstance(accept, bool) or not isinstance(accept, (int, float, np.floating)) or not 0 < accept <= 1:
        raise InputError(f"accept must be a share above 0 and up to 1, such as 0.9; got {accept!r}")


@dataclass(frozen=True)
class Model:
    """It never changes. So threads may share it, and a prediction always comes from one whole model.

    Attributes:
        labels: [classes], in the order of the model's tensors.
        counts: [classes], the labelled examples of each, near copies included.
        expects: the input that it takes.
        options: what the user asked for.
        chosen: the method in use, with its settings.
        reason: why it was chosen.
        method: fitted, and updated to the classes. An export that has a head needs none.
        head: what predicts, if the method is linear. The temperature is part of it.
        memory: the classes' means and counts, with near copies counted once.
        calibration: from the method's scores to logits.
        thresholds: for telling strangers.
        examples: the labelled rows, unless the model keeps none.
        unlabelled: a sample of the unlabelled rows.
        unlabelled_effect: what those changed, in words.
        fitted_counts: [classes], how many of each one's examples the method was last fitted to.
        prediction_only: whether it is an export.
    """

    labels: np.ndarray
    counts: Tensor
    expects: ExpectedInput
    options: FitOptions
    chosen: Choice
    reason: str
    method: Method | None
    head: Head | None
    memory: ClassMemory
    calibration: Calibration
    thresholds: Thresholds
    examples: Examples | None
    unlabelled: Examples
    unlabelled_effect: str
    fitted_counts: Tensor
    prediction_only: bool = False

    @cached_property
    def order(self) -> np.ndarray:
        """The classes' numbers, in the order of their labels."""
        return np.argsort(self.labels)

    @cached_property
    def classes(self) -> np.ndarray:
        """The labels, sorted. Every result's columns follow them."""
        return self.labels[self.order]

    @property
    def class_counts(self) -> np.ndarray:
        """The number of labelled examples of each of `classes`."""
        return self.counts.numpy()[self.order]

    @property
    def is_base(self) -> np.ndarray:
        """Whether each of `classes` is a base class."""
        return self.memory.is_base.numpy()[self.order]

    @property
    def near_copy_count(self) -> int:
        """How many labelled examples do not count, since another stands for them."""
        return int(self.counts.sum() - self.memory.counts.sum())

    @property
    def specification(self) -> str:
        """The method with its settings, as a user would write it."""
        return spell(self.chosen.name, self.chosen.settings)

    @property
    def predictor(self) -> Method:
        """The head, or else the method."""
        predictor = self.head or self.method
        assert predictor is not None
        return predictor

    def method_for(self, action: str) -> Method:
        """The method, for work that an export cannot do. `action` is a verb, for the message."""
        if self.prediction_only or self.method is None:
            raise InputError(f"this model was saved for prediction only, so it cannot {action}; use the full one")
        return self.method

    def to(self, device: torch.device) -> "Model":
        """The same model on another device."""
        if self.predictor.device == device:
            return self
        # Moving a module changes its parameters in place, and copies share those.
        method, head = deepcopy((self.method, self.head))
        return replace(self, method=method and method.to(device), head=head and head.to(device))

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

    @standard_torch_state()
    def _map(self, dataset: Dataset, function: Callable[[Tensor], list[Tensor]]) -> list[np.ndarray]:
        """`function`'s results for all rows, which it gets a few megabytes at a time on the model's device."""
        features = self.expects.features(dataset)
        step = 1 + _SCORES_AT_ONCE // max(len(self.labels), self.expects.width)
        results: list[np.ndarray] = []
        for first in range(0, len(features), step):
            rows = tensor_of(features[first : first + step]).to(self.predictor.device, torch.float32)
            parts = [part.numpy(force=True) for part in function(rows)]
            results = results or [np.empty((len(features), *part.shape[1:]), part.dtype) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[first : first + step] = part
        return results

    @cached_property
    def _line(self) -> Tensor:
        return self.calibration.line(self.memory).to(self.predictor.device)

    def _logits(self, rows: Tensor) -> Tensor:
        logits = self.predictor(rows)
        if self.head is None:
            gains, offsets = self._line
            logits = torch.addcmul(offsets, logits, gains)
        is_sorted = (np.diff(self.order) > 0).all()
        return logits if is_sorted else logits[:, torch.from_numpy(self.order)]

    def logits(self, dataset: Dataset) -> np.ndarray:
        """[rows, classes]"""
        return self._map(dataset, lambda rows: [self._logits(rows)])[0]

    def probabilities(self, dataset: Dataset) -> np.ndarray:
        """[rows, classes]"""
        return self._map(dataset, lambda rows: [self._logits(rows).double().softmax(1)])[0]

    def predict(self, dataset: Dataset) -> np.ndarray:
        """[rows] labels."""

        def best(rows: Tensor) -> list[Tensor]:
            logits = self._logits(rows)
            # numpy's argmax is several times quicker than torch's.
            return [torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)]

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

    @cached_property
    def _anchors(self) -> Tensor:
        return anchors(self.predictor, self.memory.means)

    @cached_property
    def _thresholds_by_class(self) -> Tensor:
        return self.thresholds.by_class(self.memory.counts).to(self.predictor.device)

    def _similarities(self, rows: Tensor) -> Tensor:
        return similarity(self.predictor, self.predictor.prepare(rows), self._anchors)

    @property
    def has_novelty_scores(self) -> bool:
        """False if it has a threshold for just one share of known rows."""
        return len(self.thresholds.levels) > 1

    def novelty(self, dataset: Dataset) -> np.ndarray:
        """[rows], from 0 to 1: the least `accept` at which each row is known."""
        if not self.has_novelty_scores:
            raise InputError("a version 1 model has one fixed threshold for 'unknown'; fit it again to choose another")

        def scores(rows: Tensor) -> list[Tensor]:
            return [novelty_scores(self._similarities(rows), self._thresholds_by_class, self.thresholds.levels)]

        return self._map(dataset, scores)[0]

    def is_known(self, dataset: Dataset, accept: float) -> np.ndarray:
        """bool [rows], true for the share `accept` of known classes' rows."""
        check_accept(accept)
        if self.has_novelty_scores or accept != DEFAULT_ACCEPT:
            return self.novelty(dataset) <= accept
        return self._map(dataset, lambda rows: [(self._similarities(rows) >= self._thresholds_by_class.T).any(1)])[0]

    @standard_torch_state()
    def suggest(self, dataset: Dataset, count: int) -> np.ndarray:
        """Up to `count` row numbers, the most useful to label first. Repeats and labelled rows are passed over."""
        check_integer("count", count, 1, suggestions.MAX_CANDIDATES)
        given = Examples.of(self.expects.features(dataset), digests=dataset.digests)
        _, rows = np.unique(given.identities.numpy(), return_index=True)
        if self.examples is not None:
            rows = rows[~given.matches(self.examples).numpy()[rows]]
        # The rows are in the order of their hashes, so the first are a fair sample.
        rows = np.sort(rows[: suggestions.MAX_CANDIDATES])
        if not len(rows):
            return rows
        method = self.method or self.predictor
        candidates = copied_rows(given.rows, torch.from_numpy(rows)).to(method.device)
        points = method.points(method.prepare(candidates))
        probabilities = self._logits(candidates).softmax(1)
        counts = self.memory.counts[self.order]
        return rows[suggestions.most_useful(points, probabilities, counts, min(count, len(rows))).numpy()]

    @standard_torch_state()
    def generate(self, label: Any, count: int) -> np.ndarray:
        """Synthetic features [count, D] of one class."""
        check_integer("count", count, 1)
        method = self.method_for("generate")
        (number,) = self.class_numbers([label])
        which = torch.arange(len(self.labels)) == number
        return generate_features(self.chosen.name, method, self.memory, which, count)[0].numpy()
