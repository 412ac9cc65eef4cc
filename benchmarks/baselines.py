"""What a user would write instead of the ops: the papers' formulas, and the best exact forms in plain torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot_ext.ops.orthogonality.arguments import describe, layer_shapes
from lowshot_ext.ops.orthogonality.torch_backend import penalty as _fourier_penalty


def covariance(x: Tensor) -> Tensor:
    centred = x - x.mean(-2, keepdim=True)
    return centred.mT @ centred / x.shape[-2]


def ky_fan_eigvalsh(a: Tensor, m: int = 10) -> Tensor:
    return torch.linalg.eigvalsh(a).abs().topk(min(m, a.shape[-1])).values.sum(-1)


def _top_axes(values: Tensor, vectors: Tensor, m: int) -> tuple[Tensor, Tensor]:
    top = values.abs().topk(min(m, values.shape[-1])).indices
    return values.gather(-1, top).sign(), vectors.take_along_dim(top[..., None, :], -1)


def cupy_eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    import cupy

    values, vectors = cupy.linalg.eigh(cupy.from_dlpack(a.detach()))
    return torch.from_dlpack(values), torch.from_dlpack(vectors)


def ky_fan_cupy(a: Tensor, m: int = 10) -> Tensor:
    signs, axes = _top_axes(*cupy_eigh(a), m)
    return (signs * (a @ axes * axes).sum(-2)).sum(-1)


def distance_svd(x: Tensor, y: Tensor, m: int = 10) -> Tensor:
    return torch.linalg.svdvals(covariance(x) - covariance(y))[..., :m].sum(-1)


def distance_eigvalsh(x: Tensor, y: Tensor, m: int = 10) -> Tensor:
    return ky_fan_eigvalsh(covariance(x) - covariance(y), m)


def distance_qr(x: Tensor, y: Tensor, m: int = 10, eigh=torch.linalg.eigh) -> Tensor:
    """Solves in the span of the rows. In float32, so it is less accurate than the op."""
    n = x.shape[-2]
    x, y = ((t - t.mean(-2, keepdim=True)) / t.shape[-2] ** 0.5 for t in (x, y))
    with torch.no_grad():
        q, r = torch.linalg.qr(torch.cat([x, y], -2).mT)
        signs, axes = _top_axes(*eigh(r[..., :n] @ r[..., :n].mT - r[..., n:] @ r[..., n:].mT), m)
        axes = q @ axes
    return (signs * ((x @ axes).square().sum(-2) - (y @ axes).square().sum(-2))).sum(-1)


def penalty_conv2d(weight: Tensor, stride: int = 1, groups: int = 1) -> Tensor:
    """The kernel convolved with itself, for an undilated 2-D kernel."""
    n, c, *size = weight.shape
    filters = weight.unflatten(0, (groups, -1)).transpose(0, 1).flatten(1, 2)
    z = F.conv2d(filters, weight, stride=stride, padding=[(k - 1) // stride * stride for k in size], groups=groups)
    target = torch.zeros_like(z)
    target[:, :, z.shape[2] // 2, z.shape[3] // 2] = torch.eye(len(z), device=z.device).repeat(1, groups)
    return (z - target).square().sum() - max(0, n - groups * c * math.prod(min(stride, k) for k in size))


def penalty_fft(weight: Tensor, stride: int = 1, groups: int = 1) -> Tensor:
    return _fourier_penalty(weight, *layer_shapes(describe([weight], [(stride, 1, groups)])))


def _toom_cook_matrices() -> tuple[Tensor, Tensor]:
    points = [(1, 0), (2, -1), (1, 1), (-1, 2), (0, 1)]
    short, long = (torch.tensor([[a ** (d - i) * b**i for i in range(d + 1)] for a, b in points]) for d in (2, 4))
    norms = short.double().norm(dim=1, keepdim=True)
    evaluate, interpolate = short / norms, (long / norms**2).inverse().contiguous()
    return torch.kron(evaluate, evaluate).float(), torch.kron(interpolate, interpolate).float()


TOOM_COOK = _toom_cook_matrices()


def penalty_toom_cook(weight: Tensor, evaluate: Tensor, interpolate: Tensor) -> tuple[Tensor, Tensor]:
    """Value and hand-written gradient in 38 channel products. For 3 x 3 at stride 1, with N <= C."""
    n, c = weight.shape[:2]
    values = (evaluate @ weight.reshape(-1, 9).T).view(25, n, c)
    half = values[:13] @ values[12:].flip(0).mT
    residual = interpolate @ torch.cat([half, half[:12].flip(0).mT]).view(25, -1)
    residual[12].view(n, n).diagonal().sub_(1)
    back = (interpolate.T @ residual).view(25, n, n).mT @ values
    return residual.square().sum(), 4 * (evaluate.flip(0).T @ back.view(25, -1)).T.reshape(weight.shape)


def means_one_hot(x: Tensor, labels: Tensor, classes: int) -> Tensor:
    members = (labels == torch.arange(classes, device=x.device)[:, None]).to(x.dtype)
    return members / members.sum(-1, keepdim=True).clamp(min=1) @ x


def means_index_add(x: Tensor, labels: Tensor, classes: int) -> Tensor:
    sums = x.new_zeros(*x.shape[:-2], classes, x.shape[-1]).index_add(-2, labels, x)
    return sums / labels.bincount(minlength=classes).clamp(min=1)[:, None]


def logits_broadcast(queries: Tensor, prototypes: Tensor) -> Tensor:
    return -(queries[..., :, None, :] - prototypes[..., None, :, :]).square().sum(-1)


def logits_cdist(queries: Tensor, prototypes: Tensor) -> Tensor:
    return -torch.cdist(queries, prototypes).square()


def shifted_logits_gemm(queries: Tensor, prototypes: Tensor) -> Tensor:
    """Right up to a constant per query, which a softmax ignores. Cancels when features share an offset."""
    return 2 * queries @ prototypes.mT - prototypes.square().sum(-1)[..., None, :]


def logits_gemm(queries: Tensor, prototypes: Tensor) -> Tensor:
    return shifted_logits_gemm(queries, prototypes) - queries.square().sum(-1, keepdim=True)
