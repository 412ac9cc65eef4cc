"""The methods by name, and their settings as users write them: `name:setting=value:setting=value`."""

import copy
import inspect
import os
import re
from dataclasses import asdict, dataclass, field
from importlib import import_module
from typing import Any

from lowshot.errors import InputError, about, check_choice
from lowshot.methods.baselines.attentive import Attentive
from lowshot.methods.baselines.closed_form import Prototypes, SimpleShot
from lowshot.methods.baselines.covariance_prior import CovariancePrior
from lowshot.methods.baselines.distribution_calibration import DistributionCalibration
from lowshot.methods.baselines.hallucination import Hallucination
from lowshot.methods.baselines.imagination import Imagination
from lowshot.methods.baselines.logistic import Logistic
from lowshot.methods.baselines.maml import MAML
from lowshot.methods.baselines.matching import Matching
from lowshot.methods.baselines.prototype_matching import PrototypeMatching
from lowshot.methods.baselines.siamese import Siamese
from lowshot.methods.cpaan.augmenter import CPAAN
from lowshot.methods.cpaan.hyperparameters import RECIPES, VARIANTS, CPAANRecipe
from lowshot.methods.discriminant import Discriminant
from lowshot.methods.interface import EpisodeCount, Method
from lowshot.runtime.settings import NO_DEFAULT, Setting, as_text, check_setting, check_settings, declared_settings
from lowshot.runtime.torch_state import seeded

PLUGINS_VARIABLE = "LOWSHOT_PLUGINS"
PLUGINS_GROUP = "lowshot.plugins"

_BUILT_IN: dict[str, type[Method]] = {
    "prototypes": Prototypes,
    "simpleshot": SimpleShot,
    "logistic": Logistic,
    "siamese": Siamese,
    "maml": MAML,
    "matching": Matching,
    "prototype-matching": PrototypeMatching,
    "attentive": Attentive,
    "hallucination": Hallucination,
    "imagination": Imagination,
    "distribution-calibration": DistributionCalibration,
    "covariance-prior": CovariancePrior,
    "discriminant": Discriminant,
} | dict.fromkeys(VARIANTS, CPAAN)
METHODS = dict(_BUILT_IN)

# "auto" stands for a choice that is made on the data, and "all" for every method.
_RESERVED_NAMES = ("auto", "all")


@dataclass(frozen=True)
class Choice:
    """A method and all its settings, ready to be built for some data.

    Args:
        name: a registered name, "auto", or the name of a class that is not registered.
        settings: every keyword of the method.
        requested: those that the user spelled out, with the name of the recipe.
        source: the class or instance that the user gave, if it was not given by name.
    """

    name: str
    settings: dict[str, Any]
    requested: dict[str, Any] = field(default_factory=dict, compare=False)
    source: type[Method] | Method | None = None

    @property
    def method_class(self) -> type[Method]:
        """The class that `build` makes. "auto" has none."""
        if self.source is None:
            return find_method(self.name)
        return type(self.source) if isinstance(self.source, Method) else self.source

    @property
    def min_base_classes(self) -> int:
        """How many base classes the method needs."""
        return 0 if self.name == "auto" else self.method_class.min_base_classes

    def build(self, dimensions: int, seed: int = 0) -> Method:
        """Makes the method. An instance that the user gave is copied, and stays as it is.

        Args:
            dimensions: the number of features.
            seed: for its initial weights.

        Returns:
            A method that is yet to be fitted.
        """
        if isinstance(self.source, Method):
            if self.source.dimensions != dimensions:
                raise InputError(
                    f"method {self.name!r} was built for {self.source.dimensions} features, "
                    f"but the data has {dimensions}"
                )
            method = copy.deepcopy(self.source)
        else:
            method_class = self.method_class
            with seeded(seed):
                method = method_class(dimensions, **self.settings)
        method.settings = dict(self.settings)
        method.requested = dict(self.requested or self.settings)
        return method


