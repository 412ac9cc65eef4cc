"""The linear discriminant that method "auto" uses. It treats classes of one row and of thousands in the same way.

The constants were chosen on CIFAR-100, CLINC150 and Cars. docs/accuracy.md has the results, on other data too.
"""

from typing import Annotated, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.interface import Method, Run, inherits_steps
from lowshot.methods.pooled_space import PooledSpace
from lowshot.runtime.settings import Bounds

# A class of n rows is trusted by n / (n + 20) to show where classes lie.
_ROWS_FOR_HALF_TRUST = 20
# In units of the noise, the prior's variance in every direction is 0.25 + v + v^2, where v is 3 times the noise of
# a typical mean. So a prior that rests on small classes shrinks little.
_PRIOR_FLOOR = 0.25
_PRIOR_FLOOR_PER_NOISE = 3.0
_NOISE_OF_ONE_ROW = 1.5  # Classes differ in their covariances, which makes a mean less sure.

# Sharpening is gradient descent with momentum on the cross-entropy, for each class's rows beyond the first few.
_ROWS_BEFORE_SHARPENING = 8
_SHARPENING_STEPS = 8
_STEP_SIZE = 0.35
_MOMENTUM = 0.8
_LOGIT_SCALE = 22.0
_MAX_SHARPENING_SCORES = 3 << 22
_MAX_SHARPENING_ROWS = 50_000


def _trust(counts: Tensor) -> Tensor:
    return counts / (counts + _ROWS_FOR_HALF_TRUST)


def _principal_axes(rows: Tensor) -> Tensor:
    """Orthogonal rows A with `A.T @ A == rows.T @ rows`, from the smaller of the two Gram matrices."""
    if len(rows) <= rows.shape[1]:
        return torch.linalg.eigh((rows @ rows.T).double()).eigenvectors.T.to(rows) @ rows
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    return (axes * variances.clamp(min=0).sqrt()).T.to(rows).contiguous()


