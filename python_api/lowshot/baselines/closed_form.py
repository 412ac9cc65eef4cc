"""Classifiers that need no training."""

from lowshot.data.spaces import WhitenedSpace
from lowshot.method import Method


class Prototypes(Method):
    """The nearest class mean (Snell et al., Prototypical Networks, 2017)."""

    def __init__(self, dimensions: int) -> None:
        super().__init__(dimensions)


class SimpleShot(Method):
    """Centres on the base classes, and compares with each class mean by cosine (Wang et al., 2019)."""

    def __init__(self, dimensions: int) -> None:
        super().__init__(dimensions, cosine=True)


class CovariancePrior(Method):
    """Whitens by the base classes' covariance, shrinks each mean towards theirs, and compares by cosine."""

    least_base_classes = 2

    def __init__(
        self,
        dimensions: int,
        ridge: float = 1.0,
        mix: float = 0.25,
        floor: float = 0.1,
        power: float = 1.0,
        unit_length: bool = False,
        cosine: bool = True,
    ) -> None:
        super().__init__(dimensions, WhitenedSpace(ridge, mix, floor), cosine)
        self.power, self.unit_length = power, unit_length
