"""Compares methods on the novel classes, by either protocol."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from lowshot.data.split import Split, make_split
from lowshot.evaluation.all_classes import evaluate_lowshot
from lowshot.evaluation.contenders import choose_methods, fit_to_base
from lowshot.evaluation.fitted_method import FittedMethod
from lowshot.evaluation.learners import Learner
from lowshot.evaluation.n_way import Episodes, evaluate_episodes
from lowshot.evaluation.results import Results
from lowshot.methods.interface import Run
from lowshot.methods.registry import spell


def compare(
    methods: Mapping[str, FittedMethod | Learner],
    split: Split,
    shots: Sequence[int],
    protocol: int | Episodes,
    run: Run,
    items: np.ndarray | None = None,
) -> Results:
    """Give every method the same shots and queries.

    Args:
        methods: from `fit_to_base`.
        split: the classes and rows.
        shots: the numbers of rows to give each novel class.
        protocol: a number of trials of all novel classes at once, or N-way episodes.
        run: the seed, and whether to show progress.
        items: the name of each row of the data and then of the test data, if the draws are to be kept.

    Returns:
        Their accuracy, with a note on what "auto" chose.
    """
    if isinstance(protocol, Episodes):
        results = evaluate_episodes(methods, split, shots, protocol, run.seed, run.verbose, items)
    else:
        results = evaluate_lowshot(methods, split, shots, protocol, run.seed, run.verbose, items)
    auto = methods.get("auto")
    if isinstance(auto, FittedMethod):
        results.notes.append(f"auto chose {spell(auto.name, auto.method.settings)}: {auto.reason}.")
    return results


def episode_accuracy(
    features: np.ndarray, labels: np.ndarray, shots: Sequence[int], episodes: Episodes, device: torch.device
) -> list[float]:
    """Measure features by the accuracy of prototypes, with every class novel. The same labels get the same episodes.

    Args:
        features: [rows, D], all finite.
        labels: [rows].
        shots: the numbers of support rows of each class.
        episodes: their form and number.
        device: where to compute.

    Returns:
        Percent, for each number of shots.
    """
    run = Run(seed=0)
    split = make_split((features, labels), labels[:0], max(shots), run.seed, ways=episodes.ways)
    methods = fit_to_base(split, choose_methods("prototypes"), run, device)
    results = compare(methods, split, shots, episodes, run)
    return [results.accuracy("prototypes", count).mean for count in shots]
