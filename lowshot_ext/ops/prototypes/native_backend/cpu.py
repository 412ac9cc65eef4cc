"""Runs the prototype kernels on the CPU. The module `cuda` has the same functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowshot_ext._native import C, new_workspace, prefer_huge_pages
from lowshot_ext._torch_compat import multiply_each
from lowshot_ext._validation import check_range
from lowshot_ext.ops.prototypes.native_backend.problem import Means, Problem

_LABEL_OUT_OF_RANGE = -1  # what a kernel returns for one
_MAX_SMALL_VALUES = 1 << 19  # Up to here no result can fill a huge page, so none is looked at.


def run(problem: Problem) -> None:
    """Fills the problem's results."""
    episodes, queries, classes, dimensions = problem.shape
    if episodes * (queries + classes) * (dimensions + classes) > _MAX_SMALL_VALUES:
        for result in (problem.out, problem.distances, problem.nearest, *(problem.gradients or ())):
            if result is not None:
                prefer_huge_pages(result)
    is_double = problem.queries.dtype is torch.float64
    threads = torch.get_num_threads()
    # Small problems finish in the first call. For the others it returns the size of their workspace.
    outcome = C.prototypes_run(is_double=is_double, problem=problem, workspace=None, threads=threads)
    if outcome > 0:
        workspace = new_workspace(outcome, problem.queries)
        outcome = C.prototypes_run(is_double=is_double, problem=problem, workspace=workspace, threads=threads)
    if outcome == _LABEL_OUT_OF_RANGE:
        assert problem.targets
        assert problem.targets.labels is not None
        check_range("target", problem.targets.labels, classes, problem.targets.ignore_index)


def scale_in_place(gradients: Sequence[Tensor | None], upstream: Tensor) -> None:
    """Multiplies a reduced loss's gradients by its upstream gradient, which is one number."""
    if upstream.item() != 1:
        multiply_each([gradient for gradient in gradients if gradient is not None], upstream)


def _class_means(problem: Means, backward: bool) -> None:
    prefer_huge_pages(problem.out)
    is_double = problem.out.dtype is torch.float64
    outcome = C.class_means(is_double=is_double, problem=problem, backward=backward, threads=torch.get_num_threads())
    if outcome == _LABEL_OUT_OF_RANGE:
        check_range("labels", problem.labels, problem.classes)


def means(problem: Means) -> list[Tensor]:
    """Fills the class means. Backward counts the labels again, so nothing is returned for it."""
    _class_means(problem, backward=False)
    return []


def means_backward(problem: Means, _from_forward: Sequence[Tensor]) -> None:
    _class_means(problem, backward=True)
