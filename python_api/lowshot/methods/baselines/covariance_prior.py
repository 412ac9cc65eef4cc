"""The covariance prior, on which method "auto" builds."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method, Run
from lowshot.methods.spaces import WhitenedSpace
from lowshot_ext import prototype_cross_entropy

# For sharpening. The first two were chosen on held-out base classes of four feature sets.
_SCALE, _STIFFNESS, _STEPS = 11.0, 300.0, 12
_MOST_SCORES, _MOST_ROWS = 1 << 24, 50_000


class CovariancePrior(Method):
    """Whitens by the base classes' covariance, shrinks each mean towards theirs, and compares by cosine.

    `sharpened` then moves the base classes' prototypes a little, by cross-entropy on their many rows.
    """

    least_base_classes = 2
    base_class_buffers = ("corrections",)
    means_suffice = True  # for all but the base classes, which is what episodes need
    corrections: Tensor

    def __init__(
        self,
        dimensions: int,
        ridge: float = 1.0,
        mix: float = 0.25,
        floor: float = 0.1,
        power: float = 1.0,
        unit_length: bool = False,
        cosine: bool = True,
        sharpened: bool = False,
    ) -> None:
        super().__init__(dimensions, WhitenedSpace(ridge, mix, floor), cosine)
        self.power, self.unit_length, self.sharpened = power, unit_length, sharpened and cosine
        self.register_buffer("corrections", torch.empty(0))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        rows_each = min(_MOST_SCORES // len(base), _MOST_ROWS) // len(base)
        if self.sharpened and rows_each >= 10:
            start = self.normalised(self.space.prototypes(self.points(base.means), base.counts.to(self.device)))
            self.corrections = self._sharpen(start, base.first(rows_each))

    def _sharpen(self, start: Tensor, rows: ClassRows) -> Tensor:
        points, labels = self.normalised(rows.mapped(self.points, self.device)), rows.labels.to(self.device)
        weights = (rows.counts.float().mean() / rows.counts).to(self.device)[labels]

        @torch.enable_grad()
        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            moves = torch.from_numpy(values).to(start).view_as(start).requires_grad_()
            losses = prototype_cross_entropy(points, self.normalised(start + moves), labels, _SCALE, reduction="none")
            total = (losses @ weights + _STIFFNESS * moves.square().sum()) / len(start)
            return total.item(), torch.autograd.grad(total, moves)[0].flatten().double().numpy(force=True)

        found = minimize(loss, np.zeros(start.numel()), jac=True, method="L-BFGS-B", options={"maxiter": _STEPS})
        return torch.from_numpy(found.x).to(start).view_as(start)

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        centres, is_base = super().class_centres(memory, which), memory.is_base[which]
        if len(self.corrections) and is_base.any():
            centres[is_base] = self.normalised(centres[is_base]) + self.corrections[which[memory.is_base]]
        return centres
