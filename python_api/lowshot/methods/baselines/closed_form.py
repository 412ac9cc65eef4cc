"""Classifiers that need no training."""

from lowshot.methods.interface import Method


class Prototypes(Method):
    """The nearest class mean (Snell et al., Prototypical Networks, 2017).

    Args:
        dimensions: the number of features.
    """

    def __init__(self, dimensions: int) -> None:
        super().__init__(dimensions)


class SimpleShot(Method):
    """Centres on the base classes, and compares with each class mean by cosine (Wang et al., 2019).

    Args:
        dimensions: the number of features.
    """

    def __init__(self, dimensions: int) -> None:
        super().__init__(dimensions, cosine=True)
