"""The covariance matrix of masked rows."""

from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import Backend, choose_backend, require_kernel
from lowshot_ext._derivatives import differentiable_gradients, needs_reference, shaped_like
from lowshot_ext._validation import check_real, working_dtype
from lowshot_ext.ops.covariance import native, torch_backend
from lowshot_ext.ops.covariance.pairs import Side, row_sets


def _checked(x: Tensor, mask: Tensor | None) -> Side:
    check_real("x", x, "[..., n, D]", 2)
    return row_sets("x", x, "mask", mask, working_dtype(x))


def _in_torch(x: Tensor, mask: Tensor | None) -> Tensor:
    rows = _checked(x, mask)
    return torch_backend.covariance(rows).view(*rows.batch, x.shape[-1], x.shape[-1])


def _is_tall(x: Tensor) -> bool:
    """Each of the Triton kernels' programs goes through all of a set's rows, so a few long sets leave the card idle."""
    return x.dim() > 1 and x.shape[-2] > 4096 and x.numel() // x.shape[-2] * x.shape[-1] < 2048**2


def _kernels(backend: str, x: Tensor) -> Any:
    require_kernel("covariance", backend, x)
    if backend == "native":
        return native
    from lowshot_ext.ops.covariance import triton_backend

    return triton_backend


class CovarianceFunction(torch.autograd.Function):
    """`covariance` on a kernel: `apply(x, mask)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None = None, backend: str = "native") -> Tensor:
        rows = _checked(x, mask)
        ctx.kernels = _kernels(backend, x)
        out, centred = ctx.kernels.matrix_forward(rows.data, rows.mask, list(rows.batch))
        ctx.save_for_backward(x, mask, rows.mask, centred)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        x, mask, flat_mask, centred = ctx.saved_tensors
        if needs_reference(upstream[0]):
            return *differentiable_gradients(_in_torch, upstream[0], x, mask), None
        return shaped_like(ctx.kernels.matrix_backward(centred, flat_mask, upstream[0]), x), None, None


def covariance(x: Tensor, *, mask: Tensor | None = None, backend: Backend = "auto") -> Tensor:
    """The covariance of each set of rows, divided by their count n and not by n - 1.

    Args:
        x: [..., n, D].
        mask: bool [..., n], True for the rows that count. A set with none has covariance 0.
        backend: "auto", "native" on the CPU, "triton" on a GPU, or "torch".

    Returns:
        [..., D, D]
    """
    chosen = choose_backend("covariance", backend, x)
    if chosen == "torch" or (chosen == "triton" and backend == "auto" and _is_tall(x)):
        return _in_torch(x, mask)
    return CovarianceFunction.apply(x, mask, chosen)
