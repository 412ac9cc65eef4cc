"""`add`, `remove`, `rename` and `export`, which each make a model from another."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lowshot
from lowshot.cli.options import (
    MODEL_ENDING,
    Device,
    Encoding,
    Header,
    IgnoreColumns,
    LabelColumn,
    Labels,
    ModelFile,
    ModelOutput,
    Output,
    Quiet,
    Unlabelled,
)
from lowshot.errors import InputError, about


@contextmanager
def _editing(model: Path, output: Path, device: str, quiet: bool) -> Iterator["lowshot.Classifier"]:
    """Holds the output's lock from reading to writing, so that of two changes at once, neither is lost."""
    with lowshot.locked(output):
        classifier = lowshot.Classifier.load(model, device, verbose=not quiet)
        old_classes = set(classifier.classes_.tolist())
        old_copies = classifier.near_copies_
        yield classifier
        classifier.save(output)
    if (copies := classifier.near_copies_) > old_copies:
        print(f"Found {copies} near {'copy' if copies == 1 else 'copies'} in all. Each group counts once.")
    if classifier.unlabelled_effect_:
        print(classifier.unlabelled_effect_)
    new_count = len(set(classifier.classes_.tolist()) - old_classes)
    unlabelled_count = classifier.describe()["unlabelled_rows"]
    classes = f"{len(classifier.classes_)} classes" + (f", {new_count} of them new" if new_count else "")
    unlabelled = f" and {unlabelled_count} unlabelled ones" if unlabelled_count else ""
    print(f"Wrote {output}: {classes}, with {classifier.class_counts_.sum()} examples{unlabelled}.")


def add(
    model: ModelFile,
    output: ModelOutput,
    data: Annotated[Path | None, Argument(metavar="[DATA]", help="Labelled images or features.")] = None,
    label: Annotated[str | None, Option(help="The class of everything in DATA, such as one photo.")] = None,
    unlabelled: Unlabelled = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
    encoding: Encoding = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Add classes, more examples of known ones, or unlabelled data to a model. The old data is not needed."""
    lowshot.check_writable(output, data, labels, unlabelled, ending=MODEL_ENDING)
    if data is None and (unlabelled is None or label or labels):
        raise InputError("give DATA to add" + ("" if unlabelled else ", or --unlabelled"))
    if label is not None and (labels or not label.strip()):
        raise InputError("--label must be a name, and cannot go with --labels")
    with _editing(model, output, device, quiet) as classifier:
        if data:
            dataset = classifier.read(
                data,
                label or labels,
                need_labels=True,
                label_column=label_column,
                ignore_columns=ignore_columns,
                header=header,
                encoding=encoding,
            ).reported()
            lowshot.check_writable(output, dataset)
            with about(data):
                classifier.add_classes(dataset)
        if unlabelled:
            dataset = classifier.read(unlabelled, header=header, encoding=encoding).reported()
            lowshot.check_writable(output, dataset)
            with about(unlabelled):
                classifier.add_unlabelled(dataset)


def remove(
    model: ModelFile,
    output: ModelOutput,
    classes: Annotated[list[str] | None, Argument(metavar="[CLASS]...", help="The classes to remove.")] = None,
    examples: Annotated[
        Path | None, Option(help="Single examples to remove: an image, a folder or list of them, or features.")
    ] = None,
    unlabelled: Annotated[bool, Option("--unlabelled", help="Forget all unlabelled data.")] = False,
    header: Header = None,
    encoding: Encoding = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Remove classes or single examples from a model. What is removed is gone from the file."""
    lowshot.check_writable(output, examples, ending=MODEL_ENDING)
    if not (classes or examples or unlabelled):
        raise InputError("name the classes to remove, or give --examples or --unlabelled")
    with _editing(model, output, device, quiet) as classifier:
        if examples:
            dataset = classifier.read(examples, header=header, encoding=encoding).reported()
            lowshot.check_writable(output, dataset)
            with about(examples):
                classifier.remove_examples(dataset)
        if classes:
            classifier.remove_classes(classes, from_text=True)
        if unlabelled:
            classifier.remove_unlabelled()


def rename(
    model: ModelFile,
    old: Annotated[str, Argument(metavar="OLD", help="A class of the model.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name. If that is another class's, the two are merged.")],
    output: ModelOutput,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Rename a model's class, or merge it into another."""
    lowshot.check_writable(output, ending=MODEL_ENDING)
    if not new.strip():
        raise InputError("NEW must be a name")
    with _editing(model, output, device, quiet) as classifier:
        classifier.rename_classes({old: new}, from_text=True)


def export(model: ModelFile, output: Output) -> None:
    """Write a model for prediction only, which holds at most three vectors for each class and none of the rows."""
    lowshot.check_writable(output, model, ending=MODEL_ENDING)
    lowshot.Classifier.load(model, "cpu").save(output, prediction_only=True)
    print(f"Wrote {output}")
