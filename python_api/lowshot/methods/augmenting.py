"""What the generating methods share: fill up the small classes, then classify."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.errors import InputError
from lowshot.methods.interface import Method, inherits_steps, signed_power
from lowshot.methods.linear_head import MAX_LINEAR_CLASSES, LinearHead
from lowshot.methods.spaces import PlainSpace

Head = Literal["prototype", "linear"]

_MAX_GENERATED = 2000


class Augmenting(Method):
    """A method that generates rows for the small classes. A subclass writes `generate`, and `fit` if it learns.

    Once a model has no base classes left, its classes are no longer filled up.

    Args:
        dimensions: the number of features.
        head: what classifies the real and generated rows: the nearest "prototype", or a "linear" classifier.
        space: as for `Method`.
        cosine: as for `Method`.

    Example:
        >>> class Jitter(Augmenting):
        ...     def generate(self, memory, which, count):
        ...         for seeds in self.seed_rows(memory, which, count):
        ...             noise = torch.randn(seeds.shape, generator=torch.Generator().manual_seed(0))
        ...             yield seeds + noise.to(self.device)
        >>> import numpy as np
        >>> from lowshot import LowShotClassifier
        >>> labels = np.repeat(["cat", "dog", "yak"], [20, 20, 1])
        >>> features = np.random.default_rng(0).normal(size=(41, 8))
        >>> LowShotClassifier(Jitter).fit(features, labels).generate("yak", 5).shape
        (5, 8)
    """

    min_base_classes = 2
    keeps_rows = True

    def __init__(
        self, dimensions: int, head: Head = "prototype", space: PlainSpace | None = None, cosine: bool = False
    ) -> None:
        super().__init__(dimensions, space, cosine)
        self.set_head(head)

    def set_head(self, head: Head) -> None:
        """Chooses the final classifier, before the first `update`.

        Args:
            head: "prototype" or "linear".
        """
        self.linear = LinearHead() if head == "linear" else None
        self.max_classes = MAX_LINEAR_CLASSES if self.linear else type(self).max_classes

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        """Makes rows. A class must get the same ones whenever, and with whatever others, it is added.

        Args:
            memory: as for `update`.
            which: [classes], true for the classes wanted.
            count: how many rows each gets.

        Yields:
            Points [count, D] for each class wanted, in order.
        """
        raise NotImplementedError

    def seed_rows(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        """Repeats classes' own rows, for `generate` to start from.

        Args:
            memory: as for `generate`.
            which: as for `generate`.
            count: as for `generate`.

        Yields:
            Points [count, D] for each class wanted, in order.
        """
        examples = memory.examples.classes(which)
        for points in self.points(examples.rows()).split(examples.counts.tolist()):
            yield points[torch.arange(count) % len(points)]

    def base_classes(self, memory: ClassMemory) -> tuple[ClassRows, Tensor]:
        """Finds the base classes, for `generate` to borrow from.

        Args:
            memory: as for `generate`.

        Returns:
            Their kept rows, prepared, and the points of their means [base classes, D].
        """
        teacher = memory.teacher
        if not teacher.is_base.any():
            raise InputError("this method generates from base classes, and the model has none left")
        return teacher.examples.classes(teacher.is_base), self.points(teacher.means[teacher.is_base])

    def features(self, points: Tensor) -> Tensor:
        """Maps generated points back to features, by undoing the space and the power.

        Args:
            points: generated points [rows, D].

        Returns:
            Features [rows, D].
        """
        return signed_power(self.space.inverse(points), 1 / self.power)

    def filled_size(self, memory: ClassMemory) -> int:
        """Says how many rows to generate for a small class.

        Args:
            memory: as for `update`, with at least one base class in its `teacher`.

        Returns:
            The mean size of a base class, up to 2000. For a linear head, that is of the rows that it gets.
        """
        teacher = memory.teacher
        sizes = teacher.example_counts if self.linear else teacher.counts
        return min(_MAX_GENERATED, round(sizes[teacher.is_base].double().mean().item()))

    def class_centres(self, memory: ClassMemory, which: Tensor) -> Tensor:
        # A small class's centre is w * real mean + (1 - w) * generated mean, where w = real rows / size.
        centres = super().class_centres(memory, which)
        size = self._size_to_fill_to(memory)
        is_small = which & ~memory.is_base & (memory.counts < size)
        if is_small.any():
            generated_means = torch.stack([points.mean(0) for points in self.generate(memory, is_small, size)])
            real_weight = (memory.counts[is_small] / size)[:, None].to(self.device)
            centres[is_small[which]] = generated_means.lerp(self.points(memory.means[is_small]), real_weight)
        return centres

    def update(self, memory: ClassMemory, changed: Tensor) -> None:
        if self.linear is None:
            super().update(memory, changed)
            return
        real = memory.examples
        size = self._size_to_fill_to(memory)
        is_small = ~memory.is_base & (real.counts < size)
        generated = self.generate(memory, is_small, size) if is_small.any() else ()
        generated_labels = is_small.nonzero()[:, 0].repeat_interleave(size)
        points = torch.cat([self.points(real.rows()), *generated])
        self.linear.fit(self.normalised(points), torch.cat([real.labels, generated_labels]))

    def scores(self, points: Tensor) -> Tensor:
        return self.linear(self.normalised(points)) if self.linear else super().scores(points)

    def linear_form(self) -> tuple[Tensor, Tensor] | None:
        if not inherits_steps(type(self), Augmenting, "normalised", "scores"):
            return None
        if self.linear is None:
            return self._prototypes_as_linear_form()
        # With biases, the ranking of a cosine depends on the row's length in the method's space.
        return None if self.cosine else (self.linear.weight.double(), self.linear.bias.double())

    def _size_to_fill_to(self, memory: ClassMemory) -> int:
        """`filled_size`, or 0 if there is no base class to generate from."""
        return self.filled_size(memory) if memory.teacher.is_base.any() else 0


@torch.no_grad()
def generate_features(name: str, method: Method, memory: ClassMemory, which: Tensor, count: int) -> Tensor:
    """Generates features [classes, count, D] on the CPU, for the classes that `which` marks. Errors give `name`."""
    if not isinstance(method, Augmenting):
        raise InputError(f"method {name!r} does not generate features; 'cpaan' does")
    points = torch.stack(list(method.generate(memory, which, count)))
    return method.features(points.flatten(0, 1)).view_as(points).cpu()
