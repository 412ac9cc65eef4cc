"""The covariance matrix of masked rows."""

from typing import Any

import torch
from torch import Tensor

from lowshot_ext._backends import Backend, choose_backend, require_kernel
from lowshot_ext._derivatives import shaped_like
from lowshot_ext._precision import exact_matmul
from lowshot_ext._validation import check_real, working_dtype
from lowshot_ext.covariance import native, torch_backend
from lowshot_ext.covariance.pairs import Side, row_sets


def _checked(x: Tensor, mask: Tensor | None) -> Side:
    check_real("x", x, "[..., n, D]", 2)
    return row_sets("x", x, "mask", mask, working_dtype(x))


def _kernels(backend: str, x: Tensor) -> Any:
    require_kernel("covariance", backend, x)
    if backend == "native":
        return native
    from lowshot_ext.covariance import triton_backend

    return triton_backend


class CovarianceFunction(torch.autograd.Function):
    """`covariance` on a kernel: `apply(x, mask)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None = None, backend: str = "native") -> Tensor:
        rows = _checked(x, mask)
        ctx.kernels = _kernels(backend, x)
        centred = ctx.kernels.centre_rows(rows.data, rows.mask)
        ctx.save_for_backward(x, mask, centred)
        ctx.batch = rows.batch
        return ctx.kernels.gram(centred.view(*rows.batch, *x.shape[-2:]))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        x, mask, centred = ctx.saved_tensors
        multiply = ctx.kernels.multiply
        if torch.is_grad_enabled():
            rows, multiply = _checked(x, mask), exact_matmul
            centred = torch_backend.centred(rows.data, rows.mask).to(centred.dtype)
        both = (upstream[0] + upstream[0].mT).reshape(centred.shape[0], x.shape[-1], x.shape[-1])
        gradient = multiply(centred, both)
        if mask is None:
            gradient = gradient.mul_(x.shape[-2] ** -0.5)
        else:
            count = mask.sum(-1).clamp(min=1).expand(ctx.batch).reshape(-1, 1, 1)
            gradient = gradient.mul_(count.to(gradient.dtype).rsqrt())
        return shaped_like(gradient.view(*ctx.batch, *x.shape[-2:]), x), None, None


def covariance(x: Tensor, *, mask: Tensor | None = None, backend: Backend = "auto") -> Tensor:
    """The covariance of each set of rows, divided by their count n and not by n - 1.

    Args:
        x: [..., n, D].
        mask: bool [..., n], True for the rows that count. A set with none has covariance 0.

    Returns:
        [..., D, D]
    """
    chosen = choose_backend("covariance", backend, x)
    if chosen == "torch":
        rows = _checked(x, mask)
        return torch_backend.covariance(rows).view(*rows.batch, x.shape[-1], x.shape[-1])
    return CovarianceFunction.apply(x, mask, chosen)
