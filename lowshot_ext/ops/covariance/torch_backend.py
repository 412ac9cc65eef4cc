"""The covariance ops in plain torch, for any device. The eigenproblems need float64 to keep their tolerances."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._derivatives import first_order_only, first_order_result
from lowshot_ext._precision import product
from lowshot_ext.ops.covariance.pairs import Pairs, Side

# Eigenvalues below these shares of the traces are rounding, as in csrc/covariance/distance.h.
_GRAM_NOISE, _COVARIANCE_NOISE = 2e-9, 1e-14
_MOST_SOLVED_AT_ONCE = 1024


def centred(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Rows z in float64 with z' z as their covariance. Masked rows are zero."""
    rows = rows.double()
    if mask is None:
        # Under torch.jit.trace a size is a tensor, whose own root would be float32.
        root_count = rows.new_full((), rows.shape[-2]).sqrt()
        return (rows - rows.mean(-2, keepdim=True)) / root_count if rows.shape[-2] else rows
    valid = mask[..., None]
    count = valid.sum(-2, keepdim=True).clamp(min=1).double()
    return (rows - rows.where(valid, 0).sum(-2, keepdim=True) / count).where(valid, 0) / count.sqrt()


def covariance(rows: Side) -> Tensor:
    """A shared offset is taken off first, which is exact, so that the mean of what is left rounds finely."""
    x, valid = rows.data, None if rows.mask is None else rows.mask[..., None]
    if valid is None:
        nearly = x - x.detach()[:, :1]
        z, count = nearly - nearly.mean(-2, keepdim=True), x.shape[-2]
        return product(z.mT, z) / count
    counts = valid.sum(-2, keepdim=True).clamp(min=1)
    nearly = (x - x.detach().where(valid, 0).sum(-2, keepdim=True) / counts).where(valid, 0)
    z = (nearly - nearly.sum(-2, keepdim=True) / counts).where(valid, 0)
    return product(z.mT, z) / counts


def _in_batches(solve: Callable[[Tensor], Any], matrices: Tensor) -> list[Tensor]:
    """cuSOLVER's workspace grows with the batch whatever the matrices' size, and it fails on tens of thousands."""
    if matrices.is_cpu or matrices.shape[0] <= _MOST_SOLVED_AT_ONCE:
        return list(solve(matrices))
    return [torch.cat(parts) for parts in zip(*map(solve, matrices.split(_MOST_SOLVED_AT_ONCE)), strict=True)]


def _per_pair(sets: Tensor, chosen: Tensor | None) -> Tensor:
    if chosen is None:
        return sets
    safe = chosen.clamp(0, sets.shape[0] - 1)
    return sets.index_select(0, safe).where((safe == chosen)[:, None, None], torch.nan)


def _signed_axes(left: Tensor, right: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
    """The top eigenvectors [P, D, m] of each difference, and their signs: 0 for rounding, NaN for bad input."""
    finite = (left.sum((1, 2)) + right.sum((1, 2))).isfinite()[:, None]
    left, right = left.where(finite[..., None], 0), right.where(finite[..., None], 0)
    rows, traces, basis = left.shape[1], right.square().sum((1, 2))[:, None], None
    if pairs.left_is_matrix:
        difference = (left + left.mT) / 2
    else:
        traces = traces + left.square().sum((1, 2))[:, None]
        if rows + right.shape[1] < left.shape[2]:
            basis, reduced = torch.linalg.qr(torch.cat([left, right], 1).mT)
            left, right = reduced.mT[:, :rows], reduced.mT[:, rows:]
        difference = left.mT @ left
    values, vectors = _in_batches(torch.linalg.eigh, difference - right.mT @ right)
    sizes, top = values.abs().topk(min(pairs.rank, values.shape[1]))

    noise = traces * (_COVARIANCE_NOISE if basis is None else _GRAM_NOISE)
    if pairs.left_is_matrix:
        size = sizes[:, :1]
        if right.shape[1]:
            gram = right @ right.mT if right.shape[1] < right.shape[2] else right.mT @ right
            (spectrum,) = _in_batches(lambda part: [torch.linalg.eigvalsh(part)], gram)
            size = size.maximum(2 * spectrum[:, -1:])
        noise = noise.maximum(pairs.matrix_noise * size)
    signs = (values.gather(1, top).sign() * (sizes > noise)).where(finite, torch.nan)
    axes = vectors.gather(2, top[:, None].expand(-1, vectors.shape[1], -1))
    return axes if basis is None else basis @ axes, signs


def distances(pairs: Pairs) -> Tensor:
    """With the axes held fixed, the distance is a quadratic whose gradient is the truncated-SVD one."""
    left = first_order_only(pairs.left.data, pairs.right.data)
    right = first_order_only(pairs.right.data, pairs.left.data)
    left = _per_pair(left.double() if pairs.left_is_matrix else centred(left, pairs.left.mask), pairs.left.chosen)
    right = _per_pair(centred(right, pairs.right.mask), pairs.right.chosen)
    axes, signs = _signed_axes(left.detach(), right.detach(), pairs)
    image = left @ axes
    spread = (image * (axes if pairs.left_is_matrix else image)).sum(1) - (right @ axes).square().sum(1)
    return first_order_result((signs * spread).sum(1)).to(pairs.left.data.dtype).view(pairs.batch)
