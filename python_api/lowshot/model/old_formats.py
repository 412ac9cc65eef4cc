"""Converts what a model file of an earlier version holds into the form of today's."""

from typing import Any

import torch
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.io.tensor_file import under
from lowshot.methods.registry import Choice
from lowshot.model.examples import Examples, class_sums
from lowshot.model.novelty import DEFAULT_ACCEPT

Description = dict[str, Any]
Tensors = dict[str, Tensor]


def _from_version_1(description: Description, tensors: Tensors) -> None:
    """Version 1 had no examples, and one threshold for each size of class, which becomes that of the default level."""
    calibration = description["calibration"]
    for_typical_class, for_one_row = calibration.pop("thresholds")
    description["thresholds"] = {
        "sizes": [1, calibration.pop("typical_rows")],
        "levels": [DEFAULT_ACCEPT],
        "table": [[for_one_row], [for_typical_class]],
    }
    description |= {"origin": None, "prediction_only": False, "training": None}
    if "method.space.basis" in tensors:
        tensors |= {"method.space.span": torch.empty(0), "method.space.outside_scale": torch.ones(())}


def _sums_of_dropped_rows(description: Description, tensors: Tensors) -> Tensor:
    """Returns each class's sum [classes, D] of the rows that were not kept, worked out from its mean."""
    examples = under("examples.", tensors)
    if examples["is_kept"].all():
        return torch.empty(0, dtype=torch.float64)
    means = tensors["memory.means"].double()
    counts = tensors["memory.counts"]
    kept = ClassRows.group(examples["rows"], examples["classes"][examples["is_kept"]], len(means))
    with torch.device("meta"):
        method = Choice(description["method"], description["settings"]).build(means.shape[1])
    return (means * counts[:, None] - class_sums(kept, method.prepare)) * (counts > kept.counts)[:, None]


def _from_version_2(description: Description, tensors: Tensors) -> None:
    """Version 2 had no head, knew no near copies, and had no image keys for unlabelled rows."""
    training = description.pop("training") or {"is_auto": False, "seed": 0}
    description |= {"head": None, "unlabelled_effect": "", **training}
    counts = tensors["memory.counts"]
    tensors["counts"] = counts
    tensors["fitted_counts"] = tensors.pop("training.fitted_counts", torch.zeros_like(counts))
    unlabelled_rows = tensors.pop("training.pile", tensors["memory.means"][:0])
    tensors |= {f"unlabelled.{name}": value for name, value in vars(Examples.of(unlabelled_rows)).items()}
    if "examples.rows" in tensors:
        tensors["examples.sums"] = _sums_of_dropped_rows(description, tensors)
        tensors["examples.is_copy"] = torch.zeros_like(tensors["examples.is_kept"])


def convert(description: Description, tensors: Tensors) -> None:
    """Changes the parts of a model file in place. Those of today's version stay as they are."""
    if "thresholds" not in description:
        _from_version_1(description, tensors)
    if "head" not in description:
        _from_version_2(description, tensors)
