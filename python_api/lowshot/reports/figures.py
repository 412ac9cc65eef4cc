"""The evaluation report's pictures."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from lowshot.evaluation.intervals import Interval
from lowshot.evaluation.results import Results
from lowshot.methods.interface import Method

_COLOURS = [*colormaps["tab10"](range(10)), *colormaps["Dark2"](range(8))]
_MARKERS = "osD^vP*X"
_CURVE_POINTS = 100
_MAX_NAME_LENGTH = 50
_BAR_WIDTH = 0.4


def _panels(count: int, max_columns: int, panel_size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """A new figure with `count` panels in a grid, and those panels."""
    columns = min(max_columns, count)
    rows = math.ceil(count / columns)
    width, height = panel_size
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _style(results: Results, method: str) -> dict[str, Any]:
    """The colour and marker of a method, which are the same in every picture."""
    place = results.methods.index(method)
    return {"color": _COLOURS[place % len(_COLOURS)], "marker": _MARKERS[place % len(_MARKERS)]}


def _add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """Add a legend. Its names are set afterwards, or matplotlib would hide _name and read $name$ as a formula."""
    legend = figure.legend(handles, ["name"] * len(names), loc="outside right upper", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name[:_MAX_NAME_LENGTH], parse_math=False)


def _means_and_margins(intervals: Sequence[Interval]) -> tuple[list[float], list[float]]:
    return [interval.mean for interval in intervals], [interval.margin or 0 for interval in intervals]


def accuracy_against_shots(results: Results) -> Figure:
    """Draw accuracy above, and the paired gain below, where differences are easier to see.

    Args:
        results: what to draw.

    Returns:
        A figure with a column for each main metric.
    """
    metrics = results.main_metrics
    figure, panels = _panels(2 * len(metrics), len(metrics), (11 / len(metrics), 3.4))
    for column, metric in enumerate(metrics):
        above = panels[column]
        below = panels[len(metrics) + column]
        for method in results.methods:
            accuracies = [results.accuracy(method, shots, metric).mean for shots in results.shots]
            gains, margins = _means_and_margins([results.gain(method, shots, metric) for shots in results.shots])
            above.plot(results.shots, accuracies, **_style(results, method))
            below.errorbar(results.shots, gains, margins, elinewidth=0.6, **_style(results, method))
        above.set(title=metric, ylabel="percent")
        below.set_xlabel("shots")
        below.set_ylabel(f"gain over {results.reference}", parse_math=False)
        for axes in (above, below):
            axes.set_xscale("log")
            axes.set_xticks(results.shots, map(str, results.shots))
            axes.minorticks_off()
    _add_legend(figure, panels[0].get_lines(), results.methods)
    return figure


def sampling_ablation(results: Results, samplings: Mapping[str, str]) -> Figure:
    """Draw the paired gains of soft and hard sampling over uniform sampling.

    Args:
        results: what to draw.
        samplings: for "soft", "hard" and "uniform", the method's name.

    Returns:
        A figure with a panel for each main metric.
    """
    figure, panels = _panels(len(results.main_metrics), 2, (5.5, 3.2))
    places = np.arange(len(results.shots))
    for metric, axes in zip(results.main_metrics, panels, strict=True):
        for sampling, title, side in (("soft", "NBS-S", -1), ("hard", "NBS-H", 1)):
            gains = [results.gain(samplings[sampling], shots, metric, samplings["uniform"]) for shots in results.shots]
            heights, margins = _means_and_margins(gains)
            axes.bar(places + side * _BAR_WIDTH / 2, heights, _BAR_WIDTH, yerr=margins, label=title)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set_xticks(places, map(str, results.shots))
        axes.set(title=metric, xlabel="shots", ylabel="gain over uniform sampling")
    _add_legend(figure, *panels[0].get_legend_handles_labels())
    return figure


def diversity_against_accuracy(results: Results, diversity: Mapping[str, float], shots: int) -> Figure:
    """Draw a point for each method that generates rows.

    Args:
        results: gives the accuracy.
        diversity: by method, how far apart its generated rows lie, as a share of how far real ones do.
        shots: the number of shots that they were generated from.

    Returns:
        The figure.
    """
    figure, (axes,) = _panels(1, 1, (9, 4))
    metric = results.main_metrics[0]
    handles: list[Artist] = []
    for method, ratio in diversity.items():
        accuracy = results.accuracy(method, shots, metric).mean
        handles.append(axes.scatter(ratio, accuracy, s=60, **_style(results, method)))
    handles.append(axes.axvline(1, color="grey", linestyle="--"))
    axes.set(xlabel="mean distance between generated rows, as a share of real", ylabel=f"{metric}, {shots}-shot")
    _add_legend(figure, handles, [*diversity, "real rows"])
    return figure


def _joint_tsne(sets: Sequence[Tensor], seed: int) -> list[np.ndarray]:
    """One t-SNE of all the sets' rows, as points [rows, 2] for each set."""
    rows = torch.cat(list(sets)).numpy()
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", max_iter=500, random_state=seed)
    ends = np.cumsum([len(part) for part in sets])
    return np.split(tsne.fit_transform(rows), ends[:-1])


def embedding(real: list[Tensor], generated: Mapping[str, Tensor], class_names: list[str], seed: int) -> Figure:
    """Draw a t-SNE of real and generated rows.

    Args:
        real: each class's rows [rows, D].
        generated: by method, its rows [classes, rows, D].
        class_names: for the legend.
        seed: for t-SNE.

    Returns:
        A figure with a panel for each method.
    """
    figure, panels = _panels(len(generated), 3, (3.9, 3.3) if len(generated) > 1 else (8, 5.5))
    dots: list[Artist] = []
    for axes, (method, classes) in zip(panels, generated.items(), strict=True):
        points = _joint_tsne([*real, *classes], seed)
        dots = []
        for number in range(len(real)):
            colour = _COLOURS[number]
            x, y = points[number].T
            dots.append(axes.scatter(x, y, s=12, color=colour, linewidths=0))
            x, y = points[len(real) + number].T
            axes.scatter(x, y, s=14, color=colour, marker="x", linewidths=0.7)
        axes.set_title(method, parse_math=False)
        axes.set(xticks=[], yticks=[])
    _add_legend(figure, dots, class_names)
    return figure


def training_curves(methods: Mapping[str, Method]) -> Figure:
    """Draw each loss against the training episodes.

    Args:
        methods: by name, those that have a `history`.

    Returns:
        A figure with a panel for each method.
    """
    figure, panels = _panels(len(methods), 3, (3.9, 2.9) if len(methods) > 1 else (8, 4))
    for axes, (name, method) in zip(panels, methods.items(), strict=True):
        history = method.history.cpu().reshape(len(method.history), -1)
        blocks = history.tensor_split(min(_CURVE_POINTS, len(history)))
        episodes = np.cumsum([len(block) for block in blocks])
        curves = torch.stack([block.mean(0) for block in blocks]).T
        for colour, loss_name, curve in zip(_COLOURS, method.loss_names, curves, strict=False):
            if curve.any():
                axes.semilogy(episodes, curve, color=colour, label=loss_name)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("episode")
        if axes.lines:
            axes.legend(fontsize="x-small")
    return figure
