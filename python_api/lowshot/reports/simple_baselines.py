"""How the classifiers that a user could write in a few lines do on a model's held-out rows."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.model.estimate import balanced_accuracy
from lowshot.model.held_out_rows import RowFold
from lowshot_ext import prototype_topk

# Rows x dimensions x classes for a logistic regression, which is then fitted in a second or two.
_MAX_LOGISTIC_WORK = 200_000_000
_MIN_LOGISTIC_ROWS_PER_CLASS = 5


def _prototypes(kept: ClassRows, queries: Tensor) -> Tensor:
    return prototype_topk(queries, kept.means, 1)[1][:, 0]


def _cosine_centroid(kept: ClassRows, queries: Tensor) -> Tensor:
    directions = ClassRows(kept.features, kept.order, kept.counts, lambda rows: F.normalize(rows, dim=1, eps=1e-20))
    return (queries @ F.normalize(directions.means, dim=1).T).argmax(1)


def _scaled_logistic(kept: ClassRows, queries: Tensor) -> Tensor:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pipeline = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        pipeline.fit(kept.rows().numpy(), kept.labels.numpy())
    return torch.from_numpy(pipeline.predict(queries.numpy()))


def simple_baselines(folds: list[RowFold]) -> dict[str, float]:
    """The held-out accuracy of what a user could write in a few lines, by name."""
    classifiers: dict[str, Callable[[ClassRows, Tensor], Tensor]] = {
        "prototypes": _prototypes,
        "cosine centroid": _cosine_centroid,
    }
    rows = folds[0].kept
    rows_per_class = _MAX_LOGISTIC_WORK // (len(folds) * rows.dimensions * len(rows) ** 2)
    if rows_per_class >= rows.counts.max():
        classifiers["scaled logistic regression"] = _scaled_logistic
    elif rows_per_class >= _MIN_LOGISTIC_ROWS_PER_CLASS:
        name = f"scaled logistic regression on {rows_per_class} examples a class"
        classifiers[name] = lambda kept, queries: _scaled_logistic(kept.first(rows_per_class), queries)
    labels = torch.cat([fold.queries.labels for fold in folds])
    return {
        name: balanced_accuracy(torch.cat([classify(fold.kept, fold.queries.rows()) for fold in folds]), labels)
        for name, classify in classifiers.items()
    }
