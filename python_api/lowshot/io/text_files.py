"""Finds the table in a text file, as people save it: any separator, a title above it, blank rows."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from lowshot.errors import InputError

LABEL_NAMES = ("label", "labels", "class", "class_name", "classes", "target", "category")
_SEPARATORS = "\t;,| "
_SAMPLE_LINES, _LONGEST_LINE = 60, 1 << 22
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf)", re.IGNORECASE)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise InputError("is not UTF-8 text; save it as UTF-8") from error
    except csv.Error as error:
        raise InputError(f"is not a table: {error}") from error


def read_json(path: Path) -> Any:
    with open_text(path) as stream:
        try:
            return json.load(stream)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"is not JSON: {error}") from error


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def _is_value(cell: str) -> bool:
    """A number, or a mark for a missing one."""
    return is_number(cell) or cell.strip().lower() in ("na", "n/a", "null", "none", "?")


def plain_name(name: object) -> str:
    return str(name).strip().lower().replace(" ", "_")


def typed_labels(cells: Sequence[str] | np.ndarray) -> np.ndarray:
    """Whole numbers where all are written as such, and otherwise text, so that `007` stays `007`."""
    names, places = np.unique(np.char.strip(np.asarray(cells, dtype=str)), return_inverse=True)
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in names):
        return names.astype(np.int64)[places]
    # As np.savetxt writes them.
    if all(re.fullmatch(r"-?\d\.\d{18}e[+-]\d\d", name) for name in names):
        return names.astype(np.float64)[places]
    return names[places]


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    skipped_lines: int  # above the first row of data
    names: list[str]  # plain names, or empty if there is no header
    first_row: list[str]


def _records(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Each record that is not blank, with the number of lines above it."""
    reader, above, records = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0, []
    with suppress(csv.Error):  # under the wrong separator, a long line is one huge cell
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((above, cells))
            above = reader.line_num
    return records


def _fit(records: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """The right separator leaves the most numbers whole, and gives the most records one width."""
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    return sum(is_number(cell) for _, cells in records for cell in cells), max(widths.values(), default=0)


def sample_records(path: Path, separators: str = _SEPARATORS) -> tuple[str, list[tuple[int, list[str]]]]:
    """The separator, and the first records."""
    with open_text(path) as stream:
        lines = list(itertools.islice(iter(lambda: stream.readline(_LONGEST_LINE), ""), _SAMPLE_LINES))
    if any("\0" in line for line in lines):
        raise InputError("is not UTF-8 text; save it as UTF-8")
    return max(((separator, _records(lines, separator)) for separator in separators), key=lambda pair: _fit(pair[1]))


def _is_header(cells: list[str]) -> bool:
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    counted = any(numbers == [str(start + i) for i in range(len(numbers))] for start in (0, 1))
    return any(plain_name(cell) in LABEL_NAMES for cell in cells) or (counted and len(numbers) > 3)


def find_layout(path: Path) -> Layout:
    """Of a table of numbers. A header names the labels, counts its columns, or stands just above the numbers."""
    separator, records = sample_records(path)
    width = Counter(len(cells) for _, cells in records[::-1]).most_common(1)[0][0] if records else 0
    header: list[str] = []
    for place, (above, cells) in enumerate(records):
        # R leaves out the header cell above its row names.
        is_wide = len(cells) in (width, width - 1) and sum(map(bool, cells)) >= min(2, width)
        named = bool(header) and _is_header(header)
        if is_wide and not named and _is_header(cells):
            header = cells
        elif named or 2 * sum(map(_is_value, cells)) >= max(1, width - 1):
            commas = separator != "," and any(
                "," in cell and is_number(cell) for _, row in records[place:] for cell in row
            )
            names = [plain_name(cell) for cell in [""] * (len(header) == len(cells) - 1) + header] if header else []
            return Layout(separator, "," if commas else ".", above, names, cells)
        else:
            header = cells if is_wide else []
    raise InputError("has no rows of numbers")


def _lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines that are not blank. Spreadsheets add quotes and trailing separators."""
    with open_text(path) as stream:
        lines = ((number, line.strip().rstrip(",;\t")) for number, line in enumerate(stream, 1))
        return [
            (number, next(csv.reader([line]))[0] if line[0] == '"' == line[-1] else line)
            for number, line in lines
            if line
        ]


def read_label_lines(path: Path) -> np.ndarray:
    lines = [line for _, line in _lines(path)]
    return typed_labels(lines[1:] if lines and plain_name(lines[0]) in LABEL_NAMES else lines)


def read_class_list(path: Path, labels: np.ndarray) -> np.ndarray:
    """The labels that a text file names, one to a line."""
    names = np.unique(labels)
    spelled = {str(name).strip(): place for place, name in enumerate(names.tolist())}
    if names.dtype.kind == "f":
        spelled |= {str(int(name)): place for place, name in enumerate(names)}
    places: set[int] = set()
    for number, line in _lines(path):
        if line in spelled:
            places.add(spelled[line])
        elif places or plain_name(line) not in LABEL_NAMES:
            raise InputError(f"line {number} names {line!r}, which is not a class in the data")
    if not places:
        raise InputError("names no class")
    return names[sorted(places)]
