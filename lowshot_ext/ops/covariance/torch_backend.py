"""The covariance ops in plain torch, for any device. The eigenproblems need float64 to keep their tolerances."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._derivatives import first_order_only, first_order_result
from lowshot_ext._precision import product
from lowshot_ext.ops.covariance.arguments import Pairs, Side

# Eigenvalues below these fractions of the traces are rounding, as in csrc/covariance/distance.h.
_GRAM_NOISE = 2e-9
_COVARIANCE_NOISE = 1e-14
_MAX_SOLVED_AT_ONCE = 1024


def _centred(rows: Tensor, mask: Tensor | None) -> Tensor:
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
    """Each set's covariance, [*batch, D, D]. A common offset is taken off first, so that the mean rounds less."""
    x = rows.data
    if rows.mask is None:
        shifted = x - x.detach()[:, :1]
        centred = shifted - shifted.mean(-2, keepdim=True)
        matrices = product(centred.mT, centred) / x.shape[-2]
    else:
        valid = rows.mask[..., None]
        counts = valid.sum(-2, keepdim=True).clamp(min=1)
        shifted = (x - x.detach().where(valid, 0).sum(-2, keepdim=True) / counts).where(valid, 0)
        centred = (shifted - shifted.sum(-2, keepdim=True) / counts).where(valid, 0)
        matrices = product(centred.mT, centred) / counts
    return matrices.view(*rows.batch, x.shape[-1], x.shape[-1])


def _solve_in_batches(solve: Callable[[Tensor], Any], matrices: Tensor) -> list[Tensor]:
    """`solve(matrices)`, a part at a time on a GPU, where cuSOLVER fails on tens of thousands of matrices."""
    if matrices.is_cpu or matrices.shape[0] <= _MAX_SOLVED_AT_ONCE:
        return list(solve(matrices))
    solutions = [solve(batch) for batch in matrices.split(_MAX_SOLVED_AT_ONCE)]
    return [torch.cat(parts) for parts in zip(*solutions, strict=True)]


def _per_pair(sets: Tensor, chosen: Tensor | None) -> Tensor:
    """The set of each pair, or NaN for an index that is out of range."""
    if chosen is None:
        return sets
    safe = chosen.clamp(0, sets.shape[0] - 1)
    return sets.index_select(0, safe).where((safe == chosen)[:, None, None], torch.nan)


def _signed_axes(left: Tensor, right: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
    """The top eigenvectors [P, D, m] of each difference, and their signs: 0 for rounding, NaN for bad input."""
    finite = (left.sum((1, 2)) + right.sum((1, 2))).isfinite()[:, None]
    left = left.where(finite[..., None], 0)
    right = right.where(finite[..., None], 0)
    left_rows = left.shape[1]
    traces = right.square().sum((1, 2))[:, None]
    basis = None
    if pairs.left_is_matrix:
        difference = (left + left.mT) / 2
    else:
        traces = traces + left.square().sum((1, 2))[:, None]
        if left_rows + right.shape[1] < left.shape[2]:
            # Few rows span a small space, and the eigenproblem is solved in that.
            basis, reduced = torch.linalg.qr(torch.cat([left, right], 1).mT)
            left = reduced.mT[:, :left_rows]
            right = reduced.mT[:, left_rows:]
        difference = left.mT @ left
    values, vectors = _solve_in_batches(torch.linalg.eigh, difference - right.mT @ right)
    magnitudes, top = values.abs().topk(min(pairs.rank, values.shape[1]))

    noise = traces * (_COVARIANCE_NOISE if basis is None else _GRAM_NOISE)
    if pairs.left_is_matrix:
        size = magnitudes[:, :1]
        if right.shape[1]:
            gram = right @ right.mT if right.shape[1] < right.shape[2] else right.mT @ right
            (spectrum,) = _solve_in_batches(lambda part: [torch.linalg.eigvalsh(part)], gram)
            size = size.maximum(2 * spectrum[:, -1:])
        noise = noise.maximum(pairs.matrix_noise * size)
    signs = (values.gather(1, top).sign() * (magnitudes > noise)).where(finite, torch.nan)
    axes = vectors.gather(2, top[:, None].expand(-1, vectors.shape[1], -1))
    return axes if basis is None else basis @ axes, signs


def distances(pairs: Pairs) -> Tensor:
    """Each pair's distance: the sum of sign * (left variance - right variance) along the top m eigenvectors.

    The eigenvectors are held fixed, so that autograd gives the gradient of the truncated SVD.
    """
    left = first_order_only(pairs.left.data, pairs.right.data)
    right = first_order_only(pairs.right.data, pairs.left.data)
    left = _per_pair(left.double() if pairs.left_is_matrix else _centred(left, pairs.left.mask), pairs.left.chosen)
    right = _per_pair(_centred(right, pairs.right.mask), pairs.right.chosen)
    axes, signs = _signed_axes(left.detach(), right.detach(), pairs)
    left_image = left @ axes
    left_variances = (left_image * (axes if pairs.left_is_matrix else left_image)).sum(1)
    right_variances = (right @ axes).square().sum(1)
    values = (signs * (left_variances - right_variances)).sum(1)
    return first_order_result(values).to(pairs.left.data.dtype).view(pairs.batch)
