"""The methods by name, and their settings as users write them: `name:setting=value:setting=value`."""

import inspect
from dataclasses import asdict
from typing import Any, NamedTuple

from lowshot.errors import InputError, about, check_choice, check_integer
from lowshot.methods.baselines.attentive import Attentive
from lowshot.methods.baselines.closed_form import Prototypes, SimpleShot
from lowshot.methods.baselines.covariance_prior import CovariancePrior
from lowshot.methods.baselines.distribution_calibration import DistributionCalibration
from lowshot.methods.baselines.hallucination import Hallucination
from lowshot.methods.baselines.imagination import Imagination
from lowshot.methods.baselines.logistic import Logistic
from lowshot.methods.baselines.matching import Matching
from lowshot.methods.baselines.prototype_matching import PrototypeMatching
from lowshot.methods.cpaan.augmenter import CPAAN
from lowshot.methods.cpaan.hyperparameters import RECIPES, VARIANTS
from lowshot.methods.interface import Method
from lowshot.runtime.torch_state import seeded

METHODS: dict[str, Any] = {
    "prototypes": Prototypes,
    "simpleshot": SimpleShot,
    "logistic": Logistic,
    "matching": Matching,
    "prototype-matching": PrototypeMatching,
    "attentive": Attentive,
    "hallucination": Hallucination,
    "imagination": Imagination,
    "distribution-calibration": DistributionCalibration,
    "covariance-prior": CovariancePrior,
} | dict.fromkeys(VARIANTS, CPAAN)
METHOD_NAMES = (*METHODS, "auto")

_WORDS = {"sampling": ("soft", "hard", "uniform"), "head": ("prototype", "linear")}
_MAY_BE_ZERO = {"episodes", "mixture_components", "halvings", "cycle_weight", "covariance_weight", "mix"}
_MOST = {"episodes": 10_000_000, "power": 2}
_MOST_OTHERWISE = 10_000


class Choice(NamedTuple):
    """A method and all its settings."""

    name: str
    settings: dict[str, Any]


def _defaults(name: str, recipe: str) -> dict[str, Any]:
    if name in VARIANTS:
        return asdict(RECIPES[recipe]) | VARIANTS[name]
    keywords = [] if name == "auto" else list(inspect.signature(METHODS[name]).parameters.values())[1:]
    return {keyword.name: keyword.default for keyword in keywords}


def _parse(key: str, text: str, default: object) -> object:
    if isinstance(default, (str, bool)):
        check_choice(key, text, _WORDS.get(key, ("true", "false")))
        return text if isinstance(default, str) else text == "true"
    most, kind = _MOST.get(key, _MOST_OTHERWISE), int if isinstance(default, int) else float
    try:
        value = kind(text)
    except ValueError:
        value = -1
    if not (0 < value <= most or (value == 0 and key in _MAY_BE_ZERO)):
        noun, least = "a whole number" if kind is int else "a number", "from 0" if key in _MAY_BE_ZERO else "above 0"
        raise InputError(f"{key} must be {noun} {least} up to {most:,}, got {text!r}")
    return value


def choose_method(spec: object, recipe: str = "default", episodes: int | None = None) -> Choice:
    """Settings in `spec` win over `recipe` and `episodes`, which apply to the methods that have them."""
    name, *parts = spec.split(":") if isinstance(spec, str) else [spec]
    check_choice("method", name, METHOD_NAMES)
    assert isinstance(name, str)
    given = {key.strip(): text.strip().lower() for key, _, text in (str(part).partition("=") for part in parts)}
    recipe = given.pop("recipe", recipe) if name in VARIANTS else recipe
    check_choice("recipe", recipe, RECIPES)
    settings = _defaults(name, recipe)
    if episodes is not None:
        check_integer("episodes", episodes, 0)
        given = {"episodes": str(episodes)} | given if "episodes" in settings else given
    with about(f"method {name!r}"):
        for key, text in given.items():
            if not settings:
                raise InputError(f"has no settings, got {key!r}")
            check_choice("a setting", key, settings)
            settings[key] = _parse(key, text, settings[key])
    return Choice(name, settings)


def build_method(name: str, dimensions: int, settings: dict[str, Any], seed: int = 0) -> Method:
    with seeded(seed):
        method = METHODS[name](dimensions, **settings)
    method.settings = settings
    return method


def spell(name: str, settings: dict[str, Any]) -> str:
    """The shortest text that `choose_method` reads as this method."""
    defaults = _defaults(name, "default")
    return ":".join([name, *(f"{key}={value}".lower() for key, value in settings.items() if value != defaults[key])])
