"""The error for mistakes that a user can put right."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral

_MAX_INTEGER = 2**63 - 1
MAX_SEED = 2**32 - 1  # scikit-learn takes no larger one.


class InputError(ValueError):
    """Bad data, file or argument. The message is one line and names the cause."""


class InputTypeError(InputError, TypeError):
    """Where scikit-learn's users expect a TypeError."""


@contextmanager
def about(source: object) -> Iterator[None]:
    """Put the name of a file in front of any InputError. None adds nothing."""
    try:
        yield
    except InputError as error:
        if source is None:
            raise
        raise InputError(f"{source}: {error}") from error


@contextmanager
def images_extra() -> Iterator[None]:
    """Around the import of a package that only images need."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"images need {error.name}; run `pip install '.[images]'` in the lowshot checkout") from error


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuses an argument that is not one of some words, and suggests the nearest."""
    if not isinstance(value, str) or value not in choices:
        close = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}.{hint}")


def check_integer(name: str, value: object, minimum: int, maximum: int = _MAX_INTEGER) -> None:
    """Refuses an argument that is not a whole number within bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        bounds = f"of at least {minimum}" if maximum == _MAX_INTEGER else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be a whole number {bounds}, got {value!r}")
