"""Coordinates in which to compare features, fitted to the base classes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lowshot.data.classes import ClassRows
from lowshot_ext import covariance

_ROWS_TO_TRUST_A_VARIANCE = 4
_MAX_FLOAT32_RATIO = 1e5
# A smaller ridge could drown in the rounding of a covariance that was summed in float32.
_MIN_QUICK_RIDGE = 1e-3


def residuals_of(data: ClassRows) -> Iterator[Tensor]:
    """Each row less its class's mean, a chunk at a time."""
    for rows, labels in data.chunks():
        yield rows - data.means.index_select(0, labels).to(rows.device)


def _first_positive(*variances: Tensor) -> Tensor:
    """The first of the variances that is not zero, or else 1. Rows may all equal their class mean, or each other."""
    return next((variance for variance in variances if variance > 0), torch.ones((), dtype=torch.float64))


def _column_variances(centre: Tensor, variances: Tensor, rows: int) -> Tensor:
    """The variance [D] by which to standardise each column, up to a common factor.

    A few rows can agree in a column by chance. Its magnitude then tells its unit better than its variance does.
    """
    # blend = mean(x^2)^w * variance^(1 - w), where w = min(1, 4 / rows)^2 falls quickly as rows are added.
    magnitudes = centre.square() + variances
    magnitude_weight = min(1, _ROWS_TO_TRUST_A_VARIANCE / rows) ** 2
    blend = magnitudes**magnitude_weight * variances ** (1 - magnitude_weight)
    # A column that is constant but for rounding gets the widest scale, so that it counts for least.
    is_constant = variances <= 1e-12 * magnitudes
    return blend.where(~is_constant, _first_positive(blend.max()))


def _centre_and_unit(data: ClassRows, standardise: bool) -> tuple[Tensor, Tensor]:
    """The mean row, and the divisor under which rows vary by 1 per dimension within a class. Both are float64."""
    means = data.means.double()
    weights = data.counts.double() / data.counts.sum()
    centre = weights @ means
    within = sum(chunk.square_().sum(0).cpu().double() for chunk in residuals_of(data)) / data.counts.sum()
    between = (means - centre).square()
    column_variances = torch.ones((), dtype=torch.float64)
    if standardise:
        column_variances = _column_variances(centre, within + weights @ between, len(data.order))
    variance = _first_positive((within / column_variances).mean(), (between / column_variances).mean())
    return centre, (variance * column_variances).sqrt()


@dataclass(frozen=True)
class _Scatter:
    """The covariances of rows that have been divided by their unit. They are the costly part of a whitened space."""

    span: Tensor  # [D, r] orthonormal axes that hold every centred row, or empty if all D dimensions are used
    within: Tensor  # [r, r], pooled over the classes
    between: Tensor  # [r, r], of the class means

    @classmethod
    def of(cls, data: ClassRows, centre: Tensor, unit: Tensor, quick: bool) -> "_Scatter":
        """Computes them from `data`. With `quick` and fewer rows than dimensions, they are kept in the rows' span."""
        means = (data.means.double() - centre) / unit
        if quick and len(data.order) < data.dimensions:
            rows = data.rows().double()
            span = torch.linalg.qr(((rows - centre) / unit).T).Q
            means = means @ span
            residuals = (rows - data.means[data.labels]) / unit @ span
            outer_products = residuals.T @ residuals
        else:
            span = torch.empty(0)
            outer_products = torch.zeros(data.dimensions, data.dimensions, dtype=torch.float64)
            for chunk in residuals_of(data):
                chunk = chunk if quick else chunk.double()
                chunk /= unit.to(chunk)
                # The op centres its rows, and a chunk that ends inside a class has a small mean.
                offset = chunk.mean(0)
                outer_products += len(chunk) * covariance(chunk).addr_(offset, offset).cpu().double()
        within = outer_products / max(len(data.order) - 1, 1)
        return cls(span, within, torch.cov(means.T).view_as(within))


class PlainSpace(nn.Module):
    """The features as they are, centred, and scaled so that they vary by 1 per dimension within a class.

    Args:
        standardise: whether each column is first divided by its own deviation, for columns in different units.
    """

    centre: Tensor
    unit: Tensor

    def __init__(self, standardise: bool = False) -> None:
        super().__init__()
        self.standardise = standardise
        self.register_buffer("centre", torch.empty(0))
        self.register_buffer("unit", torch.empty(0))

    def _cached_centre_and_unit(self, data: ClassRows) -> tuple[Tensor, Tensor]:
        key = ("centre and unit", self.standardise)
        if key not in data.statistics:
            data.statistics[key] = _centre_and_unit(data, self.standardise)
        return data.statistics[key]

    def fit(self, data: ClassRows) -> None:
        """Fits the space.

        Args:
            data: prepared rows of two classes or more.
        """
        centre, unit = self._cached_centre_and_unit(data)
        self.centre = centre.to(self.centre)
        self.unit = unit.to(self.unit)

    def forward(self, features: Tensor) -> Tensor:
        """Maps rows into the space.

        Args:
            features: prepared rows [..., D].

        Returns:
            Points [..., D].
        """
        return (features - self.centre) / self.unit

    def inverse(self, points: Tensor) -> Tensor:
        """Undoes `forward`.

        Args:
            points: [..., D].

        Returns:
            Prepared rows [..., D].
        """
        return points * self.unit + self.centre

    def pulled_back(self, directions: Tensor) -> Tensor:
        """Folds the space's change of axes into a linear classifier's weights, so that queries can skip it.

        Args:
            directions: [C, D], in this space.

        Returns:
            [C, D], whose product with `(features - centre) / unit` is that of `directions` with the points.
        """
        return directions

    def prototypes(self, means: Tensor, counts: Tensor) -> Tensor:
        """Estimates each class's true centre from the mean of its points.

        Args:
            means: [..., D], the mean of each class's points.
            counts: [...], how many points that is.

        Returns:
            Points [..., D].
        """
        return means


