"""Opens text files, and reads those that hold one label or class on each line."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from lowshot.data.labels import canonical_text, match_labels, plain_spelling, typed_labels
from lowshot.errors import InputError
from lowshot.io.cells import is_number
from lowshot.io.image_names import is_image_name

LABEL_NAMES = ("label", "labels", "class", "class_name", "classes", "target", "category")
NOT_UTF8 = "is not UTF-8 text; save it as UTF-8"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, with or without a byte-order mark. Other bytes give an InputError."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise InputError(NOT_UTF8) from error
    except csv.Error as error:
        raise InputError(f"is not a table: {error}") from error


def read_json(path: Path) -> Any:
    """The content of a JSON file."""
    with open_text(path) as stream:
        try:
            return json.load(stream)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"is not JSON: {error}") from error


def plain_name(name: object) -> str:
    """The form in which names of columns and arrays are compared: `Class Name` gives `class_name`."""
    return canonical_text(str(name)).lower().replace(" ", "_")


def _read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by number, without the trailing separators that spreadsheets add."""
    with open_text(path) as stream:
        lines = {number: line.strip().rstrip(",;\t") for number, line in enumerate(stream, 1)}
    return {number: line for number, line in lines.items() if line}


def _unquoted(line: str) -> str:
    is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
    return line[1:-1].replace('""', '"') if is_quoted else line


def _has_columns(lines: list[str], separator: str) -> bool:
    """Whether lines such as `0,setosa` pair each label with something else, and are not names such as `sea lion`."""
    if len(lines) < 2 or not all(separator in line for line in lines[1:]):
        return False
    try:
        rows = list(csv.reader(lines[1:], delimiter=separator))  # The first may be a header.
    except csv.Error:
        return False
    if min(map(len, rows)) < 2:
        return False
    columns = [{row[0] for row in rows}, {row[-1] for row in rows}]
    has_values = any(all(is_number(cell) or is_image_name(cell) for cell in column) for column in columns)
    fewest, most = sorted(map(len, columns))
    has_keys = 1 < fewest < most == len(rows)
    return (has_values and has_keys) if separator == " " else (has_values or has_keys)


def read_label_lines(path: Path) -> np.ndarray:
    """Labels [rows] from a text file with one on each line, below an optional header such as `label`."""
    lines = list(_read_lines(path).values())
    if any(_has_columns(lines, separator) for separator in ",;\t| "):
        raise InputError(
            f"has more than one column, as in {lines[-1][:80]!r}; keep only the labels, in the order of the rows, "
            "or put each in quotes if it is one name"
        )
    labels = [_unquoted(line) for line in lines]
    has_header = bool(labels) and plain_name(labels[0]) in LABEL_NAMES and labels[0] not in labels[1:]
    return typed_labels(labels[1:] if has_header else labels)


def read_class_list(path: Path, labels: np.ndarray) -> np.ndarray:
    """Read a text file that names a class on each line.

    Args:
        path: the file.
        labels: the data's labels. Each line must name one of them.

    Returns:
        The classes named, sorted, and spelled as in `labels`.
    """
    classes = np.unique(labels)
    spellings = {plain_spelling(str(name)) for name in classes.tolist()}
    names: list[str] = []
    for number, line in _read_lines(path).items():
        name = _unquoted(line)
        if plain_spelling(name) in spellings:
            names.append(name)
        elif names or plain_name(name) not in LABEL_NAMES:
            raise InputError(f"line {number} names {name!r}, which is not a class in the data")
    if not names:
        raise InputError("names no class")
    return np.unique(match_labels(names, classes, from_text=True))
