"""Writes predictions as CSV."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import repeat

from lowshot.io.atomic import PathLike, atomic_write

FIRST_COLUMNS = ("item", "label", "probability")

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")

Guess = tuple[object, float | None]  # A label and its probability.


def as_spreadsheet_text(value: object) -> object:
    """A CSV cell, with a leading apostrophe if a spreadsheet would otherwise run it as a formula."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def _number_cell(value: float | None) -> str:
    return "" if value is None else f"{value:.6f}"


def _header(top: int) -> list[str]:
    names = list(FIRST_COLUMNS)
    for rank in range(2, top + 1):
        names += [f"label_{rank}", f"probability_{rank}"]
    return names


def write_predictions(
    path: PathLike | None,
    top: int,
    rows: Iterable[tuple[object, Sequence[Guess]]],
    novelty: Iterable[float | None] | None = None,
) -> None:
    """Write the columns item, label, probability, then label_2, probability_2 and so on.

    Args:
        path: the file to write, or None to print.
        top: how many labels each row has room for.
        rows: each item with up to `top` guesses, the likeliest first. An unreadable image has none.
        novelty: a value for each of `rows`, to write in a last column, `novelty`. None leaves a cell empty.
    """
    header = _header(top)
    has_novelty = novelty is not None
    with atomic_write(path) if path else nullcontext(sys.stdout.buffer) as stream:
        text = io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")
        try:
            writer = csv.writer(text)
            writer.writerow([*header, "novelty"] if has_novelty else header)
            scores = repeat(None) if novelty is None else novelty
            for (item, guesses), score in zip(rows, scores, strict=has_novelty):
                cells = [as_spreadsheet_text(item)]
                for label, probability in guesses:
                    cells += [as_spreadsheet_text(label), _number_cell(probability)]
                cells += [""] * (len(header) - len(cells))
                writer.writerow([*cells, _number_cell(score)] if has_novelty else cells)
        finally:
            text.detach()  # Otherwise the wrapper would close standard output.
