"""The CP-AAN paper's table and figures on one page."""

import warnings
from collections.abc import Iterable, Mapping

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lowshot.data.split import Split
from lowshot.evaluation.fitted_method import FittedMethod
from lowshot.evaluation.learners import Learner
from lowshot.evaluation.result_tables import gain_legend, table_with_gains
from lowshot.evaluation.results import Results
from lowshot.io.atomic import PathLike
from lowshot.methods.augmenting import Augmenting
from lowshot.reports import figures
from lowshot.reports.page import Page

# Generated rows are compared with real ones at the number of shots that is nearest to the paper's.
_PAPER_SHOTS = 5
_MAX_MEASURED_CLASSES = 50
_MAX_DRAWN_CLASSES = 6
_ROWS_PER_CLASS = 50


def _add_tables(page: Page, results: Results) -> None:
    page.section("Accuracy", gain_legend(results))
    others = [metric for metric in results.metrics if metric not in results.main_metrics]
    page.table(" and ".join(results.main_metrics), *table_with_gains(results, results.main_metrics))
    for metric in others:
        page.table(metric, *table_with_gains(results, [metric]), shown=False)


def _add_figure(page: Page, title: str, text: str, figure: Figure) -> None:
    page.section(title, text)
    page.figure(figure, title)


def _mean_distance_within_classes(classes: Iterable[Tensor]) -> Tensor:
    """The mean distance between two rows of a class, averaged over the classes."""
    return torch.stack([torch.pdist(rows).mean() for rows in classes]).mean()


def _add_generated_figures(page: Page, results: Results, generators: Mapping[str, FittedMethod], split: Split) -> None:
    """Add the figures that compare generated rows with real ones: their diversity, and a t-SNE."""
    shots = min(results.shots, key=lambda count: abs(count - _PAPER_SHOTS))
    seed = results.protocol["seed"]
    is_measured = ~split.is_base & (split.queries.counts > 1)
    is_measured &= is_measured.cumsum(0) <= _MAX_MEASURED_CLASSES
    if not is_measured.any():
        return
    queries = split.queries.classes(is_measured).first(_ROWS_PER_CLASS)
    real = list(queries.rows().split(queries.counts.tolist()))
    support = split.shots(shots, seed)
    generated = {
        name: model.grown(support).generate(is_measured, _ROWS_PER_CLASS) for name, model in generators.items()
    }

    real_spread = _mean_distance_within_classes(real)
    diversity = {
        name: float(_mean_distance_within_classes(classes) / real_spread) for name, classes in generated.items()
    }
    text = f"Rows generated from {shots} shots of {len(real)} novel classes. At 1 they spread as real rows do."
    _add_figure(page, "Diversity against accuracy", text, figures.diversity_against_accuracy(results, diversity, shots))
    rows = [[name, f"{ratio:.2f}"] for name, ratio in diversity.items()]
    page.table("diversity", ["method", "share of real"], rows, shown=False)

    if split.pool.dimensions > 1:
        class_names = [str(name) for name in split.names[is_measured.numpy()][:_MAX_DRAWN_CLASSES]]
        drawn = {name: classes[:_MAX_DRAWN_CLASSES] for name, classes in generated.items()}
        text = f"t-SNE. Dots are real rows that no method saw, and crosses are generated from {shots} shots."
        figure = figures.embedding(real[:_MAX_DRAWN_CLASSES], drawn, class_names, seed)
        _add_figure(page, "Real and generated features", text, figure)


def write_report(
    path: PathLike,
    title: str,
    results: Results,
    methods: Mapping[str, FittedMethod | Learner],
    split: Split,
    samplings: dict[str, str],
) -> None:
    """Write one HTML page of tables and figures.

    Args:
        path: the file to write.
        title: the page's title.
        results: from `compare`.
        methods: from `fit_to_base`.
        split: the classes and rows that they were compared on.
        samplings: for each of CP-AAN's ways of sampling, its method's name. If it is empty, there is no ablation.
    """
    models = {name: method for name, method in methods.items() if isinstance(method, FittedMethod)}
    generators = {name: model for name, model in models.items() if isinstance(model.method, Augmenting)}
    trained = {name: model.method for name, model in models.items() if len(model.method.history)}

    page = Page(title)
    for text in (results.summary, *results.notes):
        page.text(text)
    _add_tables(page, results)
    with warnings.catch_warnings():
        # A class may be named in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        text = "Bars are 95% intervals over classes of the paired gain."
        _add_figure(page, "Accuracy against shots", text, figures.accuracy_against_shots(results))
        if samplings:
            text = "What it gains to translate from nearby base classes, by soft weights or from the nearest few."
            _add_figure(page, "Neighbourhood batch sampling", text, figures.sampling_ablation(results, samplings))
        if generators:
            _add_generated_figures(page, results, generators, split)
        if trained:
            text = "Each loss, averaged over runs of episodes."
            _add_figure(page, "Training", text, figures.training_curves(trained))
    page.write(path)
