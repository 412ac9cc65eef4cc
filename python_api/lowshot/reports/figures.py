"""The report's pictures."""

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from lowshot.evaluation.results import Results
from lowshot.model.fitted import Model

_COLOURS = [*colormaps["tab10"](range(10)), *colormaps["Dark2"](range(8))]
_MARKERS = "osD^vP*X"
_CURVE_POINTS = 100


def _panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _style(results: Results, method: str) -> dict:
    place = list(results.per_class).index(method)
    return {"color": _COLOURS[place % len(_COLOURS)], "marker": _MARKERS[place % len(_MARKERS)], "label": method}


def accuracy_against_shots(results: Results) -> Figure:
    """Accuracy above, and the paired gain below, where differences are easier to see."""
    metrics = results.main_metrics
    figure, panels = _panels(2 * len(metrics), len(metrics), (11 / len(metrics), 3.4))
    for metric, above, below in zip(metrics, panels, panels[len(metrics) :], strict=False):
        for method in results.per_class:
            gains = [results.gain(method, count, metric) for count in results.shots]
            above.plot(
                results.shots,
                [results.accuracy(method, k, metric).mean for k in results.shots],
                **_style(results, method),
            )
            below.errorbar(
                results.shots,
                [g.mean for g in gains],
                [g.margin or 0 for g in gains],
                elinewidth=0.6,
                **_style(results, method),
            )
        above.set(title=metric, ylabel="percent")
        below.set(xlabel="shots", ylabel=f"gain over {results.reference}")
        for axes in (above, below):
            axes.set_xscale("log")
            axes.set_xticks(results.shots, map(str, results.shots))
            axes.minorticks_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def sampling_ablation(results: Results, methods: dict[str, str]) -> Figure:
    """`methods` maps each way of sampling to its method. Bars are paired differences from uniform sampling."""
    figure, panels = _panels(len(results.main_metrics), 2, (5.5, 3.2))
    for metric, axes in zip(results.main_metrics, panels, strict=True):
        for shift, (sampling, title) in zip((-0.2, 0.2), (("soft", "NBS-S"), ("hard", "NBS-H")), strict=True):
            gains = [results.gain(methods[sampling], count, metric, methods["uniform"]) for count in results.shots]
            heights, margins = [gain.mean for gain in gains], [gain.margin or 0 for gain in gains]
            axes.bar(np.arange(len(gains)) + shift, heights, 0.4, yerr=margins, label=title)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set_xticks(range(len(results.shots)), map(str, results.shots))
        axes.set(title=metric, xlabel="shots", ylabel="gain over uniform sampling")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def diversity_against_accuracy(results: Results, diversity: dict[str, float], shots: int) -> Figure:
    figure, (axes,) = _panels(1, 1, (9, 4))
    metric = results.main_metrics[0]
    for method, ratio in diversity.items():
        axes.scatter(ratio, results.accuracy(method, shots, metric).mean, 60, **_style(results, method))
    axes.axvline(1, color="grey", linestyle="--", label="real rows")
    axes.set(xlabel="mean distance between generated rows, as a share of real", ylabel=f"{metric}, {shots}-shot")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def embedding(real: list[Tensor], generated: dict[str, Tensor], names: list[str], seed: int) -> Figure:
    """A t-SNE for each method, of the classes' real rows and of `generated` rows [classes, n, D]."""
    figure, panels = _panels(len(generated), 3, (3.9, 3.3) if len(generated) > 1 else (8, 5.5))
    for axes, (method, rows) in zip(panels, generated.items(), strict=True):
        sets = [*real, *rows]
        everything = torch.cat(sets).numpy()
        tsne = TSNE(perplexity=min(30, (len(everything) - 1) / 3), init="random", max_iter=500, random_state=seed)
        placed = np.split(tsne.fit_transform(everything), np.cumsum([len(part) for part in sets])[:-1])
        for number, name in enumerate(names):
            (x, y), (made_x, made_y) = placed[number].T, placed[len(names) + number].T
            axes.scatter(x, y, s=12, color=_COLOURS[number], label=name, linewidths=0)
            axes.scatter(made_x, made_y, s=14, color=_COLOURS[number], marker="x", linewidths=0.7)
        axes.set(title=method, xticks=[], yticks=[])
    handles = panels[0].collections[::2]
    # Given apart from the handles, since matplotlib hides labels that start with an underscore.
    legend = figure.legend(handles, ["class"] * len(names), loc="outside right upper", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name[:40], parse_math=False)
    return figure


def training_curves(models: dict[str, Model]) -> Figure:
    figure, panels = _panels(len(models), 3, (3.9, 2.9) if len(models) > 1 else (8, 4))
    for axes, (label, model) in zip(panels, models.items(), strict=True):
        blocks = model.method.history.cpu().tensor_split(min(_CURVE_POINTS, len(model.method.history)))
        steps, curves = np.cumsum([len(block) for block in blocks]), torch.stack([block.mean(0) for block in blocks])
        for number, (name, curve) in enumerate(zip(model.method.loss_names, curves.T, strict=True)):
            if curve.any():
                axes.semilogy(steps, curve, color=_COLOURS[number], label=name)
        axes.set(title=label, xlabel="episode")
        if axes.lines:
            axes.legend(fontsize="x-small")
    return figure
