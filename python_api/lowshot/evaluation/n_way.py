"""N-way K-shot episodes among the novel classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassRows, EpisodeMemory
from lowshot.data.episodes import draw_episodes, draw_rows
from lowshot.data.split import Split, check_counts, small_class_advice
from lowshot.errors import InputError, about, check_integer
from lowshot.evaluation.fitted_method import FittedMethod
from lowshot.evaluation.learners import Learner, check_scores
from lowshot.evaluation.results import Draw, Results
from lowshot.methods.baselines.closed_form import Prototypes
from lowshot.methods.interface import Method
from lowshot.runtime.progress import progress
from lowshot_ext import prototype_topk

_MAX_DRAWN_ROWS = 200_000_000
# How many values are gathered at once: on a CPU, few enough to stay in its cache.
_VALUES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 27}
# Two squared distances that differ by less than this fraction may be in the wrong order after rounding to float32.
_NEAR_TIE = 1e-5


class EpisodeRows(NamedTuple):
    """The support rows or the queries of many episodes.

    Attributes:
        features: [rows, D].
        numbers: rows of `features`, [episodes, ways, rows of each way].
    """

    features: np.ndarray
    numbers: Tensor

    def episode(self, number: int) -> ClassRows:
        """The rows of the episode with that number, with its ways as the classes."""
        _, ways, count = self.numbers.shape
        return ClassRows(self.features, self.numbers[number].flatten(), torch.full((ways,), count))


@dataclass(frozen=True)
class Episodes:
    """The form of N-way episodes.

    Attributes:
        ways: the classes in each episode.
        queries: the queries of each class.
        count: the number of episodes.
    """

    ways: int = 5
    queries: int = 15
    count: int = 1000

    def __post_init__(self) -> None:
        check_integer("ways", self.ways, 2)
        check_integer("queries", self.queries, 1)
        check_integer("tasks", self.count, 1)

    def check(self, split: Split, shots: int) -> None:
        """Refuse a split that cannot give these episodes, and say what to do.

        Args:
            split: the classes and rows.
            shots: the most that will be asked for.
        """
        names = split.novel_names
        if len(names) < self.ways:
            advice = "use fewer --ways" + (", or fewer --base-classes" if split.base_count else "")
            raise InputError(
                f"{self.ways}-way episodes need that many novel classes, but there are {len(names)}; {advice}"
            )
        rows_needed = shots + self.queries
        if split.has_test_queries:
            counts = split.pool.counts[split.base_count :]
            check_counts(names, counts, shots, "to learn from", small_class_advice("shots", int(counts.min()), shots))
            counts = split.queries.counts[split.base_count :]
            advice = f"use --queries {int(counts.min())} or less" if counts.all() else "add its rows there"
            check_counts(names, counts, self.queries, "as queries in the test data", advice)
        else:
            counts = split.novel_rows.counts
            smallest = int(counts.min())
            if smallest > shots:
                advice = small_class_advice("queries", smallest - shots, rows_needed)
            else:
                advice = small_class_advice("queries 1 and --shots", smallest - 1, rows_needed)
            check_counts(names, counts, rows_needed, f"for {shots} shots and {self.queries} queries", advice)
        if self.count * self.ways * rows_needed > _MAX_DRAWN_ROWS:
            raise InputError(f"the episodes would draw more than {_MAX_DRAWN_ROWS:,} rows; ask for fewer tasks")

    def draw(self, split: Split, shots: int, seed: int) -> tuple[Tensor, EpisodeRows, EpisodeRows]:
        """Draw the episodes.

        Args:
            split: the classes and rows.
            shots: the support rows of each class.
            seed: decides the draws.

        Returns:
            The classes [episodes, ways], numbered among the novel ones; the support rows; and the queries.
        """
        rng = np.random.default_rng([seed, shots])
        if split.has_test_queries:
            support_rows = split.pool.classes(~split.is_base)
            query_rows = split.queries.classes(~split.is_base)
            classes, support = draw_episodes(support_rows.counts, self.count, self.ways, shots, rng)
            queries = draw_rows(query_rows.counts, classes, self.queries, rng)
        else:
            support_rows = query_rows = split.novel_rows
            classes, places = draw_episodes(support_rows.counts, self.count, self.ways, shots + self.queries, rng)
            support, queries = places.split([shots, self.queries], dim=-1)
        return (
            classes,
            EpisodeRows(support_rows.features, support_rows.order[support]),
            EpisodeRows(query_rows.features, query_rows.order[queries]),
        )


def _distinct_points(method: Method, drawn: EpisodeRows) -> tuple[Tensor, Tensor]:
    """The point of each row that any episode drew, once each; and the index among them of each of `drawn.numbers`."""
    is_used = torch.zeros(len(drawn.features), dtype=torch.bool)
    is_used[drawn.numbers] = True
    used = is_used.nonzero()[:, 0]
    rows = method.prepared(ClassRows(drawn.features, used, torch.tensor([len(used)])))
    places = is_used.cumsum(0)[drawn.numbers] - 1
    return rows.mapped(method.points, method.device), places.to(method.device)


def _gather(points: Tensor, places: Tensor) -> Tensor:
    """`points[places]`, by a quicker route."""
    return points.index_select(0, places.flatten()).unflatten(0, places.shape)


def _settle_near_ties(predicted: Tensor, is_near_tie: Tensor, support: EpisodeRows, queries: EpisodeRows) -> None:
    """Classify the marked queries again, in float64 on the features as given. A tie goes to the earlier way.

    So plain prototypes agree with any exact implementation, even on whole-number features, where ties are common.
    """
    for episode in is_near_tie.any(1).nonzero()[:, 0].tolist():
        shots = support.episode(episode)
        means = shots.rows().double().unflatten(0, (len(shots), -1)).mean(1)
        rows = queries.episode(episode).rows(is_near_tie[episode]).double()
        distances = torch.cdist(rows, means, compute_mode="donot_use_mm_for_euclid_dist")
        predicted[episode, is_near_tie[episode]] = distances.argmin(1)


def _predict_from_means(method: Method, support: EpisodeRows, queries: EpisodeRows) -> Tensor:
    """The predicted ways [episodes, queries], many episodes at a time, for a method whose `means_suffice`."""
    if support.features is queries.features:
        both = EpisodeRows(support.features, torch.cat([support.numbers, queries.numbers], -1))
        support_points, places = _distinct_points(method, both)
        query_points = support_points
        support_places, query_places = places.tensor_split([support.numbers.shape[-1]], -1)
    else:
        support_points, support_places = _distinct_points(method, support)
        query_points, query_places = _distinct_points(method, queries)
    query_points = method.normalised(query_points)

    values_in_episode = max(support_places[0].numel(), query_places[0].numel()) * support_points.shape[1]
    batch_size = 1 + _VALUES_AT_ONCE[method.device.type] // values_in_episode
    support_places = support_places.contiguous()
    query_places = query_places.flatten(1)
    distances = torch.empty(*query_places.shape, 2, device=method.device)
    nearest = torch.empty_like(distances, dtype=torch.int64)
    for start in range(0, len(query_places), batch_size):
        batch = slice(start, start + batch_size)
        prototypes = method.prototypes_of(_gather(support_points, support_places[batch]))
        distances[batch], nearest[batch] = prototype_topk(_gather(query_points, query_places[batch]), prototypes, 2)
    predicted = nearest[..., 0].cpu().contiguous()
    best, runner_up = distances.cpu().unbind(-1)
    check_scores(best, *predicted.shape)
    if type(method) is Prototypes:
        _settle_near_ties(predicted, runner_up - best <= _NEAR_TIE * runner_up, support, queries)
    return predicted


def _predict_by_model(model: FittedMethod, support: EpisodeRows, queries: EpisodeRows) -> Tensor:
    """The predicted ways [episodes, queries], by updating a copy of the method to each episode in turn."""
    method = model.method.copy()
    episodes, ways, shots = support.numbers.shape
    every_way = torch.ones(ways, dtype=torch.bool)
    predicted = torch.empty_like(queries.numbers).flatten(1)
    for episode in range(episodes):
        prepared = method.prepared(support.episode(episode)).rows()
        method.update(EpisodeMemory.of(prepared.unflatten(0, (ways, shots)), model.memory), every_way)
        rows = queries.episode(episode).rows()
        scores = method(rows.to(method.device))
        check_scores(scores, len(rows), ways)
        predicted[episode] = scores.argmax(1)
    return predicted


def _predict_by_learner(learner: Learner, support: EpisodeRows, queries: EpisodeRows) -> Tensor:
    """The predicted ways [episodes, queries], by fitting the learner to each episode in turn."""
    predicted = torch.empty_like(queries.numbers).flatten(1)
    for episode in range(len(support.numbers)):
        predictor = learner.fit(support.episode(episode))
        predicted[episode] = predictor.predict(queries.episode(episode).rows())
    return predicted


@torch.no_grad()
def predict_episodes(method: FittedMethod | Learner, support: EpisodeRows, queries: EpisodeRows) -> Tensor:
    """Classify the queries of many episodes.

    Args:
        method: a model that knows the base classes only, or a learner.
        support: each episode's shots.
        queries: its queries.

    Returns:
        Each query's predicted way, [episodes, ways, queries].
    """
    if not isinstance(method, FittedMethod):
        predicted = _predict_by_learner(method, support, queries)
    elif method.method.means_suffice:
        predicted = _predict_from_means(method.method, support, queries)
    else:
        predicted = _predict_by_model(method, support, queries)
    return predicted.view(queries.numbers.shape)


def _per_class_accuracy(classes: Tensor, accuracy: Tensor) -> np.ndarray:
    """The accuracy of each class that was drawn, from the `classes` and `accuracy` [episodes, ways] of all episodes.

    It is overall + (the class's mean - overall) * its draws / the mean draws, so the values average to `overall`.
    """
    overall = accuracy.mean().item()
    draws = np.bincount(classes.flatten())
    deviations = np.bincount(classes.flatten(), accuracy.flatten()) - overall * draws
    was_drawn = draws > 0
    return overall + deviations[was_drawn] / draws[was_drawn].mean()


def _describe_draws(
    split: Split, classes: Tensor, support: EpisodeRows, queries: EpisodeRows, items: np.ndarray
) -> list[Draw]:
    """Each episode's classes, shots and queries, by the names in `items`."""
    names = split.novel_names[classes.numpy()].tolist()
    support_items = items[support.numbers.numpy()].tolist()
    query_items = items[queries.numbers.numpy() + split.query_offset].tolist()
    return [Draw(*parts) for parts in zip(names, support_items, query_items, strict=True)]


def evaluate_episodes(
    methods: Mapping[str, FittedMethod | Learner],
    split: Split,
    shots: Sequence[int],
    episodes: Episodes,
    seed: int,
    verbose: bool = False,
    items: np.ndarray | None = None,
) -> Results:
    """Give every method the same N-way episodes.

    Args:
        methods: by name. A model knows the base classes only.
        split: the classes and rows.
        shots: the numbers of support rows of each class.
        episodes: their form and number.
        seed: decides the draws.
        verbose: whether to show progress on standard error.
        items: the name of each row of the data and then of the test data, if the draws are to be kept.

    Returns:
        The metric "accuracy".
    """
    episodes.check(split, max(shots))
    numbers = {"ways": episodes.ways, "queries": episodes.queries, "tasks": episodes.count, "seed": seed}
    # JSON cannot hold numpy's integers.
    results = Results(split.description | {"name": "episodes"} | {key: int(value) for key, value in numbers.items()})
    names = list(methods)
    true_ways = torch.arange(episodes.ways)[:, None]
    for count in shots:
        classes, support, queries = episodes.draw(split, count, seed)
        for number in progress(range(len(names)), f"Evaluating {count}-shot", verbose):
            name = names[number]
            with about(f"method {name!r}"):
                predicted = predict_episodes(methods[name], support, queries)
            accuracy = (predicted == true_ways).double().mean(2)
            per_class = {"accuracy": _per_class_accuracy(classes, accuracy)}
            results.record(name, count, per_class, per_episode={"accuracy": accuracy.mean(1).numpy()})
        if items is not None:
            results.kept_draws[count] = _describe_draws(split, classes, support, queries, items)
    return results
