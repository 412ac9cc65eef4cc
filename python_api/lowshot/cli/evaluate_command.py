"""`evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lowshot
from lowshot.cli.options import (
    BackboneName,
    Data,
    Device,
    Encoding,
    Episodes,
    Header,
    IgnoreColumns,
    LabelColumn,
    Labels,
    Quiet,
    RecipeName,
    Seed,
    WhiteLevel,
    output_option,
)
from lowshot.errors import InputError


def _parse_shots(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"--shots must be positive whole numbers such as 1,5; got {text!r}")
    return [int(part) for part in parts]


def evaluate(
    data: Data,
    labels: Labels = None,
    label_column: LabelColumn = None,
    ignore_columns: IgnoreColumns = None,
    header: Header = None,
    encoding: Encoding = None,
    backbone: BackboneName = None,
    white_level: WhiteLevel = None,
    test_data: Annotated[Path | None, Option(help="Queries for DATA's classes. Its other classes are novel.")] = None,
    base_classes: Annotated[Path | None, Option(help="A text file of base classes, one to a line.")] = None,
    all_novel: Annotated[bool, Option("--all-novel", help="Use no base classes.")] = False,
    imagenet_splits: Annotated[Path | None, Option(help="The ImageNet low-shot benchmark's folder.")] = None,
    imagenet_part: Annotated[int, Option(min=1, max=2, help="1 is validation, and 2 is test.")] = 2,
    min_rows: Annotated[int, Option(min=1, help="Leave out classes with fewer rows.")] = 1,
    shots: Annotated[str, Option(help="Rows given for each novel class.")] = "1,5",
    methods: Annotated[
        str | None, Option(help="Names, or all. Gains are from the first.", show_default="prototypes,auto")
    ] = None,
    trials: Annotated[int, Option(min=1, help="Draws of the shots.")] = 8,
    top5: Annotated[bool, Option("--top5", help="Show top-5 accuracy, as the paper does.")] = False,
    ways: Annotated[int | None, Option(min=2, help="Use N-way episodes, not all novel classes at once.")] = None,
    queries: Annotated[int, Option(min=1, help="With --ways: queries for each class.")] = 15,
    tasks: Annotated[int, Option(min=1, help="With --ways: how many episodes.")] = 1000,
    json_file: Annotated[Path | None, output_option("Write every figure here.", "--json")] = None,
    keep_draws: Annotated[
        bool, Option("--keep-draws", help="With --json: add each episode's classes and files.")
    ] = False,
    export: Annotated[list[Path] | None, Option(help="Write a table here: .md, .tex or .csv. May be repeated.")] = None,
    report: Annotated[Path | None, output_option("Write an HTML page of tables and pictures here.")] = None,
    ablation: Annotated[bool, Option(help="With --report and CP-AAN: train it with each way of sampling.")] = True,
    recipe: RecipeName = "default",
    episodes: Episodes = None,
    checkpoints: Annotated[
        Path | None, Option(help="A folder where CP-AAN saves its training and resumes from.")
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Compare methods on novel classes that they see only a few rows of."""
    shot_counts = _parse_shots(shots)
    if base_classes and all_novel:
        raise InputError("give only one of --base-classes and --all-novel")
    if keep_draws and not json_file:
        raise InputError("--keep-draws needs --json, the file to write them to")

    results = lowshot.evaluate(
        data,
        labels,
        None if methods is None else [name.strip() for name in methods.split(",")],
        base_classes=[] if all_novel else base_classes,
        test=test_data,
        imagenet_splits=imagenet_splits,
        imagenet_part=imagenet_part,
        min_rows=min_rows,
        shots=shot_counts,
        trials=trials,
        ways=ways,
        queries=queries,
        tasks=tasks,
        recipe=recipe,
        episodes=episodes,
        checkpoints=checkpoints,
        backbone=backbone,
        white_level=white_level,
        label_column=label_column,
        ignore_columns=ignore_columns,
        header=header,
        encoding=encoding,
        top5=top5,
        keep_draws=keep_draws,
        json_file=json_file,
        export=export,
        report=report,
        ablation=ablation,
        seed=seed,
        device=device,
        verbose=not quiet,
    )
    print(results)
    for path in (*(export or ()), report):
        if path:
            print(f"Wrote {path}")
