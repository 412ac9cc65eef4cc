"""A model's answers as tables: predictions, suggestions and scores by class."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowshot.errors import InputError
from lowshot.io.atomic import PathLike
from lowshot.io.dataset import Dataset
from lowshot.io.predictions import FIRST_COLUMNS, write_csv
from lowshot.model.predicting import Model, check_accept

UNKNOWN = "unknown"


class ClassScores(NamedTuple):
    """How a model did on labelled rows, class by class. It prints as a table.

    Attributes:
        labels: [classes], those of the rows, sorted.
        right: [classes], how many of each were predicted rightly.
        counts: [classes], how many there are.
        is_in_model: bool [classes], false for a label that the model lacks.
    """

    labels: np.ndarray
    right: np.ndarray
    counts: np.ndarray
    is_in_model: np.ndarray

    @property
    def accuracy(self) -> float:
        """The share of all rows that are right."""
        return float(self.right.sum() / self.counts.sum())

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the classes' accuracies."""
        return float(np.mean(self.right / self.counts))

    def __str__(self) -> str:
        lines = ["accuracy    right       of  class"]
        for label, right, count, is_in_model in zip(*(column.tolist() for column in self), strict=True):
            remark = "" if is_in_model else " (not in the model)"
            lines.append(f"{right / count:8.1%} {right:8} {count:8}  {label}{remark}")
        overall = f"Accuracy {self.accuracy:.1%} on {self.counts.sum()} examples"
        return "\n".join([*lines, f"{overall}, and {self.balanced_accuracy:.1%} with classes counting equally."])


def score_by_class(model: Model, dataset: Dataset) -> ClassScores:
    """Compares the predictions for labelled data with its labels."""
    truth = model.labels_of(dataset)
    labels, numbers, counts = np.unique(truth, return_inverse=True, return_counts=True)
    right = np.bincount(numbers[model.predict(dataset) == truth], minlength=len(labels))
    return ClassScores(labels, right, counts, np.isin(labels, model.labels))


def check_can_say_unknown(model: Model, accept: float) -> None:
    """Refuses a share that is not one, and a model whose own class would read as a stranger."""
    check_accept(accept)
    if UNKNOWN in model.labels.tolist():
        raise InputError(f"the model has a class called {UNKNOWN!r}, so --unknown would be ambiguous; rename it")


def _cells(labels: list[Any], probabilities: list[float], is_known: bool, novelty: list[float]) -> list[Any]:
    cells = [cell for guess in zip(labels, probabilities, strict=True) for cell in guess]
    return (cells if is_known else [UNKNOWN, "", *cells[:-2]]) + novelty


def _answers(model: Model, dataset: Dataset, top: int, accept: float | None) -> Iterator[list[Any]]:
    """Each readable item's labels and probabilities in turn, and then its novelty if that is asked for."""
    found = model.predict_top(dataset, top)
    is_known = np.ones(len(found.labels), dtype=bool)
    novelty = np.empty((len(found.labels), 0))
    if accept is not None and model.has_novelty_scores:
        novelty = model.novelty(dataset)[:, None]
        is_known = novelty[:, 0] <= accept
    elif accept is not None:
        is_known = model.is_known(dataset, accept)
    return map(_cells, found.labels.tolist(), found.probabilities.tolist(), is_known.tolist(), novelty.tolist())


def write_predictions(model: Model, dataset: Dataset, path: PathLike | None, top: int, accept: float | None) -> None:
    """Writes a row for every item. That of an unreadable image has no label."""
    header = list(FIRST_COLUMNS)
    for rank in range(2, min(top, len(model.labels)) + 1):
        header += [f"label_{rank}", f"probability_{rank}"]
    if accept is not None and model.has_novelty_scores:
        header.append("novelty")
    answers = _answers(model, dataset, top, accept)
    no_answer = [""] * (len(header) - 1)
    items = enumerate((dataset.images or dataset).items)
    write_csv(path, header, ([item, *(no_answer if at in dataset.unreadable else next(answers))] for at, item in items))


def _items_from(folder: Path, dataset: Dataset, rows: np.ndarray) -> Iterable[Any]:
    """The rows' names. That of an image file is the way to it from `folder`."""
    images = dataset.images
    if images is None:
        return [dataset.items[row] for row in rows.tolist()]
    chosen = images.at(images.places_except(dataset.unreadable)[rows])
    return [
        os.path.relpath(source.parent.resolve() / source.name, folder.resolve()) if isinstance(source, Path) else item
        for source, item in zip(chosen.sources, chosen.items, strict=True)
    ]


def write_suggestions(model: Model, dataset: Dataset, path: PathLike | None, count: int) -> int:
    """Writes the rows most worth labelling, with an empty column for their labels, and returns their number."""
    rows = model.suggest(dataset, count)
    found = model.predict_top(dataset, 1)
    items = _items_from(Path(path or "").parent, dataset, rows)
    guesses = zip(items, found.labels[rows, 0].tolist(), found.probabilities[rows, 0].tolist(), strict=True)
    write_csv(path, ["item", "label", "guess", "probability"], ([item, "", *guess] for item, *guess in guesses))
    return len(rows)
