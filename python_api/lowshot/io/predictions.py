"""Writes predictions as CSV."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from lowshot.io.atomic import PathLike, atomic_write

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")

Guess = tuple[object, float | None]


def _as_text(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def write_predictions(path: PathLike | None, top: int, rows: Iterable[tuple[object, Sequence[Guess]]]) -> None:
    """Each row is an item and up to `top` labels with their probabilities. With no path, they are printed."""
    with atomic_write(path) if path else nullcontext(sys.stdout.buffer) as stream:
        text = io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text)
        ends = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        writer.writerow(["item", *(name + end for end in ends for name in ("label", "probability"))])
        for item, guesses in rows:
            cells = [
                cell
                for label, chance in guesses
                for cell in (_as_text(label), "" if chance is None else f"{chance:.6f}")
            ]
            writer.writerow([_as_text(item), *cells, *[""] * (2 * top - len(cells))])
        text.detach()
