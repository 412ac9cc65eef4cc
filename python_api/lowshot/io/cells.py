"""Tells what a cell of a text table holds."""

import re
from collections.abc import Sequence

from lowshot.io.image_names import is_image_name

_INTEGER = re.compile(r"[+-]?\d+")
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.IGNORECASE)
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "missing", "?", "-", "--", "."}


def is_integer(cell: str) -> bool:
    """Whether a cell is a whole number, written with no decimal mark."""
    return _INTEGER.fullmatch(cell.strip()) is not None


def is_number(cell: str) -> bool:
    """Whether a cell is meant as a number, whatever its points and commas mean."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_fraction(cell: str) -> bool:
    """Whether a cell is a number that is not whole. `7.0` is whole."""
    try:
        return float(cell.replace(",", ".")) % 1 > 0
    except ValueError:
        return False


def is_boolean(cell: str) -> bool:
    """Whether a cell is true or false, in any letter case."""
    return cell.strip().lower() in ("true", "false")


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or is a usual mark for a missing number. As a label, such a mark is a name."""
    return cell.strip().lower() in _MISSING


def is_word(cell: str) -> bool:
    """Whether a cell is text that could name a column."""
    return not (is_missing(cell) or is_number(cell) or is_boolean(cell) or is_image_name(cell))


def are_sentences(cells: Sequence[str]) -> bool:
    """Whether most cells differ, and have several words."""
    return 2 * len({cell for cell in cells if len(cell.split()) > 2}) > len(cells)


def counts_from(cells: Sequence[str], start: int) -> bool:
    """Whether there are cells, and they read `start`, `start + 1` and so on."""
    return bool(cells) and list(cells) == [str(start + place) for place in range(len(cells))]
