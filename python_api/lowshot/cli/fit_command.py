"""`fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lowshot
from lowshot.cli.options import (
    MODEL_ENDING,
    BackboneName,
    Data,
    Device,
    Encoding,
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
    WhiteLevel,
    output_option,
)
from lowshot.errors import InputError, about


def fit(
    data: Data,
    output: Output,
    method: Annotated[str, Option(help="auto, cpaan, covariance-prior, prototypes, logistic and more.")] = "auto",
    backbone: BackboneName = None,
    white_level: WhiteLevel = None,
    unlabelled: Unlabelled = None,
    report: Annotated[Path | None, output_option("Write an HTML page of the likely mistakes here.")] = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
    encoding: Encoding = None,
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

    def check_outputs(*inputs: Any) -> None:
        lowshot.check_writable(output, *inputs, ending=MODEL_ENDING)
        if report:
            lowshot.check_writable(report, output, *inputs, ending=".html")

    check_outputs(data, unlabelled, labels, checkpoint, backbone)
    usual_checkpoint = output.parent / f"{output.name}.checkpoint"
    classifier = lowshot.Classifier(
        method,
        seed,
        backbone=backbone,
        white_level=white_level,
        recipe=recipe,
        episodes=episodes,
        checkpoint=checkpoint or usual_checkpoint,
        device=device,
        verbose=not quiet,
    )
    if unlabelled:
        unlabelled.stat()  # A mistake in its name should not wait for the fit.
        if not classifier.takes_unlabelled:
            raise InputError(f"method {method!r} cannot learn from unlabelled data; 'auto' can")
    dataset = classifier.read(
        data, labels, True, label_column=label_column, ignore_columns=ignore_columns, header=header, encoding=encoding
    ).reported()
    check_outputs(dataset)
    classifier.fit(dataset)
    if unlabelled:
        unlabelled_data = classifier.read(unlabelled, header=header, encoding=encoding).reported()
        check_outputs(unlabelled_data)
        with about(unlabelled):
            classifier.add_unlabelled(unlabelled_data)
    with lowshot.locked(output):
        classifier.save(output)
    if checkpoint is None and classifier.keeps_checkpoints:
        usual_checkpoint.unlink(missing_ok=True)

    summary = classifier.summary(dataset)
    print(summary)
    print(f"Wrote {output}")
    if report:
        summary.write_report(report, f"Classifier for {data.resolve().name}")
        print(f"Wrote {report}")
