"""`predict`, `score` and `suggest`, which use a model and leave it as it is."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lowshot.cli.options import Data, Device, Header, IgnoreColumns, LabelColumn, Labels, ModelFile, Queries, Quiet
from lowshot.errors import InputError, about
from lowshot.io.atomic import check_keeps_inputs, check_writable
from lowshot.io.predictions import Guess, write_predictions

if TYPE_CHECKING:
    from lowshot.io.dataset import Dataset
    from lowshot.model.predicting import Model, Predictions

UNKNOWN = "unknown"
CsvOutput = Annotated[Path | None, Option("--output", "-o", help="The CSV to write.", show_default="print it")]


def _load(model: Path, device: str) -> "Model":
    from lowshot.model.model_file import read_model
    from lowshot.runtime.devices import choose_device

    return read_model(model, choose_device(device))


def _guesses(found: "Predictions", known: Iterable[bool]) -> Iterator[list[Guess]]:
    for labels, probabilities, is_known in zip(
        found.labels.tolist(), found.probabilities.tolist(), known, strict=False
    ):
        guesses: list[Guess] = list(zip(labels, probabilities, strict=True))
        yield guesses if is_known else [(UNKNOWN, None), *guesses[:-1]]


def _for_every_item(dataset: "Dataset", results: Iterable[Any], nothing: Any) -> Iterator[Any]:
    """The readable items' results, with `nothing` in the place of each unreadable image."""
    remaining = iter(results)
    for place in range(len(dataset.items) + len(dataset.unreadable)):
        yield nothing if place in dataset.unreadable else next(remaining)


def predict(
    model: ModelFile,
    data: Queries,
    output: CsvOutput = None,
    top: Annotated[int, Option(min=1, help="How many labels to give for each item.")] = 1,
    unknown: Annotated[
        bool, Option("--unknown", help="Answer 'unknown' for what is unlike every class, and add a novelty column.")
    ] = False,
    accept: Annotated[
        float | None, Option(help="As --unknown, accepting this share of known classes' items.", show_default="0.9")
    ] = None,
    label_column: LabelColumn = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Write a CSV of each item's label and probability."""
    if output:
        check_writable(output, model, data)

    from lowshot.io.dataset import TableOptions
    from lowshot.model.novelty import DEFAULT_ACCEPT
    from lowshot.model.predicting import check_accept

    unknown = unknown or accept is not None
    accept = DEFAULT_ACCEPT if accept is None else accept
    check_accept(accept)
    loaded = _load(model, device)
    if unknown and UNKNOWN in loaded.labels.tolist():
        raise InputError(f"{model}: has a class called {UNKNOWN!r}, so --unknown would be ambiguous; rename it")
    table = TableOptions(label_column, ignore_columns, header)
    dataset = loaded.expects.read(data, None, device, not quiet, need_labels=False, table=table).reported()
    check_keeps_inputs(output, dataset)
    with about(data):
        found = loaded.predict_top(dataset, top)
    known: Iterable[bool] = repeat(True)
    novelty = None
    if unknown and loaded.has_novelty_scores:
        scores = loaded.novelty(dataset)
        known = scores <= accept
        novelty = _for_every_item(dataset, scores.tolist(), None)
    elif unknown:
        known = loaded.is_known(dataset, accept)
    items = (dataset.images or dataset).items
    rows = zip(items, _for_every_item(dataset, _guesses(found, known), []), strict=True)
    write_predictions(output, found.labels.shape[1], rows, novelty)
    if output and output.is_file():
        print(f"Wrote {output}: {len(found.labels)} predictions.")


def suggest(
    model: ModelFile,
    data: Queries,
    count: Annotated[int, Option(min=1, help="How many to name.")] = 10,
    output: CsvOutput = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Name the unlabelled items most worth labelling, the most useful first, with the model's guess for each."""
    if output:
        check_writable(output, model, data)

    from lowshot.io.dataset import TableOptions

    loaded = _load(model, device)
    table = TableOptions(ignore_columns=ignore_columns, header=header)
    dataset = loaded.expects.read(data, None, device, not quiet, need_labels=False, table=table).reported()
    check_keeps_inputs(output, dataset)
    with about(data):
        chosen = loaded.suggest(dataset, count)
        guesses = list(_guesses(loaded.predict_top(dataset, 1), repeat(True)))
    write_predictions(output, 1, [(dataset.items[row], guesses[row]) for row in chosen.tolist()])
    if output and output.is_file():
        print(f"Wrote {output}: {len(chosen)} suggestions.")


def score(
    model: ModelFile,
    data: Data,
    labels: Labels = None,
    label_column: LabelColumn = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Print a model's accuracy on labelled data, class by class."""
    import numpy as np

    from lowshot.io.dataset import TableOptions

    loaded = _load(model, device)
    table = TableOptions(label_column, ignore_columns, header)
    dataset = loaded.expects.read(data, labels, device, not quiet, need_labels=True, table=table).reported()
    with about(data):
        truth = loaded.labels_of(dataset)
        is_right = loaded.predict(dataset) == truth
    classes, numbers, counts = np.unique(truth, return_inverse=True, return_counts=True)
    right_counts = np.bincount(numbers[is_right], minlength=len(classes))
    is_in_model = np.isin(classes, loaded.labels)
    print("accuracy    right       of  class")
    for label, right, count, is_known in zip(classes.tolist(), right_counts, counts, is_in_model, strict=True):
        print(f"{right / count:8.1%} {right:8} {count:8}  {label}" + ("" if is_known else " (not in the model)"))
    balanced = (right_counts / counts).mean()
    print(f"Accuracy {is_right.mean():.1%} on {len(truth)} examples, and {balanced:.1%} with classes counting equally.")
