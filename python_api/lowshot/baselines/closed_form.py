"""Classifiers that need no training."""

from lowshot.data.spaces import WhitenedSpace
from lowshot.method import Method


class Prototypes(Method):
    """The nearest class mean (Snell et al., Prototypical Networks, 2017)."""

    def __init__(self, dimensions: int) -> None:
        super().__init__(dimensions)


class CovariancePrior(Method):
    """Whitens by the base classes' covariance, shrinks each mean towards theirs, and compares by cosine."""

    least_base_classes = 2

    def __init__(self, dimensions: int) -> None:
        super().__init__(dimensions, WhitenedSpace(), cosine=True)
