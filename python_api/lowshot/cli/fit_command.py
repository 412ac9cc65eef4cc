"""`fit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lowshot.cli.options import (
    BackboneName,
    Data,
    Device,
    Episodes,
    Header,
    IgnoreColumns,
    LabelColumn,
    Labels,
    Output,
    Quiet,
    RecipeName,
    Seed,
    Unlabelled,
)
from lowshot.io.atomic import check_keeps_inputs, check_writable, locked


def fit(
    data: Data,
    output: Output,
    method: Annotated[str, Option(help="auto, cpaan, covariance-prior, prototypes, logistic and more.")] = "auto",
    backbone: BackboneName = None,
    unlabelled: Unlabelled = None,
    report: Annotated[Path | None, Option(help="Write an HTML page of the likely mistakes here.")] = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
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
    """Fit a classifier. The classes may be of any sizes."""
    inputs = (data, unlabelled, labels, checkpoint, backbone)
    check_writable(output, *inputs)
    if report:
        check_writable(report, output, *inputs)

    from lowshot.images.encoder import Encoder
    from lowshot.io.dataset import TableOptions
    from lowshot.methods.cpaan.hyperparameters import VARIANTS
    from lowshot.methods.interface import Run
    from lowshot.methods.registry import choose_method
    from lowshot.model import editing, fitting
    from lowshot.model.inputs import ExpectedInput, read_data
    from lowshot.model.model_file import write_model
    from lowshot.reports.fit_summary import FitSummary
    from lowshot.runtime.devices import choose_device

    # A mistake in the method should not wait for the images to be embedded.
    choice = choose_method(method, recipe, episodes)
    if unlabelled and choice.name != "auto":
        editing.check_takes_unlabelled(choice.name, choice.method_class)
    verbose = not quiet
    table = TableOptions(label_column, ignore_columns, header)
    dataset = read_data(data, labels, Encoder(backbone), device, verbose, True, table).reported()
    pile = ExpectedInput.of(dataset).read_unlabelled(unlabelled, device, verbose, header) if unlabelled else None
    for path in (output, report):
        check_keeps_inputs(path, dataset, *([pile] if pile else []))

    usual_checkpoint = output.parent / f"{output.name}.checkpoint"
    run = Run(seed, verbose, checkpoint or usual_checkpoint)
    options = fitting.fit_options(choice, seed, method, True, recipe, episodes)
    model, estimate, folds = fitting.fit(dataset, options, run, choose_device(device))
    if pile:
        model = editing.add_unlabelled(model, pile)
    with locked(output):
        write_model(output, model)
    if checkpoint is None and choice.name in VARIANTS:
        usual_checkpoint.unlink(missing_ok=True)

    summary = FitSummary(dataset, model, estimate, folds)
    print(*summary.lines(), sep="\n")
    print(f"Wrote {output}")
    if report:
        summary.write_report(report, f"Classifier for {data.resolve().name}")
        print(f"Wrote {report}")
