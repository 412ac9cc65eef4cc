"""The covariance ops in plain torch, in float64, for any device."""

import torch
from torch import Tensor

from lowshot_ext._derivatives import first_order_only
from lowshot_ext.covariance.pairs import Pairs, Side

# Eigenvalues below these shares of the traces are rounding, as in csrc/covariance/distance.h.
_GRAM_NOISE, _COVARIANCE_NOISE = 2e-9, 1e-14


def centred(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Rows z in float64 with z' z as their covariance. Masked rows are zero."""
    rows = rows.double()
    if mask is None:
        return (rows - rows.mean(-2, keepdim=True)) / max(rows.shape[-2], 1) ** 0.5 if rows.shape[-2] else rows
    valid = mask[..., None]
    count = valid.sum(-2, keepdim=True).clamp(min=1).double()
    return (rows - rows.where(valid, 0).sum(-2, keepdim=True) / count).where(valid, 0) / count.sqrt()


def covariance(rows: Side) -> Tensor:
    z = centred(rows.data, rows.mask)
    return (z.mT @ z).to(rows.data.dtype)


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
    values, vectors = torch.linalg.eigh(difference - right.mT @ right)
    sizes, top = values.abs().topk(min(pairs.rank, values.shape[1]))

    noise = traces * (_COVARIANCE_NOISE if basis is None else _GRAM_NOISE)
    if pairs.left_is_matrix:
        size = sizes[:, :1]
        if right.shape[1]:
            gram = right @ right.mT if right.shape[1] < right.shape[2] else right.mT @ right
            size = size.maximum(2 * torch.linalg.eigvalsh(gram)[:, -1:])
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
    return (signs * spread).sum(1).to(pairs.left.data.dtype).view(pairs.batch)
