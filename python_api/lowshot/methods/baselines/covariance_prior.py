"""The covariance prior, on which the default CP-AAN builds."""

from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method, Run
from lowshot.methods.spaces import WhitenedSpace
from lowshot.runtime.settings import Bounds, NonNegative, Positive

# For `sharpened`. The first two were chosen on held-out base classes of four feature sets.
_LOGIT_SCALE = 11.0
_MOVE_PENALTY = 300.0
_LBFGS_OPTIONS = {"maxiter": 12, "ftol": 5e-4}
_MAX_SCORES = 1 << 24
_MAX_ROWS = 50_000
_MIN_ROWS_PER_CLASS = 10


class CovariancePrior(Method):
    """Whitens by the base classes' covariance, shrinks each mean towards theirs, and compares by cosine.

    Args:
        dimensions: the number of features, D.
        ridge: how much of its mean eigenvalue is added to the within-class covariance.
        mix: how much of that covariance is added to the prior's, which is that of the base classes' means.
        floor: how much of the mean eigenvalue is added to the prior's covariance. A large one shrinks nothing.
        power: features are first raised to this power.
        unit_length: whether rows are then scaled to length 1.
        cosine: whether to compare by angle, and not by distance.
        sharpened: whether to move the base classes' prototypes a little, by cross-entropy on their many rows.
        standardise: whether each column is divided by its own deviation, for columns in different units.
    """

    base_class_buffers = ("corrections",)
    means_suffice = True  # That holds for all but the base classes, which is what episodes need.
    corrections: Tensor

    def __init__(
        self,
        dimensions: int,
        ridge: Positive = 1.0,
        mix: NonNegative = 0.25,
        floor: Positive = 0.1,
        power: Annotated[float, Bounds(above=0, at_most=2)] = 1.0,
        unit_length: bool = False,
        cosine: bool = True,
        sharpened: bool = False,
        standardise: bool = False,
    ) -> None:
        super().__init__(dimensions, WhitenedSpace(ridge, mix, floor, standardise, quick=True), cosine)
        self.power = power
        self.unit_length = unit_length
        self.sharpened = sharpened and cosine
        self.register_buffer("corrections", torch.empty(0))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        rows_per_class = min(_MAX_SCORES // len(base), _MAX_ROWS) // len(base)
        self.corrections = self.corrections.new_empty(0)
        if self.sharpened and rows_per_class >= _MIN_ROWS_PER_CLASS:
            start = self.normalised(self.space.prototypes(self.points(base.means), base.counts.to(self.device)))
            self.corrections = self._fit_corrections(start, base.first(rows_per_class))

    def _fit_corrections(self, start: Tensor, rows: ClassRows) -> Tensor:
        """The moves of the prototypes `start` that minimise: cross-entropy of `rows` + _MOVE_PENALTY * |moves|^2."""
        from scipy.optimize import minimize
        from threadpoolctl import threadpool_limits

        points = rows.mapped(lambda chunk: self.normalised(self.points(chunk)), self.device)
        labels = rows.labels.to(self.device)
        weights = (rows.counts.float().mean() / rows.counts).to(self.device)

        @torch.enable_grad()
        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            moves = torch.from_numpy(values).to(start).view_as(start).requires_grad_()
            prototypes = self.normalised(start + moves)
            # Between unit vectors, minus the squared distance is twice the product, less a constant. The op would
            # also find the points' gradient, which is not needed.
            logits = points @ (2 * _LOGIT_SCALE * prototypes).T
            cross_entropy = F.cross_entropy(logits, labels, weights, reduction="sum")
            total = (cross_entropy + _MOVE_PENALTY * moves.square().sum()) / len(start)
            (gradient,) = torch.autograd.grad(total, moves)
            return total.item(), gradient.flatten().double().numpy(force=True)

        # Between its steps, the threads of scipy's BLAS would spin on the cores that torch needs.
        with threadpool_limits(1, "blas"):
            found = minimize(loss, np.zeros(start.numel()), jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS)
        return torch.from_numpy(found.x).to(start).view_as(start)

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        centres = super().class_centres(memory, which)
        is_base = memory.is_base[which]
        if len(self.corrections) and is_base.any():
            centres[is_base] = self.normalised(centres[is_base]) + self.corrections[which[memory.is_base]]
        return centres
