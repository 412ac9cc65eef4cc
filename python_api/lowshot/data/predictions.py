"""Writes predictions as CSV."""

import csv
import io
import re
from collections.abc import Iterable

from lowshot.data.atomic import PathLike, atomic_write

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def _as_text(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def write_predictions(
    path: PathLike, items: Iterable[object], labels: Iterable[object], probabilities: Iterable[float]
) -> None:
    with atomic_write(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8", newline="")
        writer = csv.writer(text)
        writer.writerow(["item", "label", "probability"])
        rows = zip(items, labels, probabilities, strict=True)
        writer.writerows((_as_text(item), _as_text(label), f"{probability:.6f}") for item, label, probability in rows)
        text.detach()
