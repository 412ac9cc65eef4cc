"""The methods by name."""

from typing import Any

from lowshot.baselines.closed_form import CovariancePrior, Prototypes
from lowshot.cpaan.method import CPAAN
from lowshot.method import Method, seeded

METHODS: dict[str, Any] = {"cpaan": CPAAN, "prototypes": Prototypes, "covariance-prior": CovariancePrior}
METHOD_NAMES = ("auto", *METHODS)


def build_method(name: str, dimensions: int, settings: dict[str, Any], seed: int = 0) -> Method:
    with seeded(seed):
        return METHODS[name](dimensions, **settings)
