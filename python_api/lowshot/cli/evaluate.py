"""`evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lowshot.cli.options import Data, Device, Episodes, Quiet, RecipeName, Seed
from lowshot.data.atomic import atomic_write, check_writable
from lowshot.errors import InputError, about

if TYPE_CHECKING:
    from lowshot.evaluation.results import Results


def print_results(results: "Results", metrics: list[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(title, justify="right") for metric in metrics for title in (metric, "gain")]
    table = Table("method", Column("shots", justify="right"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for shots in results.per_class[results.reference]:
        for method in results.per_class:
            cells = []
            for metric in metrics:
                gain = "" if method == results.reference else f"{results.gain(method, shots, metric):+}"
                cells += [f"{results.accuracy(method, shots, metric)}", gain]
            table.add_row(method, str(shots), *cells)
    # A narrow terminal should wrap lines, not drop digits.
    Console(width=200).print(table)
    print(f"Percent, with 95% intervals over classes. Gain is the paired difference from {results.reference}.")


def _parse_shots(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"--shots must be positive whole numbers such as 1,5; got {text!r}")
    return sorted({int(part) for part in parts})


def evaluate(
    data: Data,
    base_classes: Annotated[Path | None, Option(help="A text file of base classes, one to a line.")] = None,
    shots: Annotated[str, Option(help="Rows given for each novel class.")] = "1,5",
    methods: Annotated[str, Option(help="Gains are measured from the first.")] = "prototypes,auto",
    trials: Annotated[int, Option(min=1, help="Draws of the shots.")] = 8,
    json_file: Annotated[Path | None, Option("--json", help="Write every figure here.")] = None,
    recipe: RecipeName = "default",
    episodes: Episodes = None,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Compare methods on novel classes that they see only a few rows of."""
    counts, names = _parse_shots(shots), list(dict.fromkeys(name.strip() for name in methods.split(",")))
    if json_file:
        check_writable(json_file, data, base_classes)

    from lowshot.cpaan.recipe import choose_recipe
    from lowshot.data.feature_files import read_class_list, read_labelled
    from lowshot.devices import choose_device
    from lowshot.evaluation.compare import fit_to_base
    from lowshot.evaluation.lowshot import evaluate_lowshot
    from lowshot.evaluation.split import make_split
    from lowshot.method import Run

    features, labels = read_labelled(data)
    base = read_class_list(base_classes, labels) if base_classes else None
    with about(data):
        split = make_split(features, labels, base, max(counts), seed)
    models = fit_to_base(split, names, choose_recipe(recipe, episodes), Run(seed, not quiet), choose_device(device))
    results = evaluate_lowshot(models, split, counts, trials, seed, not quiet)
    print(f"{split.base_count} base and {len(split.names) - split.base_count} novel classes, {trials} trials.")
    print_results(results, ["novel top-1", "all top-1"])
    if json_file:
        with atomic_write(json_file) as stream:
            stream.write(json.dumps(results.to_json(), indent=1).encode())
