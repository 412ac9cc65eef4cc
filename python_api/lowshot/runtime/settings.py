"""Checks named settings against their type annotations, whether they come as Python values or as text.

A setting is a keyword of a function, a class or a dataclass. Its annotation says what it takes:

- `bool`: True or False, or the text "true" or "false".
- `int`, `float`: a finite number. `Annotated[int, Bounds(...)]` limits it.
- `str`: any text.
- `Literal["a", "b"]`: one of those words, in any case.
- `tuple[X, ...]`: any number of X, or text in which commas or spaces part them. The word "none" stands for nothing.
- `X | None`: an X, None, or the text "none".

A keyword with no annotation takes what its default's type does. Any other type takes Python values unchecked.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from lowshot.errors import InputError, check_choice

NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """The limits of a number, for use in `Annotated`. None is no limit.

    Args:
        at_least: the smallest value allowed.
        above: a value that the number must exceed.
        at_most: the largest value allowed.
    """

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def __contains__(self, number: float) -> bool:
        too_small = self.at_least is not None and number < self.at_least
        not_above = self.above is not None and number <= self.above
        too_large = self.at_most is not None and number > self.at_most
        return not (too_small or not_above or too_large)

    def __str__(self) -> str:
        limits = {"of at least": self.at_least, "above": self.above, "up to": self.at_most}
        return " and ".join(f"{words} {limit:,}" for words, limit in limits.items() if limit is not None)


# Far above real use. It stops a slip of the finger from asking for more memory or time than any machine has.
_MAX_SETTING = 10_000
Count = Annotated[int, Bounds(at_least=1, at_most=_MAX_SETTING)]
CountOrZero = Annotated[int, Bounds(at_least=0, at_most=_MAX_SETTING)]
Positive = Annotated[float, Bounds(above=0, at_most=_MAX_SETTING)]
NonNegative = Annotated[float, Bounds(at_least=0, at_most=_MAX_SETTING)]


class Setting(NamedTuple):
    """What a keyword takes, and its default, which is `NO_DEFAULT` if it must be given."""

    annotation: Any
    default: Any


def declared_settings(owner: Callable[..., Any], skip: int = 0) -> dict[str, Setting]:
    """Reads the settings from a signature.

    Args:
        owner: a function, a class or a dataclass.
        skip: how many of its first arguments are not settings.

    Returns:
        Each keyword's annotation and default, by name, in order.
    """
    try:
        signature = inspect.signature(owner, eval_str=True)
    except NameError:  # An annotation names something that is imported only for type checkers.
        signature = inspect.signature(owner)
    settings = {}
    for keyword in list(signature.parameters.values())[skip:]:
        if keyword.kind in (keyword.VAR_POSITIONAL, keyword.VAR_KEYWORD):
            continue
        is_annotated = keyword.annotation is not keyword.empty and not isinstance(keyword.annotation, str)
        annotation = keyword.annotation if is_annotated else type(keyword.default)
        settings[keyword.name] = Setting(annotation, keyword.default)
    return settings


def check_settings(declared: Mapping[str, Setting], given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks each given setting, and converts it to its type.

    Args:
        declared: the settings that exist, from `declared_settings`.
        given: values or text, by name.

    Returns:
        The given settings alone, as Python values.

    Raises:
        InputError: naming a setting that does not exist, or one whose value is wrong.

    Example:
        >>> def train(steps: Count = 100, head: Literal["linear", "cosine"] = "linear"): ...
        >>> check_settings(declared_settings(train), {"steps": "20", "head": "Cosine"})
        {'steps': 20, 'head': 'cosine'}
    """
    checked = {}
    for name, value in given.items():
        if not declared:
            raise InputError(f"has no settings, got {name!r}")
        check_choice("a setting", name, declared)
        checked[name] = check_setting(name, value, declared[name].annotation)
    return checked


def check_setting(name: str, value: Any, annotation: Any) -> Any:
    """Checks one value, and converts it to its type.

    Args:
        name: what an error calls the setting.
        value: a Python value, or text.
        annotation: what the setting takes.

    Returns:
        The Python value.
    """
    bounds = Bounds()
    if get_origin(annotation) is Annotated:
        annotation, *extras = get_args(annotation)
        bounds = next((extra for extra in extras if isinstance(extra, Bounds)), bounds)
    origin = get_origin(annotation)
    arguments = get_args(annotation)

    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        if value is None or _is_none(value):
            return None
        (other,) = (argument for argument in arguments if argument is not NoneType)
        return check_setting(name, value, Annotated[other, bounds])
    if origin is Literal:
        return _one_of(name, value, arguments)
    if origin is tuple and arguments[1:] == (...,):
        return tuple(check_setting(f"each of {name}", item, arguments[0]) for item in _items(name, value))
    if annotation is bool:
        return _one_of(name, value, (True, False))
    if annotation in (int, float):
        return _number(name, value, annotation, bounds)
    if annotation is str and not isinstance(value, str):
        raise InputError(f"{name} must be text, got {value!r}")
    if annotation is not str and isinstance(value, str):
        raise InputError(f"{name} cannot be given as text, because it is not annotated as text, a number or a choice")
    return value


def as_text(value: Any) -> str:
    """Writes a setting's value as `check_setting` reads it.

    Args:
        value: the Python value.

    Returns:
        Its text.
    """
    if isinstance(value, (tuple, list)):
        return " ".join(map(as_text, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _is_none(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "none"


def _one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    by_text = {as_text(choice).lower(): choice for choice in choices}
    text = as_text(value).lower()
    if text not in by_text:
        check_choice(name, value, by_text)
    return by_text[text]


def _items(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    if not isinstance(value, Iterable):
        raise InputError(f"{name} must be a list, got {value!r}")
    return [item for item in value if not _is_none(item)]


def _number(name: str, value: Any, kind: type, bounds: Bounds) -> Any:
    readable = (str, Integral) if kind is int else (str, Real)
    try:
        number = kind(value) if isinstance(value, readable) and not isinstance(value, bool) else math.nan
        is_allowed = math.isfinite(number) and number in bounds
    except (ValueError, OverflowError):
        is_allowed = False
    if not is_allowed:
        wanted = f"{'a whole number' if kind is int else 'a number'} {bounds}".strip()
        raise InputError(f"{name} must be {wanted}, got {value!r}")
    return number
