"""N-way K-shot episodes among the novel classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassRows, EpisodeMemory
from lowshot.data.episodes import draw_episodes
from lowshot.data.split import Split, check_counts
from lowshot.errors import InputError, check_integer
from lowshot.evaluation.results import Results
from lowshot.model.fitted import Model
from lowshot.runtime.progress import progress
from lowshot_ext import prototype_topk

_MOST_DRAWN_ROWS = 200_000_000
# Values gathered at once: on a CPU, few enough to stay in its cache.
_VALUES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 27}


@dataclass(frozen=True)
class Episodes:
    ways: int = 5
    queries: int = 15  # of each class
    count: int = 1000

    def check(self, split: Split, shots: int) -> None:
        for name, value, least in (("ways", self.ways, 2), ("queries", self.queries, 1), ("tasks", self.count, 1)):
            check_integer(name, value, least)
        novel = split.names[split.base_count :]
        if len(novel) < self.ways:
            raise InputError(f"{self.ways}-way episodes need that many novel classes, but there are {len(novel)}")
        check_counts(
            novel, split.novel_rows.counts, shots + self.queries, f"for {shots} shots and {self.queries} queries"
        )
        if self.count * self.ways * (shots + self.queries) > _MOST_DRAWN_ROWS:
            raise InputError(f"the episodes would draw more than {_MOST_DRAWN_ROWS:,} rows; ask for fewer tasks")


def _batched(model: Model, rows: ClassRows, support: Tensor, queries: Tensor) -> Tensor:
    method, used = model.method, torch.zeros(len(rows.order), dtype=torch.bool)
    used[support], used[queries] = True, True
    points, places = rows.where(used).mapped(method.points, method.device), (used.cumsum(0) - 1).to(method.device)
    directions, step = (
        method.normalised(points),
        1 + _VALUES_AT_ONCE[method.device.type] // (queries[0].numel() * rows.dimensions),
    )

    def gathered(source: Tensor, wanted: Tensor) -> Tensor:
        return source.index_select(0, wanted.flatten()).unflatten(0, wanted.shape)

    nearest = [
        prototype_topk(gathered(directions, asked.flatten(1)), method.prototypes_of(gathered(points, shots)), 1)[1]
        for shots, asked in zip(places[support].split(step), places[queries].split(step), strict=True)
    ]
    return torch.cat(nearest).view_as(queries).cpu()


def _one_by_one(model: Model, rows: ClassRows, support: Tensor, queries: Tensor) -> Tensor:
    method, predicted = model.method.copy(), torch.empty_like(queries)
    everyone = torch.ones(support.shape[1], dtype=torch.bool)
    for episode, (shots, asked) in enumerate(zip(support, queries, strict=True)):
        method.update(EpisodeMemory.of(rows.rows(shots.flatten()).unflatten(0, shots.shape), model.memory), everyone)
        predicted[episode] = method.scores(method.points(rows.rows(asked.flatten()))).argmax(1).view_as(asked)
    return predicted


@torch.no_grad()
def predict_episodes(model: Model, rows: ClassRows, support: Tensor, queries: Tensor) -> Tensor:
    """Each query's predicted way, from places [episodes, ways, n] in `rows`. No query affects another."""
    return (_batched if model.method.means_suffice else _one_by_one)(
        model, model.method.prepared(rows), support, queries
    )


def per_class_accuracy(classes: Tensor, predicted: Tensor) -> np.ndarray:
    """For each class drawn. Those drawn more often lie further out, so that the mean is that of all queries."""
    right = (predicted == torch.arange(classes.shape[1])[:, None]).double().mean(2).flatten()
    draws, sums = np.bincount(classes.flatten()), np.bincount(classes.flatten(), right)
    mean, drawn = right.mean().item(), draws > 0
    return mean + (sums - mean * draws)[drawn] / draws[drawn].mean()


def evaluate_episodes(
    models: Mapping[str, Model],
    split: Split,
    shots: Sequence[int],
    episodes: Episodes,
    seed: int,
    verbose: bool = False,
) -> Results:
    """All methods get the same episodes."""
    episodes.check(split, max(shots))
    protocol = split.description | {"name": "episodes", "ways": episodes.ways, "queries": episodes.queries}
    results = Results(protocol | {"tasks": episodes.count, "seed": seed}, {name: {} for name in models})
    rows, names = split.novel_rows, list(models)
    for count in shots:
        rng = np.random.default_rng([seed, count])
        classes, places = draw_episodes(rows.counts, episodes.count, episodes.ways, count + episodes.queries, rng)
        for name in (names[i] for i in progress(range(len(names)), f"Evaluating {count}-shot", verbose)):
            predicted = predict_episodes(models[name], rows, places[..., :count], places[..., count:])
            results.per_class[name][count] = {"accuracy": per_class_accuracy(classes, predicted)}
    return results
