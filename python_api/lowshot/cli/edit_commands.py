"""`add`, `remove`, `rename` and `export`, which each make a model from another."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lowshot.cli.options import (
    Device,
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
from lowshot.io.atomic import check_keeps_inputs, check_writable, locked

if TYPE_CHECKING:
    from lowshot.model.predicting import Model


def _edit(model: Path, output: Path, device: str, change: "Callable[[Model], Model]") -> None:
    """Holds the output's lock from reading to writing, so that of two changes at once, neither is lost."""
    from lowshot.model.model_file import read_model, write_model
    from lowshot.reports.fit_summary import describe_near_copies
    from lowshot.runtime.devices import choose_device

    with locked(output):
        before = read_model(model, choose_device(device))
        after = change(before)
        write_model(output, after)
    new_count = len(set(after.labels.tolist()) - set(before.labels.tolist()))
    unlabelled = f" and {len(after.unlabelled)} unlabelled ones" if len(after.unlabelled) else ""
    examples = f"{after.counts.sum()} examples{unlabelled}"
    classes = f"{len(after.labels)} classes" + (f", {new_count} of them new" if new_count else "")
    if after.near_copy_count > before.near_copy_count:
        print(describe_near_copies(after))
    if after.unlabelled_effect:
        print(after.unlabelled_effect)
    print(f"Wrote {output}: {classes}, with {examples}.")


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
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Add classes, more examples of known ones, or unlabelled data to a model. The old data is not needed."""
    check_writable(output, data, labels, unlabelled)
    if data is None and (unlabelled is None or label or labels):
        raise InputError("give DATA to add" + ("" if unlabelled else ", or --unlabelled"))
    if label is not None and (labels or not label.strip()):
        raise InputError("--label must be a name, and cannot go with --labels")

    from dataclasses import replace

    from lowshot.io.dataset import TableOptions
    from lowshot.model import editing

    def change(current: "Model") -> "Model":
        current.method_for("grow")
        if data:
            table = TableOptions(label_column, ignore_columns, header)
            dataset = current.expects.read(data, label or labels, device, not quiet, True, table).reported()
            check_keeps_inputs(output, dataset)
            with about(data):
                current = editing.add(current, replace(dataset, labels_are_text=True) if label else dataset, not quiet)
        if unlabelled:
            pile = current.expects.read_unlabelled(unlabelled, device, not quiet, header)
            check_keeps_inputs(output, pile)
            current = editing.add_unlabelled(current, pile)
        return current

    _edit(model, output, device, change)


def remove(
    model: ModelFile,
    output: ModelOutput,
    classes: Annotated[list[str] | None, Argument(metavar="[CLASS]...", help="The classes to remove.")] = None,
    examples: Annotated[
        Path | None, Option(help="Single examples to remove: an image, a folder or list of them, or features.")
    ] = None,
    unlabelled: Annotated[bool, Option("--unlabelled", help="Forget all unlabelled data.")] = False,
    header: Header = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Remove classes or single examples from a model. What is removed is gone from the file."""
    check_writable(output, examples)
    if not (classes or examples or unlabelled):
        raise InputError("name the classes to remove, or give --examples or --unlabelled")

    from lowshot.model import editing

    def change(current: "Model") -> "Model":
        if examples:
            dataset = current.expects.read_unlabelled(examples, device, not quiet, header)
            check_keeps_inputs(output, dataset)
            with about(examples):
                current = editing.remove_examples(current, dataset, not quiet)
        if classes:
            current = editing.remove_classes(current, classes, from_text=True, verbose=not quiet)
        return editing.remove_unlabelled(current) if unlabelled else current

    _edit(model, output, device, change)


def rename(
    model: ModelFile,
    old: Annotated[str, Argument(metavar="OLD", help="A class of the model.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name. If that is another class's, the two are merged.")],
    output: ModelOutput,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Rename a model's class, or merge it into another."""
    check_writable(output)
    if not new.strip():
        raise InputError("NEW must be a name")

    from lowshot.model.editing import rename_classes

    _edit(model, output, device, lambda current: rename_classes(current, {old: new}, from_text=True, verbose=not quiet))


def export(model: ModelFile, output: Output) -> None:
    """Write a model for prediction only, which holds at most three vectors for each class and none of the rows."""
    check_writable(output, model)

    from lowshot.model import editing
    from lowshot.model.model_file import read_model, write_model
    from lowshot.runtime.devices import choose_device

    write_model(output, editing.export(read_model(model, choose_device("cpu"))))
    print(f"Wrote {output}")
