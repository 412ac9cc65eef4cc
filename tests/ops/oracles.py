"""The definitions, written out in float64. They share no code with lowshot_ext."""

import math

import torch
import torch.nn.functional as F


def covariance(x):
    centred = x.double() - x.double().mean(-2, keepdim=True)
    return centred.mT @ centred / x.shape[-2]


def ky_fan_norm(a, m):
    a = a.double()
    return torch.linalg.svdvals((a + a.mT) / 2)[..., :m].sum(-1)


def covariance_distance(x, y, m):
    return ky_fan_norm(covariance(x) - covariance(y), m)


def convolution_matrix(weight, stride, dilation, groups):
    """The matrix of torch's own convolution under circular padding, and its number of output positions."""
    axes = weight.dim() - 2
    stride, dilation = ((v,) * axes if isinstance(v, int) else v for v in (stride, dilation))
    reach = [(k - 1) * d for k, d in zip(weight.shape[2:], dilation, strict=True)]
    positions = [2 * (r // s) + 1 for r, s in zip(reach, stride, strict=True)]
    shape = [weight.shape[1] * groups, *(p * s for p, s in zip(positions, stride, strict=True))]
    basis = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
    basis = F.pad(basis, [amount for r in reversed(reach) for amount in (0, r)], mode="circular")
    convolve = (F.conv1d, F.conv2d, F.conv3d)[axes - 1]
    return convolve(basis, weight.double(), None, stride, 0, dilation, groups).flatten(1).T, math.prod(positions)


def orthogonality_penalty(weight, stride=1, dilation=1, groups=1, scale_free=False):
    matrix, positions = convolution_matrix(weight, stride, dilation, groups)
    inputs_read = convolution_matrix(torch.ones_like(weight), stride, dilation, groups)[0].any(0).sum().item()
    if scale_free:
        # The Gram matrix's trace sums the squared singular values, and its squares sum their fourth powers.
        gram = matrix @ matrix.T
        return 1 - gram.trace().square() / gram.square().sum() / min(len(matrix), inputs_read)
    residual = matrix @ matrix.T - torch.eye(len(matrix))
    return (residual.square().sum() - max(0, len(matrix) - inputs_read)) / positions


def self_convolution_penalty(weight):
    """For layers too wide for the explicit matrix: at stride 1, with no more filters than channels."""
    weight, taps = weight.double(), weight.shape[2:]
    lags = (F.conv1d, F.conv2d, F.conv3d)[len(taps) - 1](weight, weight, padding=[size - 1 for size in taps])
    identity = torch.zeros_like(lags)
    identity[(..., *(size - 1 for size in taps))] = torch.eye(len(weight))
    return (lags - identity).square().sum()


def class_prototypes(x, labels, classes):
    members = F.one_hot(labels.long(), classes).double().mT
    return members @ x.double() / members.sum(-1, keepdim=True).clamp(min=1)


def squared_distances(queries, prototypes):
    return (queries[..., :, None, :] - prototypes[..., None, :, :]).square().sum(-1)


def prototype_logits(queries, prototypes, scale=1.0):
    return -scale * squared_distances(queries.double(), prototypes.double())


def prototype_log_softmax(queries, prototypes, scale=1.0):
    return prototype_logits(queries, prototypes, scale).log_softmax(-1)


def prototype_cross_entropy(queries, prototypes, target, scale=1.0, reduction="mean", **options):
    logits = prototype_logits(queries, prototypes, scale)
    soft = target.is_floating_point()
    flat = target.double().expand(logits.shape).flatten(0, -2) if soft else target.expand(logits.shape[:-1]).flatten()
    loss = F.cross_entropy(logits.flatten(0, -2), flat, reduction=reduction, **options)
    return loss.view(logits.shape[:-1]) if reduction == "none" else loss


def prototype_topk(queries, prototypes, k):
    return (-prototype_logits(queries, prototypes)).topk(k, largest=False)


def covariance_distance_to(cov, y, m):
    return ky_fan_norm(cov - covariance(y), m)
