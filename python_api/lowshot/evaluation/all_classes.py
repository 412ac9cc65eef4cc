"""The CP-AAN paper's protocol: all novel classes at once, alone (LSL) and among the base classes (GLSL)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.data.split import Split
from lowshot.errors import about
from lowshot.evaluation.fitted_method import FittedMethod
from lowshot.evaluation.learners import Learner, Predictor, check_scores
from lowshot.evaluation.results import Draw, Results
from lowshot.runtime.progress import progress

_VALUES_AT_ONCE = 1 << 22
_TOPS = (1, 5)


class _Ranks(NamedTuple):
    """For each query, how many classes rank above its own. NaN means at least one, from an estimator with no scores."""

    among_all: Tensor  # [queries]
    among_novel: Tensor  # [queries of novel classes]


def _query_batches(queries: ClassRows) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a slice of the queries, with its rows and classes, small enough that its scores take little memory.

    Callers write into results that they made beforehand. A small result kept from each batch would pin the freed
    scores in the heap, which grows by gigabytes.
    """
    size = 1 + _VALUES_AT_ONCE // max(len(queries), queries.dimensions)
    for start in range(0, len(queries.order), size):
        batch = slice(start, start + size)
        yield batch, queries.rows(batch), queries.labels[batch]


def mark_classes_ahead(scores: Tensor, labels: Tensor) -> Tensor:
    """Find the classes that rank before each query's own. A tie goes to the earlier class, as in `predict`.

    Args:
        scores: [queries, classes]. They are overwritten, which is several times quicker than making masks.
        labels: [queries], in rising order, on the CPU.

    Returns:
        `scores`, with 1 for such a class and 0 for any other.
    """
    first = int(labels[0])
    last = int(labels[-1])
    own_class = labels.to(scores.device)[:, None]
    own_score = scores.gather(1, own_class)
    # Only the classes from `first` to `last` are earlier than some queries' own classes and not others'.
    scores[:, :first].ge_(own_score)
    scores[:, last:].gt_(own_score)
    between = scores[:, first:last]
    is_earlier = torch.arange(first, last, device=scores.device) < own_class
    between.copy_(torch.where(is_earlier, between >= own_score, between > own_score))
    return scores


def _ranks_by_model(model: FittedMethod, split: Split, shots: ClassRows) -> _Ranks:
    """Ranks the queries by a method that is given the shots. The novel ranks ignore the base classes' scores."""
    grown = model.grown(shots)
    base_ahead = torch.empty(len(split.queries.order))
    novel_ahead = torch.empty_like(base_ahead)
    for batch, rows, labels in _query_batches(split.queries):
        scores = grown.scores(rows)
        check_scores(scores, len(rows), len(split.names))
        is_ahead = mark_classes_ahead(scores, labels)
        base_ahead[batch] = is_ahead[:, : split.base_count].sum(1)
        novel_ahead[batch] = is_ahead[:, split.base_count :].sum(1)
    return _Ranks(base_ahead + novel_ahead, novel_ahead[split.queries.labels >= split.base_count])


def _ranks_by_predictor(predictor: Predictor, queries: ClassRows) -> Tensor:
    """The rank [queries] of each query's own class. The predicted class comes first, and scores order the rest."""
    ranks = torch.empty(len(queries.order))
    for batch, rows, labels in _query_batches(queries):
        predicted = predictor.predict(rows)
        scores = predictor.scores(rows)
        is_unscored = scores.isnan().any(1)
        is_ahead = mark_classes_ahead(scores, labels).scatter_(1, predicted[:, None], 1)
        ranks[batch] = is_ahead.sum(1).masked_fill(is_unscored, torch.nan).masked_fill(predicted == labels, 0)
    return ranks