class WhitenedSpace(PlainSpace):
    """Axes along which classes vary about equally within themselves, with a Gaussian prior on their centres.

    Below, W is the within-class covariance, and r its mean eigenvalue.

    Args:
        ridge: W gets so many r added to it.
        mix: the prior's covariance is that of the class means, plus `mix` W.
        floor: it also gets `floor` r, for the directions that so few means cannot span.
        standardise: as in `PlainSpace`.
        quick: whether to use float32 where it will do, and to work in the rows' span when they are fewer than their
            dimensions. That keeps every distance and angle, but may turn the axes.
    """

    span: Tensor  # [D, r], or empty. Outside it the data has no variance, so all directions there are alike.
    basis: Tensor  # [r, r], from coordinates in the span to the space's axes
    spread: Tensor  # [r], the prior's variance along each axis, as a multiple of the within-class one
    outside_scale: Tensor  # what `basis` amounts to outside the span

    def __init__(
        self,
        ridge: float = 1.0,
        mix: float = 0.25,
        floor: float = 0.1,
        standardise: bool = False,
        quick: bool = False,
    ) -> None:
        super().__init__(standardise)
        self.ridge = ridge
        self.mix = mix
        self.floor = floor
        self.quick = quick and ridge >= _MIN_QUICK_RIDGE
        for name in ("span", "basis", "spread", "outside_scale"):
            self.register_buffer(name, torch.empty(0))

    def _cached_scatter(self, data: ClassRows) -> _Scatter:
        key = ("scatter", self.standardise, self.quick)
        if key not in data.statistics:
            data.statistics[key] = _Scatter.of(data, *self._cached_centre_and_unit(data), self.quick)
        return data.statistics[key]

    def fit(self, data: ClassRows) -> None:
        super().fit(data)
        scatter = self._cached_scatter(data)
        # The eigenvalues span about this ratio, and float32 has digits enough only if it is modest.
        spread_ratio = (scatter.within.trace() + scatter.between.trace()) / min(self.ridge, self.floor)
        dtype = torch.float32 if self.quick and spread_ratio < _MAX_FLOAT32_RATIO else torch.float64
        within = scatter.within.to(dtype)
        identity = torch.eye(len(within), dtype=dtype)
        factor = torch.linalg.cholesky(within + self.ridge * identity).T
        whiten = torch.linalg.solve_triangular(factor, identity, upper=True)
        prior = scatter.between.to(dtype) + self.mix * within + self.floor * identity
        spread, axes = torch.linalg.eigh(whiten.T @ prior @ whiten)
        basis = whiten @ axes
        within_deviation = _first_positive((within @ basis * basis).sum() / data.dimensions).sqrt()

        self.span = scatter.span.to(self.span).contiguous()
        self.basis = (basis / within_deviation).to(self.basis).contiguous()
        self.spread = spread.to(self.spread)
        self.outside_scale = (self.ridge**-0.5 / within_deviation).to(self.outside_scale)

    def _apply_basis(self, rows: Tensor, basis: Tensor, outside_scale: Tensor) -> Tensor:
        """Multiplies the part of each row that lies in the span by `basis`, and the rest by `outside_scale`."""
        if not len(self.span):
            return rows @ basis
        span = self.span.to(rows)
        inside = rows @ span
        return outside_scale * rows + (inside @ basis - outside_scale * inside) @ span.T

    def forward(self, features: Tensor) -> Tensor:
        return self._apply_basis(super().forward(features), self.basis, self.outside_scale)

    def inverse(self, points: Tensor) -> Tensor:
        inverse_basis = torch.linalg.inv(self.basis.double()).to(self.basis)
        return super().inverse(self._apply_basis(points, inverse_basis, 1 / self.outside_scale))

    def pulled_back(self, directions: Tensor) -> Tensor:
        return self._apply_basis(directions, self.basis.T.to(directions), self.outside_scale)

    def prototypes(self, means: Tensor, counts: Tensor) -> Tensor:
        # The posterior mean along each axis is mean * spread / (spread + 1 / count).
        noise = 1 / counts[..., None]
        shrinkage = self.spread / (self.spread + noise)
        if not len(self.span):
            return means * shrinkage
        outside_spread = self.floor / self.ridge
        outside_shrinkage = outside_spread / (outside_spread + noise)
        return means * outside_shrinkage + (means @ self.span * (shrinkage - outside_shrinkage)) @ self.span.T
