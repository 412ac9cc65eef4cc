"""Writes predictions as CSV."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from lowshot.io.atomic import PathLike, atomic_write

FIRST_COLUMNS = ("item", "label", "probability")

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def as_spreadsheet_text(value: object) -> object:
    """A CSV cell, with a leading apostrophe if a spreadsheet would otherwise run it as a formula."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def _cell(value: object, is_fraction: bool) -> object:
    return f"{value:.6f}" if is_fraction and value != "" else as_spreadsheet_text(value)


def write_csv(path: PathLike | None, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes a table to a file, or prints it if `path` is None."""
    is_fraction = [name.startswith(("probability", "novelty")) for name in header]
    with atomic_write(path, ending=".csv") if path else nullcontext(sys.stdout.buffer) as stream:
        text = io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")
        try:
            writer = csv.writer(text)
            writer.writerow(header)
            for row in rows:
                writer.writerow(map(_cell, row, is_fraction))
        finally:
            text.detach()  # Otherwise the wrapper would close standard output.
