"""`fit`, `add` and `predict`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lowshot.cli.options import BackboneName, Data, Device, Episodes, Labels, ModelFile, Output, Quiet, RecipeName, Seed
from lowshot.errors import InputError, about
from lowshot.io.atomic import check_writable
from lowshot.io.predictions import Guess, write_predictions

if TYPE_CHECKING:
    from lowshot.classifier import Predictions
    from lowshot.io.dataset import Dataset

UNKNOWN = "unknown"


def fit(
    data: Data,
    output: Output,
    method: Annotated[str, Option(help="auto, cpaan, covariance-prior, prototypes, logistic and more.")] = "auto",
    backbone: BackboneName = None,
    report: Annotated[Path | None, Option(help="Write an HTML page of the most confused classes here.")] = None,
    labels: Labels = None,
    recipe: RecipeName = "default",
    episodes: Episodes = None,
    checkpoint: Annotated[
        Path | None,
        Option(help="Where CP-AAN saves its training and resumes from.", show_default="OUTPUT.checkpoint, until done"),
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Fit a classifier. Classes with many examples teach it how classes vary."""
    temporary = output.parent / f"{output.name}.checkpoint"
    check_writable(output, data, labels, checkpoint, backbone)
    if report:
        check_writable(report, output, data, labels, checkpoint, backbone)

    from lowshot import LowShotClassifier
    from lowshot.images.features import backbone_named, read_data
    from lowshot.methods.cpaan.hyperparameters import VARIANTS
    from lowshot.methods.registry import choose_method
    from lowshot.reports.fit_summary import Summary

    choose_method(method, recipe, episodes)  # a mistake should not wait for the images to be embedded
    dataset = read_data(data, labels, backbone_named(backbone), device, not quiet, need_labels=True).reported()
    training = {"recipe": recipe, "episodes": episodes, "checkpoint": checkpoint or temporary}
    model = LowShotClassifier(method, seed, device=device, verbose=not quiet).set_params(**training).fit(dataset)
    model.save(output)
    if checkpoint is None and model.method_ in VARIANTS:
        temporary.unlink(missing_ok=True)
    baseline = (
        model if model.method_ == "prototypes" else LowShotClassifier("prototypes", seed, device=device).fit(dataset)
    )
    summary = Summary(dataset, model, baseline)
    print(*summary.lines(), f"Wrote {output}", sep="\n")
    if report:
        summary.write_report(report, f"Classifier for {data.resolve().name}")
        print(f"Wrote {report}")


def add(
    model: ModelFile,
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="The file to write, which may be MODEL.")],
    label: Annotated[str | None, Option(help="The class of everything in DATA, such as one photo.")] = None,
    labels: Labels = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Add new classes, or more examples of known ones, to a model. The old data is not needed."""
    check_writable(output, data, labels)
    if label is not None and (labels or not label.strip()):
        raise InputError("--label must be a name, and cannot go with --labels")

    from lowshot import LowShotClassifier
    from lowshot.io.text_files import typed_labels

    classifier = LowShotClassifier.load(model, device).set_params(verbose=not quiet)
    dataset, before = classifier.read(data, label or labels, need_labels=True).reported(), len(classifier.classes_)
    given = dataset.labelled[1]
    # In text and in folder names, a class called "7" cannot be told from the number.
    if label or dataset.images or (labels or data).suffix.lower() in (".csv", ".tsv", ".txt"):
        given = given.astype(str) if classifier.classes_.dtype.kind == "U" else typed_labels(given.astype(str))
    with about(data):
        classifier.add_classes(dataset, given)
    classifier.save(output)
    print(f"Wrote {output}: {len(classifier.classes_)} classes, {len(classifier.classes_) - before} of them new.")


def _rows(dataset: "Dataset", found: "Predictions", known: Iterable[bool]) -> Iterator[tuple[object, list[Guess]]]:
    """In the order of the input. An unreadable image has no label."""
    results = zip(found.labels.tolist(), found.probabilities.tolist(), known, strict=False)
    for place, item in enumerate((dataset.images or dataset).items):
        guesses: list[Guess] = []
        if place not in dataset.unreadable:
            labels, probabilities, is_known = next(results)
            guesses += zip(labels, probabilities, strict=True)
            guesses = [(UNKNOWN, None), *guesses[:-1]] if not is_known else guesses
        yield item, guesses


def predict(
    model: ModelFile,
    data: Annotated[Path, Argument(metavar="DATA", help="An image, a folder or list of them, or a file of features.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The CSV to write.", show_default="print it")] = None,
    top: Annotated[int, Option(min=1, help="How many labels to give for each item.")] = 1,
    unknown: Annotated[bool, Option("--unknown", help="Answer 'unknown' for what is far from every class.")] = False,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Write a CSV of each item's label and probability."""
    if output:
        check_writable(output, model, data)

    from lowshot import LowShotClassifier

    classifier = LowShotClassifier.load(model, device).set_params(verbose=not quiet)
    if unknown and UNKNOWN in classifier.classes_.tolist():
        raise InputError(f"{model}: has a class called {UNKNOWN!r}, so --unknown would be ambiguous")
    dataset = classifier.read(data).reported()
    with about(data):
        readable = replace(dataset, unreadable={})
        found, known = classifier.predict_top(readable, top), classifier.is_known(readable) if unknown else repeat(True)
    write_predictions(output, found.labels.shape[1], _rows(dataset, found, known))
    if output and output.is_file():
        print(f"Wrote {output}: {len(found.labels)} predictions.")
