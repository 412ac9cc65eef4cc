"""`evaluate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowshot.data.arrays import as_features
from lowshot.data.labels import as_labels
from lowshot.data.split import Labelled, make_split
from lowshot.errors import check_integer
from lowshot.evaluation.compare import choose_methods, compare, fit_to_base
from lowshot.evaluation.n_way import Episodes
from lowshot.evaluation.results import Results
from lowshot.methods.interface import Run
from lowshot.runtime.devices import choose_device


def _checked(features: Any, labels: Any) -> Labelled:
    features = as_features(features)
    return features, as_labels(labels, len(features))


def evaluate(
    features: Any,
    labels: Any,
    methods: Sequence[str] = ("prototypes", "auto"),
    *,
    base_classes: Any = None,
    test: tuple[Any, Any] | None = None,
    shots: Sequence[int] = (1, 5),
    trials: int = 8,
    ways: int | None = None,
    queries: int = 15,
    tasks: int = 1000,
    seed: int = 0,
    device: str = "auto",
    verbose: bool = False,
) -> Results:
    """Compare methods on classes that they see only a few rows of. Gains are measured from the first method.

    With `ways`, on `tasks` N-way episodes; otherwise on `trials` draws of shots for all novel classes at once.
    `base_classes=[]` makes every class novel. `test` is features and labels to take the queries from.
    """
    choices = choose_methods([methods] if isinstance(methods, str) else methods)
    shots = sorted(set(np.ravel(shots).tolist()))
    for name, value, least in (("trials", trials, 1), ("seed", seed, 0), *(("shots", k, 1) for k in shots or [0])):
        check_integer(name, value, least)
    base = None if base_classes is None else np.array(list(base_classes))
    split = make_split(_checked(features, labels), base, max(shots), seed, test and _checked(*test))
    episodes, run = None if ways is None else Episodes(ways, queries, tasks), Run(seed, verbose)
    if episodes:
        episodes.check(split, max(shots))
    return compare(fit_to_base(split, choices, run, choose_device(device)), split, shots, episodes or trials, run)
