"""The base class of every low-shot method, and the steps that a subclass may override."""

import copy
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.data.labels import MAX_CLASSES
from lowshot.errors import InputError
from lowshot.io.atomic import PathLike
from lowshot.methods.spaces import PlainSpace
from lowshot.runtime.settings import Bounds
from lowshot_ext import prototype_logits

EpisodeCount = Annotated[int, Bounds(at_least=0, at_most=10_000_000)]

# A method that keeps rows shares this many among the base classes, within limits for each class.
_KEPT_ROWS = 16_384
_MIN_KEPT_PER_CLASS = 32
_MAX_KEPT_PER_CLASS = 256
# The steps from features to scores. A class that overrides one cannot inherit `means_suffice`.
_SCORING_STEPS = ("prepare", "prepared", "points", "normalised", "class_centres", "update", "scores", "forward")


@dataclass(frozen=True)
class Run:
    """How to train. Only the seed changes the result.

    Args:
        seed: for every random number that training draws.
        verbose: whether to show progress on standard error.
        checkpoint: a file to save training to and resume it from, for a method that can.
    """

    seed: int = 0
    verbose: bool = False
    checkpoint: PathLike | None = None


def signed_power(values: Tensor, power: float) -> Tensor:
    """Tukey's transform, extended to negative values.

    Args:
        values: of any shape.
        power: above 0.

    Returns:
        `sign(values) * abs(values) ** power`.
    """
    if power == 1:
        return values
    # Features after a ReLU are full of zeros, whose logarithm takes a path ten times as slow.
    sizes = values.abs().clamp_min_(torch.finfo(values.dtype).tiny)
    # torch's `pow` is several times slower than this.
    return sizes.log_().mul_(power - 1).exp_().mul_(values)


def inherits_steps(method_class: type, parent: type, *steps: str) -> bool:
    """Whether a class does all these steps as `parent` does, with no override of its own."""
    return all(getattr(method_class, step) is getattr(parent, step, None) for step in steps)


