"""The prototype ops. Leading axes broadcast, so one call serves many episodes."""

import torch
from torch import Tensor

from lowshot_ext._backends import Backend, choose_backend
from lowshot_ext._derivatives import is_differentiated
from lowshot_ext._kernel import distinct
from lowshot_ext.prototypes import episodes, functions, native, torch_backend
from lowshot_ext.prototypes.episodes import Scale


def class_prototypes(x: Tensor, labels: Tensor, num_classes: int, *, backend: Backend = "auto") -> Tensor:
    """The mean row of each class.

    Args:
        x: [..., n, D].
        labels: integers [..., n] in [0, num_classes).
        num_classes: C.

    Returns:
        [..., C, D]. A class with no rows gets zeros.
    """
    chosen = choose_backend("class_prototypes", backend, x)
    if chosen == "torch":
        return torch_backend.means(*episodes.labelled_rows(x, labels, num_classes))
    return functions.ClassPrototypesFunction.apply(x, labels, num_classes, chosen)


def prototype_logits(queries: Tensor, prototypes: Tensor, scale: Scale = 1.0, *, backend: Backend = "auto") -> Tensor:
    """`-scale` times the squared distance from each query to each prototype.

    Args:
        queries: [..., Q, D].
        prototypes: [..., C, D].
        scale: a number, or a tensor of one element, which can be learned.

    Returns:
        [..., Q, C]
    """
    chosen = choose_backend("prototype_logits", backend, queries, prototypes)
    if chosen == "torch":
        return torch_backend.scores(*episodes.episodes(queries, prototypes), scale, normalise=False)
    return functions.PrototypeLogitsFunction.apply(
        queries, distinct(prototypes, queries), scale, chosen, torch.is_grad_enabled()
    )


def prototype_log_softmax(
    queries: Tensor, prototypes: Tensor, scale: Scale = 1.0, *, backend: Backend = "auto"
) -> Tensor:
    """`prototype_logits(queries, prototypes, scale).log_softmax(-1)` in one pass: [..., Q, C]."""
    chosen = choose_backend("prototype_log_softmax", backend, queries, prototypes)
    if chosen == "torch":
        return torch_backend.scores(*episodes.episodes(queries, prototypes), scale, normalise=True)
    return functions.PrototypeLogSoftmaxFunction.apply(
        queries, distinct(prototypes, queries), scale, chosen, torch.is_grad_enabled()
    )


def prototype_cross_entropy(
    queries: Tensor,
    prototypes: Tensor,
    target: Tensor,
    scale: Scale = 1.0,
    *,
    reduction: str = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """The cross-entropy of `prototype_logits`, which the kernels never hold in full.

    Args:
        queries: [..., Q, D].
        prototypes: [..., C, D].
        target: class indices [..., Q], or class probabilities [..., Q, C].
        scale: a number, or a tensor of one element, which can be learned.
        reduction: "mean" or "sum" over all queries of all episodes, or "none".

    Returns:
        A scalar, or [..., Q] for "none".
    """
    chosen = choose_backend("prototype_cross_entropy", backend, queries, prototypes)
    if chosen == "torch":
        return torch_backend.loss(
            *episodes.episodes_and_target(queries, prototypes, target, reduction), scale, reduction
        )
    return functions.PrototypeCrossEntropyFunction.apply(
        queries, distinct(prototypes, queries), target, scale, reduction, chosen, torch.is_grad_enabled()
    )


def prototype_topk(queries: Tensor, prototypes: Tensor, k: int, *, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """Each query's k nearest prototypes, nearest first.

    Args:
        queries: [..., Q, D].
        prototypes: [..., C, D].
        k: at most C.

    Returns:
        Squared distances [..., Q, k], which are differentiable, and int64 indices [..., Q, k].
    """
    chosen = choose_backend("prototype_topk", backend, queries, prototypes)
    if chosen == "torch":
        return torch_backend.topk(*episodes.episodes_and_k(queries, prototypes, k))
    if backend == "auto" and queries.is_cpu and not is_differentiated(queries, prototypes):
        return native.topk(
            *episodes.episodes_and_k(queries, prototypes, k)
        )  # a Function costs more than a small search
    return functions.PrototypeTopkFunction.apply(queries, distinct(prototypes, queries), k, chosen)
