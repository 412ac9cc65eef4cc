"""Runs the prototype kernels on the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowshot_ext._native import C, large, workspace
from lowshot_ext._torch_compat import multiply_each
from lowshot_ext._validation import check_range
from lowshot_ext.ops.prototypes.problem import Means, Problem

_STRAY_LABEL = -1
_MOST_SMALL_CELLS = 1 << 19


def run(problem: Problem) -> None:
    episodes, queries, classes, dimensions = problem.shape
    if episodes * (queries + classes) * (dimensions + classes) > _MOST_SMALL_CELLS:
        for result in (problem.out, problem.distances, problem.nearest, *(problem.gradients or ())):
            if result is not None:
                large(result)
    is_double, threads = problem.queries.dtype is torch.float64, torch.get_num_threads()
    # Small problems finish in the first call. For the others it returns the size of their workspace.
    outcome = C.prototypes_run(is_double, problem, None, threads)
    if outcome > 0:
        outcome = C.prototypes_run(is_double, problem, workspace(outcome, problem.queries), threads)
    if outcome == _STRAY_LABEL:
        assert problem.targets
        labels, _, _, ignored, *_ = problem.targets
        assert labels is not None
        check_range("target", labels, classes, ignored)


def scale_in_place(gradients: Sequence[Tensor | None], upstream: Tensor) -> None:
    if upstream.item() != 1:
        multiply_each([gradient for gradient in gradients if gradient is not None], upstream)


def _class_means(problem: Means, backward: bool) -> None:
    _, labels, _, _, _, classes, _, out = problem
    large(out)
    if C.class_means(out.dtype is torch.float64, problem, backward, torch.get_num_threads()) == _STRAY_LABEL:
        check_range("labels", labels, classes)


def means(problem: Means) -> list[Tensor]:
    """Backward counts the labels again, so nothing is returned for it."""
    _class_means(problem, backward=False)
    return []


def means_backward(problem: Means, _kept: Sequence[Tensor]) -> None:
    _class_means(problem, backward=True)
