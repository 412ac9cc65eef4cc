"""The prototype ops. Leading axes broadcast, so one call serves many episodes."""

import torch
from torch import Tensor

from lowshot_ext._backends import Backend, choose_backend
from lowshot_ext._derivatives import is_differentiated
from lowshot_ext._kernel import distinct
from lowshot_ext.ops.prototypes import arguments, functions, native_backend, torch_backend
from lowshot_ext.ops.prototypes.arguments import Scale
from lowshot_ext.ops.prototypes.native_backend import shortcut


def class_prototypes(x: Tensor, labels: Tensor, num_classes: int, *, backend: Backend = "auto") -> Tensor:
    """The mean row of each class.

    Args:
        x: [..., n, D].
        labels: integers [..., n] in [0, num_classes).
        num_classes: C, the number of classes.
        backend: "auto", "native" or "torch".

    Returns:
        [..., C, D]. A class with no rows gets zeros.

    Example:
        >>> import torch
        >>> from lowshot_ext import class_prototypes
        >>> x = torch.tensor([[0.0, 0.0], [2.0, 4.0], [5.0, 5.0]])
        >>> class_prototypes(x, torch.tensor([0, 0, 1]), num_classes=2)
        tensor([[1., 2.],
                [5., 5.]])
    """
    chosen = choose_backend("class_prototypes", backend, x)
    if chosen == "torch":
        return torch_backend.means(*arguments.for_means(x, labels, num_classes))
    return functions.ClassPrototypesFunction.apply(x, labels, num_classes, chosen)


def _scores(op: str, queries: Tensor, prototypes: Tensor, scale: Scale, backend: Backend) -> Tensor:
    normalise = op == "prototype_log_softmax"
    will_backward = torch.is_grad_enabled()
    if will_backward:
        shape = shortcut.ready_shape(op, backend, queries, prototypes, scale)
        if shape and (queries.requires_grad or prototypes.requires_grad):
            return shortcut.scores(queries, prototypes, scale, shape, normalise)
    chosen = choose_backend(op, backend, queries, prototypes)
    if chosen == "torch":
        return torch_backend.scores(*arguments.for_scores(queries, prototypes), scale, normalise)
    function = functions.PrototypeLogSoftmaxFunction if normalise else functions.PrototypeLogitsFunction
    return function.apply(queries, distinct(prototypes, queries), scale, chosen, will_backward)


def prototype_logits(queries: Tensor, prototypes: Tensor, scale: Scale = 1.0, *, backend: Backend = "auto") -> Tensor:
    """`-scale` times the squared distance from each query to each prototype.

    Args:
        queries: [..., Q, D].
        prototypes: [..., C, D].
        scale: a number, or a tensor of one element, which can be learned.
        backend: "auto", "native" or "torch".

    Returns:
        [..., Q, C]

    Example:
        >>> import torch
        >>> from lowshot_ext import prototype_logits
        >>> prototypes = torch.tensor([[1.0, 0.0], [3.0, 4.0]])
        >>> prototype_logits(torch.zeros(1, 2), prototypes)
        tensor([[ -1., -25.]])
    """
    return _scores("prototype_logits", queries, prototypes, scale, backend)


def prototype_log_softmax(
    queries: Tensor, prototypes: Tensor, scale: Scale = 1.0, *, backend: Backend = "auto"
) -> Tensor:
    """`prototype_logits(queries, prototypes, scale).log_softmax(-1)` in one pass.

    Args:
        queries: [..., Q, D].
        prototypes: [..., C, D].
        scale: a number, or a tensor of one element, which can be learned.
        backend: "auto", "native" or "torch".

    Returns:
        Log-probabilities [..., Q, C].

    Example:
        >>> import torch
        >>> from lowshot_ext import prototype_log_softmax
        >>> prototypes = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
        >>> prototype_log_softmax(torch.zeros(1, 2), prototypes).exp()
        tensor([[0.5000, 0.5000]])
    """
    return _scores("prototype_log_softmax", queries, prototypes, scale, backend)


def prototype_cross_entropy(
    queries: Tensor,
    prototypes: Tensor,
    target: Tensor,
    scale: Scale = 1.0,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """The cross-entropy of `prototype_logits`, which the kernels never hold in full.

    The options mean what they do in `torch.nn.functional.cross_entropy`.

    Args:
        queries: [..., Q, D].
        prototypes: [..., C, D].
        target: class indices [..., Q], or class probabilities [..., Q, C].
        scale: a number, or a tensor of one element, which can be learned.
        weight: [C], what each class counts for.
        ignore_index: queries with this class index count for nothing.
        reduction: "mean" or "sum" over all queries of all episodes, or "none".
        label_smoothing: the share of each target, from 0 to 1, that is spread evenly over the classes.
        backend: "auto", "native" or "torch".

    Returns:
        A scalar, or [..., Q] for "none".

    Example:
        >>> import torch
        >>> from lowshot_ext import prototype_cross_entropy
        >>> prototypes = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
        >>> prototype_cross_entropy(torch.zeros(1, 2), prototypes, torch.tensor([0]))  # log 2, for a tie
        tensor(0.6931)
    """
    is_usual = weight is None and type(ignore_index) is int and label_smoothing == 0 and reduction in ("mean", "sum")
    if is_usual and target is not None and torch.is_grad_enabled():
        shape = shortcut.ready_shape("prototype_cross_entropy", backend, queries, prototypes, scale, target)
        if shape and (queries.requires_grad or prototypes.requires_grad):
            return shortcut.loss(queries, prototypes, target, scale, shape, (ignore_index, 0.0, reduction))
    chosen = choose_backend("prototype_cross_entropy", backend, queries, prototypes)
    if chosen == "torch":
        queries, prototypes, target = arguments.for_loss(queries, prototypes, target)
        options = arguments.loss_options(prototypes, weight, ignore_index, label_smoothing, reduction)
        return torch_backend.loss(queries, prototypes, target, scale, options)
    return functions.PrototypeCrossEntropyFunction.apply(
        queries,
        distinct(prototypes, queries),
        target,
        scale,
        reduction,
        chosen,
        torch.is_grad_enabled(),
        weight,
        ignore_index,
        label_smoothing,
    )


def prototype_topk(queries: Tensor, prototypes: Tensor, k: int, *, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """Each query's k nearest prototypes, nearest first.

    Args:
        queries: [..., Q, D].
        prototypes: [..., C, D].
        k: how many prototypes to find, from 1 to C.
        backend: "auto", "native" or "torch".

    Returns:
        Squared distances [..., Q, k], which are differentiable, and int64 indices [..., Q, k].

    Example:
        >>> import torch
        >>> from lowshot_ext import prototype_topk
        >>> prototypes = torch.tensor([[3.0, 4.0], [1.0, 0.0], [0.0, 2.0]])
        >>> prototype_topk(torch.zeros(1, 2), prototypes, k=2)
        (tensor([[1., 4.]]), tensor([[1, 2]]))
    """
    chosen = choose_backend("prototype_topk", backend, queries, prototypes)
    if chosen == "torch":
        return torch_backend.topk(*arguments.for_topk(queries, prototypes, k))
    # A Function costs more than a small search.
    if backend == "auto" and not is_differentiated(queries, prototypes):
        return native_backend.topk(*arguments.for_topk(queries, prototypes, k))
    return functions.PrototypeTopkFunction.apply(queries, distinct(prototypes, queries), k, chosen)
