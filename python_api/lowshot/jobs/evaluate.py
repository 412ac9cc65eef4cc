"""`evaluate`: the whole job, from files or arrays to results and reports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.data.split import Split
from lowshot.errors import MAX_SEED, InputError, about, check_integer
from lowshot.evaluation.compare import compare
from lowshot.evaluation.contenders import add_sampling_ablation, check_base_classes, choose_methods, fit_to_base
from lowshot.evaluation.imagenet import BenchmarkFiles, find_benchmark_files
from lowshot.evaluation.n_way import Episodes
from lowshot.evaluation.results import Results
from lowshot.images.backbone import Backbone
from lowshot.images.encoder import Encoder
from lowshot.io.atomic import PathLike, check_writable
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_sets import ImageSet
from lowshot.io.sources import is_path
from lowshot.jobs.evaluation_data import (
    Source,
    SplitOptions,
    data_notes,
    item_names,
    open_sources,
    read_features,
    without_features,
)
from lowshot.jobs.evaluation_outputs import check_outputs, export_paths, write_results
from lowshot.methods.interface import Run
from lowshot.runtime.devices import choose_device
from lowshot.runtime.torch_state import standard_torch_state

_DEFAULT_METHODS = ("prototypes", "auto")


def _checked_shots(shots: Any) -> list[int]:
    counts = np.ravel(shots).tolist()
    if not counts:
        raise InputError("shots must hold at least one number")
    for count in counts:
        check_integer("shots", count, 1)
    return sorted(set(counts))


def _benchmark_files(
    folder: PathLike | None, part: int, test: Any, base_classes: Any, min_rows: int
) -> BenchmarkFiles | None:
    check_integer("imagenet_part", part, 1, 2)
    if folder is None:
        return None
    if test is None:
        raise InputError("--imagenet-splits needs --test-data, the features of the validation images")
    if base_classes is not None or min_rows > 1:
        raise InputError("--imagenet-splits decides the classes; leave out --base-classes, --all-novel and --min-rows")
    return find_benchmark_files(Path(folder))


def _named_files(source: Source, test: Source | None, benchmark: BenchmarkFiles | None, *others: Any) -> list[PathLike]:
    """Returns the files and folders among the arguments."""
    given = [source.data, source.labels, *others]
    if test:
        given += [test.data, test.labels]
    if benchmark:
        given += [benchmark.classes, *benchmark.shots]
    return [argument for argument in given if is_path(argument)]


@standard_torch_state()
def evaluate(
    features: Any,
    labels: Any = None,
    methods: Any = None,
    *,
    base_classes: Any = None,
    test: Any = None,
    imagenet_splits: PathLike | None = None,
    imagenet_part: int = 2,
    min_rows: int = 1,
    shots: int | Sequence[int] = (1, 5),
    trials: int = 8,
    ways: int | None = None,
    queries: int = 15,
    tasks: int = 1000,
    recipe: str = "default",
    episodes: int | None = None,
    checkpoints: PathLike | None = None,
    backbone: PathLike | Backbone | None = None,
    label_column: str | int | None = None,
    ignore_columns: str | Sequence[str | int] | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    top5: bool = False,
    keep_draws: bool = False,
    json_file: PathLike | None = None,
    export: PathLike | Sequence[PathLike] | None = None,
    report: PathLike | None = None,
    ablation: bool = True,
    seed: int = 0,
    device: str = "auto",
    verbose: bool = False,
    white_level: float | str | None = None,
) -> Results:
    """Compare methods on novel classes, of which they are given only a few rows. All get the same draws.

    With `ways`, the protocol is N-way episodes. Otherwise it is trials of all the novel classes at once.

    Args:
        features: features [rows, D] as numpy, pandas or torch; images; the result of `embed`; or the path of a file of
            features, a folder of class folders or a list of images.
        labels: one for each row, or their file. Leave it out if `features` has labels.
        methods: a list, or a dict by name. Each is a name such as "cpaan:head=linear", a `Method` class or instance,
            or a scikit-learn classifier; "all" is every registered method. Gains are measured from the first.
            The default is "prototypes", and "auto" if there are base classes.
        base_classes: the labels that methods train on, or a text file of them. `[]` makes every class novel.
            By default the small classes are novel, or if there are too few of those, a random third.
        test: test data with its own labels, or a pair of data and labels. A class that both have takes its queries
            from here and its shots from `features`. A class that only `test` has is novel.
        imagenet_splits: the folder of the ImageNet low-shot benchmark, whose classes and shots are then used.
        imagenet_part: 1 for its validation classes, or 2 for its test classes.
        min_rows: classes with fewer rows are left out.
        shots: the numbers of rows to give each novel class.
        trials: how often the shots are drawn, without `ways`.
        ways: the number of classes in an episode.
        queries: the queries of each class in an episode.
        tasks: the number of episodes.
        recipe: CP-AAN's settings, "default" or "paper".
        episodes: how long a method that trains does so, if not its usual number.
        checkpoints: a folder that CP-AAN saves its training to, and resumes from.
        backbone: for images: "default", "fast", a timm name or a file.
        label_column: for a table, the column of labels, by name or by number from 0.
        ignore_columns: for a table, the columns to leave out.
        header: for a table, whether a row names the columns.
        encoding: for a text table, its encoding, such as "cp1250", if the one that is detected is wrong.
        top5: whether tables show top-5 accuracy in place of top-1, as the CP-AAN paper's does. Not with `ways`.
        keep_draws: whether to keep each episode's or trial's classes and files, for `Results.draws` and the JSON.
        json_file: a file to write every figure to.
        export: a file, or several, to write a table to: Markdown (.md), LaTeX (.tex) or CSV (.csv).
        report: a file to write an HTML page of tables and pictures to.
        ablation: with `report`, whether CP-AAN is also trained with its other two ways of sampling.
        seed: the same seed gives the same classes, draws and results.
        device: "auto", "cpu", "cuda" or "cuda:N".
        verbose: whether to show progress on standard error.
        white_level: for images of more than 8 bits, the value that stands for white, such as 4095. By default it is
            taken from the images in `features`. "per-image" scales each image by its own values.

    Returns:
        The results. `print` shows them as the command does.

    Raises:
        InputError: for data or arguments that cannot work, before any method trains.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> from sklearn.neighbors import KNeighborsClassifier
        >>> x, y = load_digits(return_X_y=True)
        >>> methods = {"prototypes": "prototypes", "mine": KNeighborsClassifier(1)}
        >>> results = evaluate(x, y, methods, ways=5, shots=[1], tasks=20)
        >>> results.episodes("mine", 1).shape
        (20,)
        >>> print(f"{results.gain('mine', 1):+}")  # With one shot, the nearest row is the nearest mean.
        +0.0 ± 0.0
    """
    shot_counts = _checked_shots(shots)
    check_integer("trials", trials, 1)
    check_integer("min_rows", min_rows, 1)
    check_integer("seed", seed, 0, MAX_SEED)
    if top5 and ways is not None:
        raise InputError("--top5 is for all novel classes at once; leave out --ways")
    protocol = int(trials) if ways is None else Episodes(ways, queries, tasks)
    choices = choose_methods(_DEFAULT_METHODS if methods is None else methods, recipe, episodes, seed)
    samplings: dict[str, str] = {}
    if report and ablation:
        choices, samplings = add_sampling_ablation(choices)
    chosen_device = choose_device(device)
    table = TableOptions(label_column=label_column, ignore_columns=ignore_columns, header=header, encoding=encoding)
    encoder = Encoder(backbone, white_level)
    benchmark = _benchmark_files(imagenet_splits, imagenet_part, test, base_classes, min_rows)
    split_options = SplitOptions(base_classes, benchmark, imagenet_part, max(shot_counts), ways, min_rows, seed)

    source = Source(features, labels)
    test_source = None if test is None else Source.of_test(test)
    exports = export_paths(export)
    endings = [(json_file, ".json"), (report, ".html"), *((path, path.suffix.lower()) for path in exports)]
    outputs = [(path, ending) for path, ending in endings if path]
    check_outputs(outputs, _named_files(source, test_source, benchmark, base_classes, backbone, checkpoints))
    opened, opened_test = open_sources(source, test_source, table)
    for output, _ in outputs:
        check_writable(output, opened, opened_test)

    def checked_split(data: Dataset, test_data: Dataset | None) -> Split:
        split = split_options.split(data, test_data, source.path)
        if isinstance(protocol, Episodes):
            with about(source.path):
                protocol.check(split, max(shot_counts))
        check_base_classes(split, choices)
        return split

    # Embedding can take hours, so a class that is too small is named first.
    if isinstance(opened, ImageSet) or isinstance(opened_test, ImageSet):
        checked_split(without_features(opened), None if opened_test is None else without_features(opened_test))
    data, test_data = read_features(opened, opened_test, encoder, device, verbose)
    split = checked_split(data, test_data)

    if methods is None and split.base_count == 0:
        del choices["auto"]  # It would have nothing to learn from, and would be fitted anew for every episode.
    run = Run(int(seed), verbose, checkpoints)
    fitted = fit_to_base(split, choices, run, chosen_device)
    results = compare(fitted, split, shot_counts, protocol, run, item_names(data, test_data) if keep_draws else None)
    results.notes += data_notes(data, split, min_rows)
    results.top5 = top5

    write_results(results, json_file, exports)
    if report:
        from lowshot.reports.evaluation_report import write_report

        title = f"Low-shot evaluation of {source.path.name}" if source.path else "Low-shot evaluation"
        write_report(report, title, results, fitted, split, samplings)
    return results
