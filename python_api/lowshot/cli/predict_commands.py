"""`predict`, `score` and `suggest`, which use a model and leave it as it is."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lowshot
from lowshot.cli.options import (
    Data,
    Device,
    Encoding,
    Header,
    IgnoreColumns,
    LabelColumn,
    Labels,
    ModelFile,
    Queries,
    Quiet,
    output_option,
)
from lowshot.errors import InputError, about

CsvOutput = Annotated[Path | None, output_option("The CSV to write.", "--output", "-o", show_default="print it")]
_USUAL_ACCEPT = 0.9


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
    encoding: Encoding = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Write a CSV of each item's label and probability."""
    if output:
        lowshot.check_writable(output, model, data, ending=".csv")
    if unknown and accept is None:
        accept = _USUAL_ACCEPT
    if accept is not None and not 0 < accept <= 1:  # This mistake should not wait for the images to be embedded.
        raise InputError(f"--accept must be a share above 0 and up to 1, such as 0.9; got {accept}")
    classifier = lowshot.Classifier.load(model, device, verbose=not quiet)
    dataset = classifier.read(
        data, label_column=label_column, ignore_columns=ignore_columns, header=header, encoding=encoding
    ).reported()
    with about(data):
        classifier.write_predictions(dataset, output, top, accept)
    if output and output.is_file():
        print(f"Wrote {output}: {len(dataset.features)} predictions.")


def suggest(
    model: ModelFile,
    data: Queries,
    count: Annotated[int, Option(min=1, help="How many to name.")] = 10,
    output: CsvOutput = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
    encoding: Encoding = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Name the items most worth labelling, the most useful first. Fill in their labels, then `add` the CSV."""
    if output:
        lowshot.check_writable(output, model, data, ending=".csv")
    classifier = lowshot.Classifier.load(model, device, verbose=not quiet)
    dataset = classifier.read(data, ignore_columns=ignore_columns, header=header, encoding=encoding).reported()
    with about(data):
        chosen_count = classifier.write_suggestions(dataset, output, count)
    if output and output.is_file():
        print(f"Wrote {output}: {chosen_count} suggestions.")


def score(
    model: ModelFile,
    data: Data,
    labels: Labels = None,
    label_column: LabelColumn = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
    encoding: Encoding = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Print a model's accuracy on labelled data, class by class."""
    classifier = lowshot.Classifier.load(model, device, verbose=not quiet)
    dataset = classifier.read(
        data, labels, True, label_column=label_column, ignore_columns=ignore_columns, header=header, encoding=encoding
    ).reported()
    with about(data):
        print(classifier.score_by_class(dataset))
