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
    from lowshot.model.named import NamedModel


def _edit(model: Path, output: Path, device: str, change: "Callable[[NamedModel], NamedModel]") -> None:
    """Holds the output's lock from reading to writing, so that of two changes at once, neither is lost."""
    from lowshot.model.model_file import read_model, write_model
    from lowshot.runtime.devices import choose_device

    with locked(output):
        before = read_model(model, choose_device(device))
        after = change(before)
        write_model(output, after)
    new_count = len(set(after.labels.tolist()) - set(before.labels.tolist()))
    pile_size = len(after.training.pile) if after.training else 0
    examples = f"{after.counts.sum()} examples" + (f" and {pile_size} unlabelled ones" if pile_size else "")
    classes = f"{len(after.labels)} classes" + (f", {new_count} of them new" if new_count else "")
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

    def change(named: "NamedModel") -> "NamedModel":
        named.check_can_change("grow")
        if data:
            table = TableOptions(label_column, ignore_columns, header)
            dataset = named.expects.read(data, label or labels, device, not quiet, True, table).reported()
            check_keeps_inputs(output, dataset)
            with about(data):
                named = editing.add(named, replace(dataset, labels_are_text=True) if label else dataset, not quiet)
        if unlabelled:
            pile = named.expects.read_unlabelled(unlabelled, device, not quiet, header)
            check_keeps_inputs(output, pile)
            named = editing.add_unlabelled(named, pile)
        return named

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

    def change(named: "NamedModel") -> "NamedModel":
        if examples:
            dataset = named.expects.read_unlabelled(examples, device, not quiet, header)
            check_keeps_inputs(output, dataset)
            with about(examples):
                named = editing.remove_examples(named, dataset, not quiet)
        if classes:
            named = editing.remove_classes(named, classes, from_text=True, verbose=not quiet)
        return editing.remove_unlabelled(named) if unlabelled else named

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

    _edit(model, output, device, lambda named: rename_classes(named, {old: new}, from_text=True, verbose=not quiet))


def export(model: ModelFile, output: Output) -> None:
    """Write a model for prediction only, without the feature rows that it keeps in order to grow."""
    check_writable(output, model)

    from lowshot.model.model_file import read_model, write_model
    from lowshot.runtime.devices import choose_device

    write_model(output, read_model(model, choose_device("cpu")), prediction_only=True)
    print(f"Wrote {output}")
