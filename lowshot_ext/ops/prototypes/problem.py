"""One call of the compiled prototype kernels. csrc/prototypes/problem.h describes the arrays."""

import math
from typing import NamedTuple

from torch import Tensor

from lowshot_ext._native import dense

LOGITS, LOG_SOFTMAX, CROSS_ENTROPY, TOPK = range(4)

Shape = tuple[int, int, int, int]  # episodes, queries in each, classes, dimensions
# Labels, or else probabilities; class weights; the ignored label; the smoothing; whether to take a mean.
Targets = tuple[Tensor | None, Tensor | None, Tensor | None, int, float, bool]
Gradients = tuple[Tensor, Tensor, Tensor | None]  # by the queries, the prototypes and the scale
# The source, the labels, whether all episodes share them, four sizes, and the result.
Means = tuple[Tensor, Tensor, bool, int, int, int, int, Tensor]


class Problem(NamedTuple):
    head: int
    shape: Shape
    queries: Tensor
    prototypes: Tensor
    scale: Tensor | None = None
    number: float = 1.0  # the scale, when it is not a tensor
    targets: Targets | None = None
    k: int = 0
    out: Tensor | None = None
    distances: Tensor | None = None
    nearest: Tensor | None = None
    total: Tensor | None = None
    upstream: Tensor | None = None
    gradients: Gradients | None = None


def operands(queries: Tensor, prototypes: Tensor) -> tuple[Shape, Tensor, Tensor]:
    """A problem's shape, queries and prototypes. Episodes that share their prototypes count as one."""
    *batch, classes, dimensions = prototypes.shape
    episodes, rows = math.prod(batch), queries.numel() // dimensions
    return (episodes, rows and rows // episodes, classes, dimensions), dense(queries), dense(prototypes)


def means_problem(source: Tensor, labels: Tensor, classes: int, out: Tensor) -> Means:
    *batch, rows = labels.shape
    shared = labels.stride() == (0,) * len(batch) + (1,) and not labels.is_neg()
    labels = labels if shared else dense(labels)
    return dense(source), labels, shared, math.prod(batch), rows, classes, source.shape[-1], out
