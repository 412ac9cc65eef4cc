"""Coordinates in which to compare features, fitted to the base classes."""

import torch
from torch import Tensor, nn

from lowshot.data.classes import ClassRows


def within_class_covariance(data: ClassRows) -> Tensor:
    """Pooled over classes, in float64."""
    total = torch.zeros(data.dimensions, data.dimensions, dtype=torch.float64)
    for rows, labels in data.chunks():
        residuals = (rows - data.means[labels]).double()
        total.addmm_(residuals.T, residuals)
    return total / max(len(data.order) - 1, 1)


def _or_else(*variances: Tensor) -> Tensor:
    """The first that is not zero: rows may all equal their class mean, or each other."""
    return next((variance for variance in variances if variance > 0), torch.ones((), dtype=torch.float64))


class PlainSpace(nn.Module):
    """The features as they are, centred, and scaled so that they vary by 1 per dimension within a class."""

    centre: Tensor
    unit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.empty(0))
        self.register_buffer("unit", torch.empty(0))

    def fit(self, data: ClassRows) -> None:
        means, weights = data.means.double(), data.counts.double() / data.counts.sum()
        centre = weights @ means
        within = sum((rows - data.means[labels]).double().square().sum() for rows, labels in data.chunks())
        variance = _or_else(within / data.counts.sum() / data.dimensions, (means - centre).square().mean())
        self.centre, self.unit = centre.to(self.centre), variance.sqrt().to(self.unit)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.unit

    def inverse(self, points: Tensor) -> Tensor:
        return points * self.unit + self.centre

    def prototypes(self, means: Tensor, counts: Tensor) -> Tensor:
        """The best guess at each class's centre, from the mean of `counts` of its points."""
        return means


class WhitenedSpace(PlainSpace):
    """Axes along which classes vary about equally within themselves, with a Gaussian prior on their centres.

    The within-class covariance W gets `ridge` times its own mean eigenvalue r. The prior's covariance is that
    of the base means, plus `mix` W + `floor` r for the directions that so few means cannot span.
    """

    basis: Tensor
    spread: Tensor  # the prior's variance along each axis, as a multiple of the within-class one

    def __init__(self, ridge: float = 1.0, mix: float = 0.25, floor: float = 0.1) -> None:
        super().__init__()
        self.ridge, self.mix, self.floor = ridge, mix, floor
        self.register_buffer("basis", torch.empty(0))
        self.register_buffer("spread", torch.empty(0))

    def fit(self, data: ClassRows) -> None:
        super().fit(data)
        unit, identity = self.unit.item(), torch.eye(data.dimensions, dtype=torch.float64)
        within = within_class_covariance(data) / unit**2
        between = torch.cov(data.means.double().T / unit).view_as(within)
        factor = torch.linalg.cholesky(within + self.ridge * identity).T
        whiten = torch.linalg.solve_triangular(factor, identity, upper=True)
        spread, axes = torch.linalg.eigh(whiten.T @ (between + self.mix * within + self.floor * identity) @ whiten)
        basis = whiten @ axes
        basis /= _or_else((within @ basis * basis).sum(0).mean()).sqrt()
        self.basis, self.spread = basis.to(self.basis).contiguous(), spread.to(self.spread)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) @ self.basis

    def inverse(self, points: Tensor) -> Tensor:
        return super().inverse(torch.linalg.solve(self.basis, points, left=False))

    def prototypes(self, means: Tensor, counts: Tensor) -> Tensor:
        return means * self.spread / (self.spread + 1 / counts[..., None])
