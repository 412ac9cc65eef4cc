"""The error for mistakes that a user can put right."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral


class InputError(ValueError):
    """Bad data, file or argument. The message is one line and names the cause."""


@contextmanager
def about(source: object) -> Iterator[None]:
    """Put the name of a file in front of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        close = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}.{hint}")


def check_integer(name: str, value: object, least: int, most: int = 2**63 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        bound = f"of at least {least}" if most == 2**63 - 1 else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {bound}, got {value!r}")