class Discriminant(Method):
    """Whitens by the covariance within all classes, and compares with each class's mean.

    By cosine, each mean is first shrunk towards where the other classes lie, and large classes are then moved apart.

    Args:
        dimensions: the number of features, D.
        ridge: a multiple of the usual regularisation of the covariance, which falls as rows are added.
        power: features are first raised to this power.
        unit_length: whether rows are then scaled to length 1.
        cosine: whether to compare by angle, and not by distance.
        standardise: whether each column is divided by its own deviation, for columns in different units.
    """

    learns_from_all_classes = True
    means_suffice = True  # An episode's classes are of one size, and so have the same bias.
    space: PooledSpace
    # The prior's covariance is `lessons.T @ lessons + floor I`. A class that came after `fit` has no lesson or move.
    lessons: Tensor  # [classes, D]: each mean, times the root of its share of the trust
    axes: Tensor  # [rank, D]: the lessons' principal axes
    floor: Tensor
    moves: Tensor  # [classes, D]: what sharpening added to each prototype
    counts: Tensor  # [classes], at the last update

    def __init__(
        self,
        dimensions: int,
        ridge: Annotated[float, Bounds(at_least=1e-3)] = 1.0,
        power: Annotated[float, Bounds(above=0, at_most=2)] = 1.0,
        unit_length: bool = False,
        cosine: bool = True,
        standardise: bool = False,
    ) -> None:
        super().__init__(dimensions, PooledSpace(ridge, standardise), cosine)
        self.power = power
        self.unit_length = unit_length
        for name in ("lessons", "axes", "moves"):
            self.register_buffer(name, torch.empty(0, dimensions))
        for name in ("floor", "counts"):
            self.register_buffer(name, torch.empty(0))

    def fit(self, base: ClassRows, run: Run) -> None:
        super().fit(base, run)
        if not self.cosine:
            return
        counts = base.counts.to(self.prototypes)
        means = self.points(base.means)
        shares = _trust(counts) / _trust(counts).sum()
        self.lessons = means * shares.sqrt()[:, None]
        self.axes = _principal_axes(self.lessons)
        vagueness = _PRIOR_FLOOR_PER_NOISE * (shares / counts).sum()
        self.floor = _PRIOR_FLOOR + vagueness + vagueness.square()
        self.moves = self._sharpening_moves(self.normalised(self._shrunk(means, counts, self.lessons)), base)

    def _shrunk(self, means: Tensor, counts: Tensor, lessons: Tensor | None = None) -> Tensor:
        """The posterior means `m - noise * inverse(prior + noise I) @ m`, each under a prior without its own lesson."""
        noise = _NOISE_OF_ONE_ROW / counts[..., None]
        diagonal = self.floor + noise
        variances = self.axes.square().sum(1)

        def solved(rows: Tensor) -> Tensor:
            return (rows - (rows @ self.axes.T / (variances + diagonal)) @ self.axes) / diagonal

        solution = solved(means)
        if lessons is not None:
            # Sherman and Morrison's formula takes the lesson out. Its divisor is positive but for rounding.
            by_lesson = solved(lessons)
            least = diagonal / (diagonal + lessons.square().sum(1, keepdim=True))
            divisor = (1 - (lessons * by_lesson).sum(1, keepdim=True)).maximum(least)
            solution = solution + by_lesson * (lessons * solution).sum(1, keepdim=True) / divisor
        return means - noise * solution

    def _sharpening_moves(self, prototypes: Tensor, data: ClassRows) -> Tensor:
        moves = torch.zeros_like(prototypes)
        is_large = data.counts > _ROWS_BEFORE_SHARPENING
        class_count = max(int(is_large.sum()), 1)
        rows_per_class = min(_MAX_SHARPENING_SCORES // class_count, _MAX_SHARPENING_ROWS) // class_count
        if class_count < 2 or rows_per_class <= _ROWS_BEFORE_SHARPENING:
            return moves
        rows = data.classes(is_large).first(rows_per_class)
        points = rows.mapped(self.points, self.device)
        points /= points.norm(dim=1).mean().clamp(min=1e-20)
        labels = rows.labels.to(self.device)
        trust = _trust(data.counts[is_large] - _ROWS_BEFORE_SHARPENING).to(points)
        row_weights = (trust / rows.counts.to(points))[labels, None]

        sharpened = prototypes[is_large]
        velocity = torch.zeros_like(sharpened)
        for _ in range(_SHARPENING_STEPS):
            errors = F.linear(points, _LOGIT_SCALE * sharpened, trust.log()).softmax(1)
            errors[torch.arange(len(labels)), labels] -= 1
            gradient = errors.mul_(row_weights).T @ points
            gradient -= sharpened * (gradient * sharpened).sum(1, keepdim=True)
            velocity = _MOMENTUM * velocity - _STEP_SIZE * trust[:, None] * gradient
            sharpened = self.normalised(sharpened + velocity)
        moves[is_large] = sharpened - prototypes[is_large]
        return moves

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        self.counts = memory.counts.to(self.prototypes)
        self.prototypes = self.points(memory.means)
        if self.cosine:
            # The classes of an episode are not those that the method was fitted to.
            known = len(self.lessons) if memory.teacher is memory else 0
            padding = (0, 0, 0, len(self.counts) - known)
            shrunk = self._shrunk(self.prototypes, self.counts, F.pad(self.lessons[:known], padding))
            self.prototypes = self.normalised(self.normalised(shrunk) + F.pad(self.moves[:known], padding))

    def prototypes_of(self, support: Tensor) -> Tensor:
        means = support.mean(-2)
        return self.normalised(self._shrunk(means, means.new_tensor(support.shape[-2]))) if self.cosine else means

    def renumbered(self, numbers: Tensor, is_base: Tensor) -> Self:
        method = self.copy()
        places = numbers[: len(self.lessons)].to(self.device)
        for name in ("lessons", "moves"):
            rows = self.lessons.new_zeros(int(numbers.max()) + 1, self.dimensions)
            rows[places[places >= 0]] = getattr(self, name)[places >= 0]
            setattr(method, name, rows)
        return method

    def _noise_allowances(self) -> Tensor:
        """A mean of n rows is further from every row by D / n, on average, than its class's true centre is."""
        return torch.zeros_like(self.counts) if self.cosine else self.dimensions / self.counts

    def scores(self, points: Tensor) -> Tensor:
        if self.cosine:
            return points @ self.prototypes.T
        return super().scores(points) + self._noise_allowances()

    def linear_form(self) -> tuple[Tensor, Tensor] | None:
        if not inherits_steps(type(self), Discriminant, "normalised", "scores"):
            return None
        form = self._prototypes_as_linear_form()
        return form and (form[0], form[1] + self._noise_allowances())

    def leave_one_out(self, data: ClassRows, queries: ClassRows) -> Tensor:
        """Scores each row as if the means and the covariance had not had it. The prior and sharpening play no part.

        Leaving out a row with residual r moves its class's mean and the centre along r, and adds a multiple of r r.T
        to the metric. So every product that is needed follows from those with r.

        Args:
            data: the prepared rows that the space was fitted to.
            queries: some of those, from classes of two rows or more.

        Returns:
            [queries, classes], on the CPU.
        """
        counts = data.counts.to(self.device, torch.float64)
        labels = queries.labels.to(self.device)[:, None]
        means = self.points(data.means).double()
        points = self.points(queries.rows()).double()
        residuals = points - means[labels[:, 0]]
        squares = residuals.square().sum(1, keepdim=True)
        step = 1 / (counts[labels] - 1)
        stretch = self.space.row_weight * (1 + step) / self.space.unexplained((1 + step) * squares)

        # Seen from the new centre, the query moves by `drift` r and each mean by `shifts` r.
        drift = step * self.space.centre_weights[labels]
        is_own = labels == torch.arange(len(counts), device=self.device)
        shifts = drift - step * is_own
        points = points + drift * residuals
        query_along = (points * residuals).sum(1, keepdim=True)
        along_before = residuals @ means.T
        means_along = along_before + shifts * squares
        products = points @ means.T + shifts * query_along + stretch * query_along * means_along
        lengths = means.square().sum(1) + shifts * (along_before + means_along) + stretch * means_along.square()

        if not self.cosine:
            return (2 * products - lengths + self.dimensions / (counts - 1.0 * is_own)).cpu()
        # The mean of fewer rows is longer, which would count against the query's own class.
        surplus = is_own * self.dimensions * (step - drift).square() * (1 - 1 / counts)
        lengths = (lengths - surplus).maximum(lengths / 2).clamp(min=1e-30)
        return (products * lengths.rsqrt()).cpu()