class Method(nn.Module):
    """Learns what carries over from the base classes, then scores features against any set of classes.

    As it stands it is the nearest class mean. A subclass overrides the steps in which it differs, and its overrides
    count in the classifier and in every protocol. The library calls, always without gradients:

    1. `fit`, once, with the base classes.
    2. `update`, whenever the classes change: after `fit`, when classes are added or removed, and for each episode.
    3. `forward`, for queries. It is `scores(points(prepare(features)))`.

    A subclass's constructor takes `dimensions` first. Its other keywords are its settings, which users give as
    `name:keyword=value`, and which are checked against their annotations. A saved model holds the settings and the
    state dict, so keep all that is learned in parameters and buffers. A buffer may start empty and change its shape.

    Args:
        dimensions: the number of features, D.
        space: the coordinates in which to compare features, an affine map of them. The default centres and scales them.
        cosine: whether to compare by angle, and not by distance.

    Attributes:
        min_base_classes: how many base classes `fit` needs.
        learns_from_all_classes: whether the classifier gives `fit` every class, and not just the base classes.
        max_classes: the most classes that the method takes.
        keeps_rows: whether `update` needs rows of each class, and not just its mean.
        trains: whether `fit` runs gradient steps. If not, it is taken as cheap, and may be run many times.
        means_suffice: whether a new class's score is just minus the squared distance to `prototypes_of` its points,
            which lets thousands of episodes run as one batch. It turns False in a subclass that overrides a step of
            scoring, unless that subclass sets it too.
        base_class_buffers: the names of the buffers that have a row for each base class, in order.
        power: the power that `prepare` raises features to.
        unit_length: whether `prepare` then scales each row to length 1.
        prototypes: [classes, D], as `update` leaves them.
        history: the losses in training, [episodes, terms]. `loss_names` names the terms.
        settings: the keywords that build this method again.
        requested: those that the user spelled out, with the name of the recipe.

    Example:
        >>> import numpy as np
        >>> from lowshot.methods import ClassMemory, ClassRows, Method, Run
        >>> class Manhattan(Method):
        ...     def scores(self, points):
        ...         return -torch.cdist(points, self.prototypes, p=1)
        >>> features = np.array([[0, 0], [0, 1], [5, 5], [5, 6]], dtype=np.float32)
        >>> rows = ClassRows.group(features, np.array([0, 0, 1, 1]), 2)
        >>> everything = torch.tensor([True, True])
        >>> method = Manhattan(dimensions=2)
        >>> method.fit(rows, Run())
        >>> method.update(ClassMemory.empty(2, is_base=everything).grown(rows, 0), changed=everything)
        >>> method(torch.tensor([[4.0, 4.0], [1.0, 0.0]])).argmax(1).tolist()
        [1, 0]
    """

    min_base_classes: ClassVar[int] = 0
    learns_from_all_classes: ClassVar[bool] = False
    max_classes = MAX_CLASSES
    keeps_rows = False
    trains: ClassVar[bool] = False
    means_suffice: ClassVar[bool] = True
    base_class_buffers: ClassVar[tuple[str, ...]] = ()
    loss_names: tuple[str, ...] = ("loss",)
    power = 1.0
    unit_length = False

    prototypes: Tensor
    history: Tensor
    constructor_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # `means_suffice` holds only for the scoring steps of the class that set it.
        declaring_class = next(parent for parent in cls.__mro__ if "means_suffice" in vars(parent))
        if not inherits_steps(cls, declaring_class, *_SCORING_STEPS):
            cls.means_suffice = False

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        # Kept so that the settings of a method that a user built can be shown and saved.
        method = super().__new__(cls)
        method.constructor_arguments = (arguments, keywords)
        return method

    def __init__(self, dimensions: int, space: PlainSpace | None = None, cosine: bool = False) -> None:
        super().__init__()
        self.dimensions = dimensions
        self.space = space or PlainSpace()
        self.cosine = cosine
        self.settings: dict[str, Any] = {}
        self.requested: dict[str, Any] = {}
        self.register_buffer("prototypes", torch.empty(0, dimensions))
        self.register_buffer("history", torch.empty(0))

    @property
    def device(self) -> torch.device:
        """Where the method's tensors are. A `ClassMemory` and `ClassRows` are always on the CPU."""
        return self.prototypes.device

    def fit(self, base: ClassRows, run: Run) -> None:
        """Learns from the base classes. An override calls this first, and trains under `torch.enable_grad()`.

        Args:
            base: their prepared rows, shuffled within each class. `base.rows()` is [rows, D] and `base.labels` [rows].
                With fewer than two base classes, it is all classes.
            run: the seed, and how to show progress.
        """
        self.space.fit(base)

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        """Takes in the classes to choose among. An override must replace tensors, and never write into them.

        Args:
            memory: every class's prepared `means` [classes, D], `counts` and `is_base`, and if `keeps_rows`, its
                `examples`. In an episode these are the episode's classes, and `memory.teacher` has the base classes.
            changed: [classes], true for those that are new or have other rows than at the last call.
                If all are true, nothing of the last call holds, and there may be fewer classes than before.
        """
        self.replace_prototypes(changed, self.normalised(self.class_centres(memory, changed)))

    def replace_prototypes(self, changed: Tensor, new: Tensor) -> None:
        """Sets some rows of `prototypes`, for an `update` in which classes do not affect each other.

        Args:
            changed: [classes], as `update` got it.
            new: [changed classes, D].
        """
        if changed.all():
            self.prototypes = new
            return
        prototypes = F.pad(self.prototypes, (0, 0, 0, len(changed) - len(self.prototypes)))
        prototypes[changed] = new
        self.prototypes = prototypes

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        """Estimates where classes lie, for `update`. By default it is the point of each class's mean.

        Args:
            memory: as for `update`.
            which: [classes], true for the classes wanted.

        Returns:
            Points [classes wanted, D].
        """
        return self.space.prototypes(self.points(memory.means[which]), memory.counts[which].to(self.device))

    def forward(self, features: Tensor) -> Tensor:
        """Scores queries. A row's scores must not depend on the other rows.

        Args:
            features: [rows, D], as the user gave them, in float32.

        Returns:
            [rows, classes], higher for likelier classes.
        """
        return self.scores(self.points(self.prepare(features)))

    def prepare(self, features: Tensor) -> Tensor:
        """Transforms each row before anything is computed from it, class means included.

        It runs before `fit` too, so it cannot use what is learned there.

        Args:
            features: [rows, D], on any device.

        Returns:
            Prepared features [rows, D].
        """
        features = signed_power(features, self.power)
        return F.normalize(features, dim=-1, eps=1e-20) if self.unit_length else features

    def points(self, prepared: Tensor) -> Tensor:
        """Maps rows or class means into the method's space, by what `fit` learned.

        Args:
            prepared: prepared features [..., D], on any device.

        Returns:
            Points [..., D], on the method's device.
        """
        return self.space(prepared.to(self.device))

    def scores(self, points: Tensor) -> Tensor:
        """Compares queries with the classes of the last `update`.

        Args:
            points: [rows, D], from `points`.

        Returns:
            Logits [rows, classes], up to a temperature, which the classifier fits.
        """
        return prototype_logits(self.normalised(points), self.prototypes)

    def normalised(self, points: Tensor) -> Tensor:
        """Puts points in the form in which they are compared.

        Args:
            points: [..., D].

        Returns:
            Their directions if the method compares by cosine, and otherwise the points themselves.
        """
        return F.normalize(points, dim=-1) if self.cosine else points

    def prototypes_of(self, support: Tensor) -> Tensor:
        """Does `update`'s work for many episodes at once, where `means_suffice`.

        It is only a shortcut, so an override must agree with `update`. To change a method, override that.

        Args:
            support: points [..., shots, D].

        Returns:
            Prototypes [..., D].
        """
        shots = torch.tensor(support.shape[-2], device=support.device)
        return self.normalised(self.space.prototypes(support.mean(-2), shots))

    def linear_form(self) -> tuple[Tensor, Tensor] | None:
        """Gives a linear classifier that ranks the classes as `scores` does, if there is one.

        A classifier predicts by it, and so can be exported without the method's space.

        Returns:
            Float64 weights [classes, D] and biases [classes] for points; or None.
        """
        is_standard = inherits_steps(type(self), Method, "normalised", "scores")
        return self._prototypes_as_linear_form() if is_standard else None

    def _prototypes_as_linear_form(self) -> tuple[Tensor, Tensor] | None:
        # Minus the squared distance is 2 point . prototype - |prototype|^2, less a term that all classes share.
        prototypes = self.prototypes.double()
        if not self.cosine:
            return 2 * prototypes, -prototypes.square().sum(1)
        is_unit_or_zero = torch.allclose(F.normalize(prototypes, dim=1), prototypes, atol=1e-4)
        return (prototypes, prototypes.new_zeros(len(prototypes))) if is_unit_or_zero else None

    def prepared(self, data: ClassRows) -> ClassRows:
        """Arranges for rows to pass through `prepare` as they are read.

        Args:
            data: rows as the user gave them.

        Returns:
            The same selection. It is `data` itself, with the means that it has cached, if `prepare` changes nothing.
        """
        changes_nothing = type(self).prepare is Method.prepare and self.power == 1 and not self.unit_length
        return data if changes_nothing else replace(data, transform=self.prepare)

    def examples_per_class(self, memory: ClassMemory) -> int:
        """Says how many rows of each class to keep for `update`.

        Args:
            memory: the classes so far.

        Returns:
            0 unless `keeps_rows`; then from 32 to 256, and fewer the more base classes there are.
        """
        if not self.keeps_rows:
            return 0
        rows_per_base_class = _KEPT_ROWS // max(1, int(memory.is_base.sum()))
        return min(_MAX_KEPT_PER_CLASS, max(_MIN_KEPT_PER_CLASS, rows_per_base_class))

    def check_class_count(self, count: int) -> None:
        """Raises an InputError if there are more classes than `max_classes`.

        Args:
            count: the number of classes.
        """
        if count > self.max_classes:
            raise InputError(f"this method takes up to {self.max_classes:,} classes, not {count:,}; use method 'auto'")

    def updated(self, memory: ClassMemory, changed: Tensor | None = None) -> Self:
        """Does `update` on a copy, and leaves this method as it is.

        Args:
            memory: as for `update`.
            changed: as for `update`; by default all classes.

        Returns:
            The copy.
        """
        self.check_class_count(len(memory.counts))
        method = self.copy()
        with torch.no_grad():
            method.update(memory, torch.ones_like(memory.is_base) if changed is None else changed)
        return method

    def renumbered(self, numbers: Tensor, is_base: Tensor) -> Self:
        """Follows a change in the classes' numbers. The result needs an `update`.

        Args:
            numbers: [classes], each one's new number, or -1 if it is dropped.
            is_base: bool [classes], under the old numbers.

        Returns:
            A copy, whose `base_class_buffers` are in the new order.
        """
        # For each base class that stays, by its new number: its row in the buffers.
        old_row = {number: place for place, number in enumerate(numbers[is_base].tolist()) if number >= 0}
        sources = [old_row[number] for number in sorted(old_row)]
        method = self.copy()
        for name in self.base_class_buffers:
            if len(buffer := getattr(self, name)):
                setattr(method, name, buffer[sources])
        return method

    def copy(self) -> Self:
        """Returns a copy to `update` apart from this one. It shares the tensors, which `update` never writes into."""
        shared = {id(tensor): tensor for tensor in (*self.buffers(), *self.parameters())}
        return copy.deepcopy(self, shared)
