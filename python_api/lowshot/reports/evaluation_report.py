"""The paper's table and figures on one page."""

import warnings
from collections.abc import Mapping

import torch
from matplotlib.figure import Figure

from lowshot.data.split import Split
from lowshot.evaluation.results import Results
from lowshot.io.atomic import PathLike
from lowshot.methods.augmenting import Augmenting
from lowshot.methods.cpaan.hyperparameters import VARIANTS
from lowshot.methods.registry import Choice
from lowshot.model.fitted import Model
from lowshot.reports import figures
from lowshot.reports.page import Page

_SAMPLINGS = ("soft", "hard", "uniform")
_MEASURED_CLASSES, _SHOWN_CLASSES, _ROWS = 50, 6, 50


def with_ablation(choices: Mapping[str, Choice]) -> tuple[dict[str, Choice], dict[str, str]]:
    """Adds what the NBS ablation of CP-AAN lacks. Also returns the method that stands for each way of sampling."""
    variants = [label for label, choice in choices.items() if choice.name in VARIANTS]
    choices, ablation = dict(choices), {}
    if variants:
        label = min(variants, key=lambda label: bool(VARIANTS[choices[label].name]))  # the full method, if it is there
        name, settings = choices[label]
        for sampling in _SAMPLINGS:
            wanted = Choice(name, settings | {"sampling": sampling})
            ablation[sampling] = next(
                (key for key, value in choices.items() if value == wanted), f"{label}:sampling={sampling}"
            )
            choices[ablation[sampling]] = wanted
    return choices, ablation


def _add_tables(page: Page, results: Results) -> None:
    page.section("Accuracy", f"{results.legend} The gain is in brackets.")
    for metric in results.metrics:
        rows = [
            [method]
            + [
                f"{results.accuracy(method, shots, metric)}"
                + f" ({results.gain(method, shots, metric):+})" * (method != results.reference)
                for shots in results.shots
            ]
            for method in results.per_class
        ]
        page.table(
            metric, ["method", *(f"{shots}-shot" for shots in results.shots)], rows, metric in results.main_metrics
        )


def _add_figure(page: Page, title: str, text: str, figure: Figure) -> None:
    page.section(title, text)
    page.figure(figure, title)


def _add_generated(page: Page, results: Results, models: Mapping[str, Model], split: Split) -> None:
    shots, seed = min(results.shots, key=lambda count: abs(count - 5)), results.protocol["seed"]
    which = ~split.is_base & (split.queries.counts > 1)
    which &= which.cumsum(0) <= _MEASURED_CLASSES
    if not models or not which.any():
        return
    queries = split.queries.classes(which).first(_ROWS)
    real = list(queries.rows().split(queries.counts.tolist()))
    generated = {label: model.grown(split.shots(shots, seed)).generate(which, _ROWS) for label, model in models.items()}
    spread = sum(torch.pdist(rows).mean() for rows in real)
    diversity = {
        label: float(sum(torch.pdist(rows).mean() for rows in sets) / spread) for label, sets in generated.items()
    }
    text = (
        f"Rows generated from {shots} shots of {len(real)} novel classes. At 1 they lie as far apart as real rows do."
    )
    _add_figure(page, "Diversity against accuracy", text, figures.diversity_against_accuracy(results, diversity, shots))
    page.table(
        "diversity", ["method", "share of real"], ([label, f"{ratio:.2f}"] for label, ratio in diversity.items()), False
    )
    if split.pool.dimensions > 1:
        names = [str(name) for name in split.names[which.numpy()][:_SHOWN_CLASSES]]
        shown = {label: sets[:_SHOWN_CLASSES] for label, sets in generated.items()}
        text = f"t-SNE. Dots are real rows that no method saw, and crosses are generated from {shots} shots."
        _add_figure(
            page, "Real and generated features", text, figures.embedding(real[:_SHOWN_CLASSES], shown, names, seed)
        )


def write_report(
    path: PathLike, title: str, results: Results, models: Mapping[str, Model], split: Split, ablation: dict[str, str]
) -> None:
    page = Page(title)
    for text in (results.summary, *results.notes):
        page.text(text)
    _add_tables(page, results)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # class names in scripts that the font lacks
        text = "Bars are 95% intervals of the paired gain."
        _add_figure(page, "Accuracy against shots", text, figures.accuracy_against_shots(results))
        if ablation:
            text = "What it gains to translate from nearby base classes, by soft weights or from the nearest few."
            _add_figure(page, "Neighbourhood batch sampling", text, figures.sampling_ablation(results, ablation))
        _add_generated(
            page, results, {label: m for label, m in models.items() if isinstance(m.method, Augmenting)}, split
        )
        if trained := {label: model for label, model in models.items() if len(model.method.history)}:
            _add_figure(
                page, "Training", "Each loss, averaged over runs of episodes.", figures.training_curves(trained)
            )
    page.write(path)
