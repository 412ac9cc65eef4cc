"""`evaluate`."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lowshot.cli.options import BackboneName, Data, Device, Episodes, Labels, Quiet, RecipeName, Seed
from lowshot.errors import InputError, about
from lowshot.io.atomic import atomic_write, check_writable

if TYPE_CHECKING:
    from lowshot.data.split import Labelled, Split
    from lowshot.evaluation.results import Results


def print_results(results: "Results", metrics: list[str] | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    metrics = metrics or results.main_metrics
    columns = [Column(title, justify="right") for metric in metrics for title in (metric, "gain")]
    table = Table("method", Column("shots", justify="right"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for shots in results.shots:
        for method in results.per_class:
            cells = []
            for metric in metrics:
                gain = "" if method == results.reference else f"{results.gain(method, shots, metric):+}"
                cells += [f"{results.accuracy(method, shots, metric)}", gain]
            table.add_row(method, str(shots), *cells)
    # A narrow terminal should wrap lines, not drop digits.
    Console(width=200).print(table)
    print(results.legend, *results.notes, sep="\n")


def _parse_shots(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"--shots must be positive whole numbers such as 1,5; got {text!r}")
    return sorted({int(part) for part in parts})


def _split(
    data: Path,
    rows: "Labelled",
    test: "Labelled | None",
    base_classes: Path | None,
    all_novel: bool,
    imagenet: tuple[Path, int] | None,
    shots: int,
    seed: int,
) -> "Split":
    from lowshot.data.split import make_split
    from lowshot.io.imagenet import imagenet_split
    from lowshot.io.text_files import read_class_list

    if imagenet and test:
        return imagenet_split(*imagenet, rows, test, shots)
    with about(base_classes):
        base = read_class_list(base_classes, rows[1]) if base_classes else rows[1][:0] if all_novel else None
    with about(data):
        return make_split(rows, base, shots, seed, test)


def evaluate(
    data: Data,
    labels: Labels = None,
    backbone: BackboneName = None,
    test_data: Annotated[Path | None, Option(help="Queries for the same classes, or else the novel classes.")] = None,
    base_classes: Annotated[Path | None, Option(help="A text file of base classes, one to a line.")] = None,
    all_novel: Annotated[bool, Option("--all-novel", help="Use no base classes.")] = False,
    imagenet_splits: Annotated[Path | None, Option(help="The folder of label_idx.json and splitfile_N.json.")] = None,
    imagenet_part: Annotated[int, Option(min=1, max=2, help="1 is validation, and 2 is test.")] = 2,
    shots: Annotated[str, Option(help="Rows given for each novel class.")] = "1,5",
    methods: Annotated[
        str | None, Option(help="Names, or all. Gains are from the first.", show_default="prototypes,auto")
    ] = None,
    trials: Annotated[int, Option(min=1, help="Draws of the shots.")] = 8,
    top5: Annotated[bool, Option("--top5", help="Print top-5 accuracy, as the paper does.")] = False,
    ways: Annotated[int | None, Option(min=2, help="Use N-way episodes, not all novel classes at once.")] = None,
    queries: Annotated[int, Option(min=1, help="With --ways: queries for each class.")] = 15,
    tasks: Annotated[int, Option(min=1, help="With --ways: how many episodes.")] = 1000,
    json_file: Annotated[Path | None, Option("--json", help="Write every figure here.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML page of tables and pictures here.")] = None,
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
    counts = _parse_shots(shots)
    if sum(map(bool, (base_classes, all_novel, imagenet_splits))) > 1:
        raise InputError("give only one of --base-classes, --all-novel and --imagenet-splits")
    if imagenet_splits and not test_data:
        raise InputError("--imagenet-splits needs --test-data, the features of the validation images")
    if top5 and ways:
        raise InputError("--top5 is for all novel classes at once; leave out --ways")
    for output, other in ((json_file, report), (report, json_file)):
        if output:
            check_writable(output, data, labels, test_data, base_classes, backbone, other)

    from lowshot.evaluation import n_way
    from lowshot.evaluation.compare import choose_methods, compare, fit_to_base
    from lowshot.images.features import backbone_named, read_data
    from lowshot.methods.interface import Run
    from lowshot.runtime.devices import choose_device

    names = ("prototypes" if all_novel else "prototypes,auto") if methods is None else methods
    choices, samplings = choose_methods([name.strip() for name in names.split(",")], recipe, episodes), dict[str, str]()
    if report:
        from lowshot.reports.evaluation_report import with_ablation, write_report

        choices, samplings = with_ablation(choices) if ablation else (choices, {})
    imagenet = (imagenet_splits, imagenet_part) if imagenet_splits else None
    read = partial(read_data, backbone=backbone_named(backbone), device=device, verbose=not quiet, need_labels=True)
    rows, test = read(data, labels).reported(), read(test_data, None).reported() if test_data else None
    if test and test.columns and rows.columns and test.columns != rows.columns:
        raise InputError(f"{test_data}: its columns are not those of {data}, in the same order")
    split = _split(
        data, rows.labelled, test.labelled if test else None, base_classes, all_novel, imagenet, max(counts), seed
    )
    draws, run = n_way.Episodes(ways, queries, tasks) if ways else trials, Run(seed, not quiet, checkpoints)
    if isinstance(draws, n_way.Episodes):
        with about(data):
            draws.check(split, max(counts))

    models = fit_to_base(split, choices, run, choose_device(device))
    results = compare(models, split, counts, draws, run)
    print(results.summary)
    print_results(results, ["novel top-5", "all top-5"] if top5 else None)
    if json_file:
        with atomic_write(json_file) as stream:
            stream.write(json.dumps(results.to_json(), indent=1).encode())
    if report:
        write_report(report, f"Low-shot evaluation of {data.name}", results, models, split, samplings)
        print(f"Wrote {report}")
