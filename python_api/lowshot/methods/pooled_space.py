"""Coordinates that are whitened by the covariance within all classes, however few rows each has."""

import torch
from torch import Tensor

from lowshot.data.arrays import ceil_div
from lowshot.data.classes import ClassRows
from lowshot.methods.spaces import PlainSpace, residuals_of

# With D features and f degrees of freedom, the ridge is `ridge * (0.9 + 0.5 D / f)` mean eigenvalues.
_RIDGE_FOR_MANY_ROWS = 0.9
_RIDGE_PER_MISSING_ROW = 0.5
_MAX_FLOAT32_CONDITION = 1e5
_ROWS_TO_MEASURE_NOISE = 128
# Where no class has two rows, this share of the variance between the rows is taken to be noise.
_NOISE_SHARE_AT_ONE_SHOT = 0.7
_MIN_UNEXPLAINED = 1e-4
# A class's weight in the centre is n / (n + min(3 noise / signal, 10)), since a noisy mean would pull it away.
_CENTRE_CAUTION = 3.0
_MAX_CENTRE_CAUTION = 10.0


class PooledSpace(PlainSpace):
    """Whitens by `I + S / lambda`, where S is the scatter of all rows about their class means.

    The result is scaled so that a new row varies about its class by 1 in each dimension, on average.

    Args:
        ridge: a multiple of the usual lambda. A larger one whitens less.
        standardise: as in `PlainSpace`.
    """

    residuals: Tensor  # [rows, D] if they are fewer than D / 2, so that nothing D x D is needed; otherwise empty
    whitening: Tensor  # [D, D]; or K [rows, rows], where the whitening is I - residuals.T @ K @ residuals
    scale: Tensor  # what whitened rows are multiplied by
    row_weight: Tensor  # what one residual r adds to the identity, as a multiple of r r.T, in the space's coordinates
    centre_weights: Tensor  # [classes], each one's share of the centre

    def __init__(self, ridge: float = 1.0, standardise: bool = False) -> None:
        super().__init__(standardise)
        self.ridge = ridge
        for name in ("residuals", "whitening", "scale", "row_weight", "centre_weights"):
            self.register_buffer(name, torch.empty(0))

    def fit(self, data: ClassRows) -> None:
        super().fit(data)
        self._fit_whitening(data)
        counts = data.counts.to(self.centre)
        self.scale = self.centre.new_ones(())
        means = self(data.means.to(self.centre))
        between = means.var(0, correction=int(len(means) > 1)).mean()
        noise = self._noise(data)
        if noise == 0:
            noise = _NOISE_SHARE_AT_ONE_SHOT * between if between > 0 else self.scale
        self.scale = noise.rsqrt()
        self.row_weight = self.row_weight * noise

        signal = (between / noise - counts.reciprocal().mean()).clamp(min=0)
        caution = (_CENTRE_CAUTION / signal).clamp(max=_MAX_CENTRE_CAUTION)
        weights = counts / (counts + caution)
        self.centre_weights = weights / weights.sum()
        self.centre = (self.centre_weights.cpu().double() @ data.means.double()).to(self.centre)

    def _scatter(self, data: ClassRows) -> tuple[Tensor, Tensor]:
        """The residuals and their Gram matrix if they are few; otherwise no residuals, and S itself."""
        key = ("pooled scatter", self.standardise)
        if key not in data.statistics:
            rows = data.where(data.counts[data.labels] > 1)
            if 2 * len(rows.order) < data.dimensions:
                residuals = (rows.rows() - data.means[rows.labels]).to(self.unit) / self.unit
                data.statistics[key] = residuals, residuals @ residuals.T
            else:
                chunks = (chunk.to(self.unit) / self.unit for chunk in residuals_of(data))
                data.statistics[key] = self.unit.new_empty(0), sum((rows.T @ rows).double() for rows in chunks)
        return data.statistics[key]

    def _fit_whitening(self, data: ClassRows) -> None:
        residuals, scatter = self._scatter(data)
        dimensions = data.dimensions
        freedom = max(len(data.order) - len(data), 1)
        ridge = self.ridge * (_RIDGE_FOR_MANY_ROWS + _RIDGE_PER_MISSING_ROW * dimensions / freedom)
        strength = ridge * scatter.trace().item() / dimensions or 1.0
        dtype = torch.float32 if dimensions / ridge < _MAX_FLOAT32_CONDITION else torch.float64
        identity = torch.eye(len(scatter), dtype=dtype, device=scatter.device)
        factor = torch.linalg.cholesky(scatter.to(dtype) / strength + identity)
        if residuals.ndim == 2:
            # With L L.T = I + G / lambda, K = inverse((L + I) L.T) / lambda gives a square root of the inverse.
            identity = torch.linalg.solve_triangular(factor + identity, identity / strength, upper=False)
        self.whitening = torch.linalg.solve_triangular(factor.T, identity, upper=True).to(self.centre).contiguous()
        self.residuals = residuals
        self.row_weight = self.centre.new_tensor(1 / strength)

    def _noise(self, data: ClassRows) -> Tensor:
        """The variance of a row that the space was not fitted to, by leaving out each class's first rows in turn."""
        is_measured = data.counts > 1
        if not is_measured.any():
            return self.centre.new_zeros(())
        rows = data.first(ceil_div(_ROWS_TO_MEASURE_NOISE, is_measured.sum()) * is_measured)
        labels = rows.labels
        counts = data.counts[labels].to(self.centre)
        residuals = self._whitened((rows.rows() - data.means[labels]).to(self.unit) / self.unit)
        squares = residuals.square().sum(1) * counts / (counts - 1)
        return (squares / self.unexplained(squares)).mean() / data.dimensions

    def unexplained(self, squares: Tensor) -> Tensor:
        """Gives one less the leverage of rows that the space was fitted to.

        Args:
            squares: [rows], each one's squared distance from its class's mean of n points, times n / (n - 1).

        Returns:
            [rows], above 0 and up to 1.
        """
        return (1 - self.row_weight * squares).clamp(min=_MIN_UNEXPLAINED)

    def _whitened(self, rows: Tensor, transposed: bool = False) -> Tensor:
        whitening = (self.whitening.T if transposed else self.whitening).to(rows)
        if self.residuals.ndim == 1:
            return rows @ whitening
        residuals = self.residuals.to(rows)
        return rows - rows @ residuals.T @ whitening @ residuals

    def forward(self, features: Tensor) -> Tensor:
        return self._whitened(super().forward(features)) * self.scale

    def pulled_back(self, directions: Tensor) -> Tensor:
        return self._whitened(directions, transposed=True) * self.scale