def register_method(name: str, method_class: type[Method]) -> None:
    """Makes a method known by name, to the classifier, to `evaluate` and to saved models.

    The commands see it too, if the module that makes this call is named in the environment variable
    `LOWSHOT_PLUGINS`, or by an installed package's entry point in the group `lowshot.plugins`.

    Args:
        name: lower-case letters, digits, "-" and "_". Registering a name of your own again replaces its class.
        method_class: a subclass of `Method`.

    Example:
        >>> class Angles(Method):
        ...     def __init__(self, dimensions: int, power: float = 0.5):
        ...         super().__init__(dimensions, cosine=True)
        ...         self.power = power
        >>> register_method("angles", Angles)
        >>> choose_method("angles:power=0.7").settings
        {'power': 0.7}
        >>> del METHODS["angles"]
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise InputError(f"a method's name must be lower-case letters, digits, '-' and '_'; got {name!r}")
    if name in _BUILT_IN or name in _RESERVED_NAMES:
        raise InputError(f"the name {name!r} is lowshot's own; choose another")
    if not _is_method_class(method_class):
        raise InputError(f"method {name!r} must be a subclass of lowshot.methods.Method, got {method_class!r}")
    METHODS[name] = method_class


def method_names() -> tuple[str, ...]:
    """Returns every name that `choose_method` takes, those of plugins included."""
    _import_plugins()
    return (*METHODS, "auto")


def find_method(name: str) -> type[Method]:
    """Finds the class of a `Choice` or of a saved model. The name is only looked up, and never imported.

    Args:
        name: a registered name, or the name of a class that a user has registered.

    Returns:
        The class.
    """
    if name not in METHODS:
        _import_plugins()
    if name in METHODS:
        return METHODS[name]
    # A model that was fitted before its class was registered bears the class's own name.
    with_that_name = {found for key, found in METHODS.items() if key not in _BUILT_IN and found.__name__ == name}
    if len(with_that_name) != 1:
        raise InputError(
            f"uses method {name!r}, which this lowshot lacks; upgrade lowshot, or if the method is your own, "
            f"call register_method first or name its module in {PLUGINS_VARIABLE}"
        )
    return with_that_name.pop()


def choose_method(spec: object, recipe: str = "default", episodes: int | None = None) -> Choice:
    """Reads what a user gave as a method.

    Args:
        spec: a name, which settings may follow, as in "cpaan:head=linear"; a subclass of `Method`; or an instance.
        recipe: CP-AAN's recipe, unless `spec` names one or is an instance.
        episodes: the setting `episodes` of a method that has it, unless `spec` gives it or is an instance.

    Returns:
        The method and all its settings, checked.
    """
    check_choice("recipe", recipe, RECIPES)
    if episodes is not None:
        episodes = check_setting("episodes", episodes, EpisodeCount)
    if isinstance(spec, Method):
        return _choice_of_instance(spec)

    source: Any = None
    given: dict[str, Any] = {}
    if _is_method_class(spec):
        source = spec
        name = _registered_name(source)
    else:
        name, given = _split_specification(spec)
    method_class = source or METHODS.get(name)

    requested: dict[str, Any] = {}
    if method_class and issubclass(method_class, CPAAN):
        recipe = requested["recipe"] = given.pop("recipe", recipe).lower()
        check_choice("recipe", recipe, RECIPES)
    declared = _declared_settings_of(name, method_class, recipe)
    if episodes is not None and "episodes" in declared:
        given.setdefault("episodes", episodes)
    with about(f"method {name!r}"):
        given = check_settings(declared, given)
        settings = {key: setting.default for key, setting in declared.items()} | given
        for key, value in settings.items():
            if value is NO_DEFAULT:
                raise InputError(f"needs the setting {key}, which has no default")
    return Choice(name, settings, requested | VARIANTS.get(name, {}) | given, source)


def spell(name: str, settings: dict[str, Any]) -> str:
    """Writes a method as `choose_method` reads it.

    Args:
        name: the method's.
        settings: its keywords.

    Returns:
        The name, followed by the settings that differ from its defaults. All do, if it is not registered.
    """
    declared = _declared_settings_of(name, METHODS.get(name), "default")
    defaults = {key: as_text(setting.default) for key, setting in declared.items()}
    changes = [f"{key}={as_text(value)}" for key, value in settings.items() if as_text(value) != defaults.get(key)]
    return ":".join([name, *changes])


def _is_method_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Method)


def _import_plugins() -> None:
    """Imports the modules that the user has named or installed, which call `register_method`."""
    # Imported here because it is slow, and lowshot's own methods never need it.
    from importlib.metadata import entry_points

    named = os.environ.get(PLUGINS_VARIABLE, "").replace(",", " ").split()
    installed = [entry.module for entry in entry_points(group=PLUGINS_GROUP)]
    for module in (*named, *installed):
        try:
            import_module(module)
        except ImportError as error:
            raise InputError(f"the plugin {module!r} cannot be imported ({error}); is it on PYTHONPATH?") from error


def _split_specification(spec: object) -> tuple[str, dict[str, Any]]:
    """Splits `name:setting=value` into a known name and the text of each setting."""
    if not isinstance(spec, str):
        check_choice("method", spec, method_names())
    name, *parts = str(spec).split(":")
    if name != "auto" and name not in METHODS:
        check_choice("method", name, method_names())
    given = {}
    for part in parts:
        key, _, text = part.partition("=")
        given[key.strip()] = text.strip()
    return name, given


def _registered_name(method_class: type[Method]) -> str:
    """The name that a class is registered under, or else its own."""
    if method_class is CPAAN:  # Its variants have the same class.
        return "cpaan"
    for name, registered in METHODS.items():
        if registered is method_class:
            return name
    name = method_class.__name__
    if name in METHODS or name in _RESERVED_NAMES:
        raise InputError(f"the class {name} has another method's name; rename it, or register it under another")
    return name


def _declared_settings_of(name: str, method_class: type[Method] | None, recipe: str) -> dict[str, Setting]:
    """The type and default of each of a method's settings. CP-AAN's defaults are its recipe's and its variant's."""
    if method_class is None:
        return {}
    # The first two arguments are `self` and `dimensions`.
    declared = declared_settings(method_class.__init__, skip=2)
    if issubclass(method_class, CPAAN):
        defaults = asdict(RECIPES[recipe]) | VARIANTS.get(name, {})
        for key, setting in declared_settings(CPAANRecipe).items():
            declared.setdefault(key, setting._replace(default=defaults[key]))
    return declared


def _choice_of_instance(method: Method) -> Choice:
    """The `Choice` for a method that the user built, with its constructor's arguments as the settings."""
    arguments, keywords = method.constructor_arguments
    call = inspect.signature(method.__init__).bind(*arguments, **keywords)  # type: ignore[misc]
    call.apply_defaults()
    settings = asdict(method.recipe) if isinstance(method, CPAAN) else {}
    for key, value in list(call.arguments.items())[1:]:
        is_more_keywords = call.signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD
        settings |= value if is_more_keywords else {key: value}
    return Choice(_registered_name(type(method)), settings, source=method)