def _ranks_by_learner(learner: Learner, split: Split, shots: ClassRows) -> _Ranks:
    """Ranks the queries by two fits of a learner, whose scores cannot be masked: to the novel classes, and to all."""
    is_novel = ~split.is_base
    among_novel = _ranks_by_predictor(learner.fit(shots.classes(is_novel)), split.queries.classes(is_novel))
    if split.base_count == 0:
        return _Ranks(among_novel, among_novel)
    base = split.pool.where(split.is_base[split.pool.labels])
    everything = ClassRows(base.features, torch.cat([base.order, shots.order]), base.counts + shots.counts)
    return _Ranks(_ranks_by_predictor(learner.fit(everything), split.queries), among_novel)


def _top_accuracy(ranks: Tensor, counts: Tensor, top: int) -> np.ndarray:
    """For each class, the share of its queries that have it among their first `top` classes."""
    hits = (ranks < top).double()
    if top > 1:
        hits[ranks.isnan()] = torch.nan
    return np.bincount(torch.repeat_interleave(counts), hits) / counts.numpy()


def _trial_accuracies(method: FittedMethod | Learner, split: Split, shots: ClassRows) -> dict[str, np.ndarray]:
    """For each metric, each class's accuracy when the method is given these shots."""
    if isinstance(method, FittedMethod):
        ranks = _ranks_by_model(method, split, shots)
    else:
        ranks = _ranks_by_learner(method, split, shots)
    counts = split.queries.counts
    accuracies = {}
    for top in _TOPS:
        among_all = _top_accuracy(ranks.among_all, counts, top)
        accuracies[f"novel top-{top}"] = _top_accuracy(ranks.among_novel, counts[split.base_count :], top)
        accuracies[f"all top-{top}"] = among_all
        if split.base_count:
            accuracies[f"base among all top-{top}"] = among_all[: split.base_count]
            accuracies[f"novel among all top-{top}"] = among_all[split.base_count :]
    return accuracies


def _items_by_class(rows: ClassRows, items: np.ndarray) -> list[list[object]]:
    return [items[numbers.numpy()].tolist() for numbers in rows.order.split(rows.counts.tolist())]


def _describe_draws(split: Split, shots: int, trials: int, seed: int, items: np.ndarray) -> list[Draw]:
    """Each trial's classes, shots and queries, by the names in `items`."""
    classes = split.names.tolist()
    queries = _items_by_class(split.queries, items[split.query_offset :])
    return [Draw(classes, _items_by_class(split.shots(shots, seed, trial), items), queries) for trial in range(trials)]


def evaluate_lowshot(
    methods: Mapping[str, FittedMethod | Learner],
    split: Split,
    shots: Sequence[int],
    trials: int,
    seed: int,
    verbose: bool = False,
    items: np.ndarray | None = None,
) -> Results:
    """Give every method the same shots of all the novel classes, and rank the classes for every query.

    Args:
        methods: by name. A model knows the base classes only.
        split: the classes and rows.
        shots: the numbers of rows to give each novel class.
        trials: how often to draw them. A benchmark has its own number.
        seed: decides the draws.
        verbose: whether to show progress on standard error.
        items: the name of each row of the data and then of the test data, if the draws are to be kept.

    Returns:
        Top-1 and top-5 accuracy, among the novel classes and among all.
    """
    if split.benchmark:
        trials = len(split.benchmark.shots)
    results = Results(split.description | {"name": "low-shot", "trials": trials, "seed": seed})
    runs = [(name, count) for name in methods for count in shots]
    for run in progress(range(len(runs)), "Evaluating", verbose):
        name, count = runs[run]
        with about(f"method {name!r}"):
            by_trial = [
                _trial_accuracies(methods[name], split, split.shots(count, seed, trial)) for trial in range(trials)
            ]
        by_trial_and_class = {metric: np.stack([trial[metric] for trial in by_trial]) for metric in by_trial[0]}
        per_class = {metric: table.mean(0) for metric, table in by_trial_and_class.items()}
        per_trial = {metric: table.mean(1) for metric, table in by_trial_and_class.items()}
        results.record(name, count, per_class, per_trial)
    if items is not None:
        results.kept_draws = {count: _describe_draws(split, count, trials, seed, items) for count in shots}
    return results
