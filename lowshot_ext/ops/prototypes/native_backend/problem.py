"""One call of the compiled prototype kernels. csrc/prototypes/bind.h reads these tuples' fields in order."""

import math
from typing import NamedTuple

from torch import Tensor

from lowshot_ext._native import dense

# What a kernel makes of the distances: `Head` in csrc/prototypes/problem.h.
LOGITS, LOG_SOFTMAX, CROSS_ENTROPY, TOPK = range(4)

Shape = tuple[int, int, int, int]  # episodes, queries in each, classes, dimensions
Gradients = tuple[Tensor, Tensor, Tensor | None]  # of the queries, the prototypes and the scale


class Targets(NamedTuple):
    """A loss's targets and options. It has either labels or probabilities."""

    labels: Tensor | None
    probabilities: Tensor | None
    class_weights: Tensor | None
    ignore_index: int
    label_smoothing: float
    is_mean: bool


class Problem(NamedTuple):
    """Distances from queries to prototypes, and what is made of them. Arrays that a head has no use for are None."""

    head: int
    shape: Shape
    queries: Tensor
    prototypes: Tensor
    scale_tensor: Tensor | None = None
    scale_number: float = 1.0  # used if there is no tensor
    targets: Targets | None = None
    k: int = 0
    out: Tensor | None = None  # scores, losses that are not reduced, or top-k's distances
    distances: Tensor | None = None  # written by the scores' forward, and read by their backward
    nearest: Tensor | None = None  # likewise for top-k
    total: Tensor | None = None  # the reduced loss
    upstream: Tensor | None = None  # shaped like `out`; None means 1
    gradients: Gradients | None = None


class Means(NamedTuple):
    """Class means, forward or backward."""

    source: Tensor  # the rows, or in backward the gradient of the means
    labels: Tensor
    has_shared_labels: bool  # whether all episodes have the same ones
    episodes: int
    rows: int
    classes: int
    dimensions: int
    out: Tensor


def shape_of(queries: Tensor, prototypes: Tensor) -> Shape:
    """The `Shape` of a problem. Episodes that share their prototypes count as one."""
    *batch, classes, dimensions = prototypes.shape
    episodes = math.prod(batch)
    rows = queries.numel() // dimensions
    return episodes, rows // episodes if episodes else 0, classes, dimensions


def means_problem(source: Tensor, labels: Tensor, classes: int, out: Tensor) -> Means:
    *batch, rows = labels.shape
    # Labels that were broadcast over the episodes are read in place.
    is_shared = labels.stride() == (0,) * len(batch) + (1,) and not labels.is_neg()
    if not is_shared:
        labels = dense(labels)
    return Means(dense(source), labels, is_shared, math.prod(batch), rows, classes, source.shape[-1], out)
