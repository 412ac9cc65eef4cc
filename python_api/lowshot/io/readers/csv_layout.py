"""Finds a text table's separator, header and first row, from its first lines. Where it is in doubt, it refuses."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

import numpy as np

from lowshot.errors import InputError
from lowshot.io.cells import counts_from, is_boolean, is_integer, is_missing, is_number, is_word
from lowshot.io.dataset import TableOptions
from lowshot.io.image_names import is_image_name
from lowshot.io.readers.columns import SAMPLE_ROWS, Column, Kind, is_identifier_name
from lowshot.io.text_files import LABEL_NAMES, NOT_UTF8, open_text, plain_name

_SEPARATORS = "\t;|,"  # The comma loses a tie, since it may be a decimal mark.
_COMMENT = "# "  # As np.savetxt starts its header.
_MAX_LINE_LENGTH = 1 << 22
_MAX_COLUMNS = 1 << 15
_MAX_SAMPLE_LENGTH = 1 << 22
# "target" is left out, since it is a common name for a class too.
_HEADER_WORDS = set(LABEL_NAMES) - {"target"}
# A first row that counts 0, 1, 2 and so on this far is a header. Above whole numbers, it must count further.
_MIN_COUNT_ABOVE_FRACTIONS = 4
_MIN_COUNT_ABOVE_INTEGERS = 8


class Record(NamedTuple):
    """A row of cells."""

    lines_above: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    """Where a text table is in its file, and what its columns hold."""

    separator: str
    skipped_lines: int  # Above the first row of data.
    cells_per_line: int  # In the first row of data, with any empty ones at its end.
    columns: list[Column]
    notes: list[str]


def split_records(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[Record]:
    """The records in some lines of text. A blank line has no cells. With `strict`, a stray quote raises csv.Error."""
    trimmed = (line.rstrip(" \n") + "\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=strict)
    lines_above = 0
    for cells in reader:
        yield Record(lines_above, cells)
        lines_above = reader.line_num


def _first_lines(path: Path) -> list[str]:
    lines = []
    length = 0
    with open_text(path) as stream:
        for line in islice(iter(lambda: stream.readline(_MAX_LINE_LENGTH), ""), SAMPLE_ROWS):
            if "\0" in line:
                raise InputError(NOT_UTF8)
            if len(line) == _MAX_LINE_LENGTH:
                raise InputError(f"has a line of more than {_MAX_LINE_LENGTH:,} characters")
            if max(len(line.split()), *map(line.count, _SEPARATORS)) > _MAX_COLUMNS:
                raise InputError(f"has more than {_MAX_COLUMNS:,} columns")
            lines.append(line)
            length += len(line)
            if length > _MAX_SAMPLE_LENGTH:
                break
    return lines


def _sample(lines: list[str], separator: str) -> list[Record]:
    records = []
    with suppress(csv.Error):  # Under the wrong separator, a long line is one huge cell.
        for record in split_records(lines, separator):
            if record.cells:
                records.append(Record(record.lines_above, [cell.strip() for cell in record.cells]))
    return records


def _choose_separator(lines: list[str]) -> str:
    """The one that leaves the most numbers and file names whole, and then gives the most rows one width."""

    def score(separator: str) -> tuple[int, int]:
        rows = [record.cells for record in _sample(lines, separator)]
        values = sum(is_number(cell) or is_image_name(cell) for row in rows for cell in row)
        return values, max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    scores = {separator: score(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    # Names hold spaces, so a space is the separator only if no other finds a value on most lines.
    values = scores[best][0]
    return " " if 2 * values < sum(bool(line.strip()) for line in lines) and score(" ")[0] > 2 * values else best


def _kind(cells: Sequence[str]) -> Kind:
    """What most of a column holds. The odd cell out is named when the rows are read."""
    present = [cell for cell in cells if not is_missing(cell)]
    numbers = [cell for cell in present if is_number(cell)]
    is_tie = bool(numbers) and 2 * len(numbers) == len(present)
    if 2 * len(numbers) > len(present) or (is_tie and is_number(cells[0])):
        return Kind.INTEGER if all(map(is_integer, numbers)) else Kind.REAL
    if 2 * sum(map(is_boolean, present)) > len(present):
        return Kind.BOOLEAN
    return Kind.TEXT if any(cells) else Kind.EMPTY


def _transposed(rows: Sequence[list[str]], width: int) -> list[list[str]]:
    return [[row[place] if place < len(row) else "" for row in rows] for place in range(width)]


def _values(cells: Sequence[str]) -> np.ndarray:
    """The cells that are plain numbers."""
    values = []
    for cell in cells:
        with suppress(ValueError):
            values.append(float(cell.replace(",", ".")))
    return np.array(values)[np.isfinite(values)]


def _is_evenly_spaced(cells: Sequence[str]) -> bool:
    steps = np.diff(_values(cells))
    return len(steps) >= 2 and steps[0] != 0 and bool(np.allclose(steps, steps[0], rtol=1e-6, atol=0))


def _could_be_names(first: list[str], rows: Sequence[list[str]], has_fractions: bool) -> bool:
    """Whether the numbers of a first row stand out from the rows below, as pandas' 0,1,2 or wavelengths do."""
    numbers = [cell for cell in first if is_number(cell)]
    values = _values(numbers)
    if counts_from(numbers, 0):
        return True
    if not rows or not len(values):
        return False
    if _is_evenly_spaced(numbers):
        return not all(map(_is_evenly_spaced, rows))
    steps = np.diff(values)
    if not ((steps > 0).all() or (steps < 0).all()):
        return False
    below = np.concatenate([_values(row) for row in rows])
    is_apart = len(below) > 0 and values.min() > below.max()
    # One or two numbers stand out by chance too often, unless they are whole and have a word beside them.
    are_whole = all(map(is_integer, numbers))
    is_telling = len(values) > 2 or (are_whole and any(map(is_word, first)))
    return (is_telling and (is_apart or (are_whole and has_fractions))) or (is_apart and len(values) == 2 < len(rows))


def _is_header(first: list[str], rows: Sequence[list[str]], options: TableOptions) -> bool | None:
    """Whether the first row names the columns of the rows below it, or None if both readings are plausible."""
    names = {plain_name(cell) for cell in first}
    if options.feature_columns is not None and names >= {plain_name(name) for name in options.feature_columns}:
        return True
    if any(map(is_image_name, first)):
        return False
    columns = _transposed(rows, len(first))
    kinds = [_kind(column) for column in columns]
    # A class comes again in its column, and a column's name does not.
    repeats = any(
        kind is Kind.TEXT and cell and cell in column for cell, kind, column in zip(first, kinds, columns, strict=True)
    )
    # This is a word where the rows below have numbers or files.
    stands_out = any(
        is_word(cell) and (kind not in (Kind.TEXT, Kind.EMPTY) or any(map(is_image_name, column)))
        for cell, kind, column in zip(first, kinds, columns, strict=True)
    )
    if repeats:
        return None if stands_out and not any(map(is_number, first)) else False
    if names & _HEADER_WORDS:
        return True
    numbers = [cell for cell in first if is_number(cell) and not is_missing(cell)]
    if not numbers:
        if not any(map(is_word, first)):
            return False
        is_above_index = first[0] == "" and kinds[0] is Kind.INTEGER and len(first) > 2 and all(first[1:])
        if stands_out or is_above_index or not rows or any(cell and is_identifier_name(cell) for cell in first):
            return True
        return None if set(kinds) <= {Kind.TEXT, Kind.EMPTY} else False

    has_fractions = Kind.REAL in kinds
    is_counted = counts_from(numbers, 0) or counts_from(numbers, 1)
    if is_counted and len(numbers) >= (_MIN_COUNT_ABOVE_FRACTIONS if has_fractions else _MIN_COUNT_ABOVE_INTEGERS):
        return True
    has_index = first[0] == "" and counts_from(numbers, 0)
    if has_index or (stands_out and len(numbers) > 2 and _is_evenly_spaced(numbers)):
        return True
    return None if stands_out or _could_be_names(first, rows, has_fractions) else False


def _count_title_rows(records: Sequence[Record]) -> int:
    """How many rows at the top are empty, or start with a word and fill too little of the table's width."""
    usual = median_high(sum(map(bool, record.cells)) for record in records if any(record.cells))
    for place, (_, cells) in enumerate(records):
        is_sparse = 2 * sum(map(bool, cells)) <= usual or len(cells) < usual - 1
        if any(cells) and not (is_sparse and is_word(cells[0])):
            return place
    return 0


def _extent(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return max((place + 1 for place, cell in enumerate(cells) if cell), default=0)


def _with_row_names(header: list[str], rows: Sequence[list[str]]) -> list[str]:
    """Add the empty cell above an index, which R leaves out, and which a space as the separator hides."""
    if not rows or not all(len(row) == len(header) + 1 and row[-1] for row in rows):
        return header
    names = [row[0] for row in rows]
    are_row_names = counts_from(names, 1) or (_kind(names) is Kind.TEXT and len(set(names)) == len(names))
    has_index = counts_from(names, 0) or (are_row_names and not any(map(is_number, header)))
    return ["", *header] if has_index else header


def _find_header(
    records: list[Record], separator: str, comment: list[str], options: TableOptions
) -> tuple[list[str] | None, int]:
    """The columns' names, if any, and the place in `records` of the first row of data."""
    start = _count_title_rows(records)
    rows = [record.cells for record in records[start + 1 :] if any(record.cells)]
    first = records[start].cells
    names = _with_row_names(first, rows)
    is_header = options.header is not False and _is_header(names, rows, options)
    if options.header is not False and not is_header and start == 0 and len(comment) == len(first):
        return comment, 0
    if options.header or is_header:
        return names, start + 1
    if is_header is None:
        raise InputError(
            f"line {records[start].lines_above + 1}, {', '.join(first[:8])[:100]!r}, could be a header or a row; "
            "say which with --header or --no-header (header=True or False in Python)"
        )
    # With no header between, a title can be told from a sparse row only if no row could start with a word.
    could_be_row = not is_number(first[0]) or (separator == " " and any(map(is_word, first)))
    return None, 0 if could_be_row or not all(any(record.cells) for record in records[:start]) else start


def find_layout(path: Path, options: TableOptions) -> Layout:
    """The layout of the table in a text file."""
    lines = _first_lines(path)
    comment_lines = 0
    while comment_lines < len(lines) and lines[comment_lines].startswith(_COMMENT):
        comment_lines += 1
    separator = _choose_separator(lines[comment_lines:])
    records = _sample(["\n"] * comment_lines + lines[comment_lines:], separator)
    if not any(any(record.cells) for record in records):
        raise InputError("has no rows of numbers")
    comments = _sample([line.removeprefix(_COMMENT) for line in lines[:comment_lines]], separator)
    header, start = _find_header(records, separator, comments[-1].cells if comments else [], options)
    rows = [record.cells for record in records[start:] if any(record.cells)]
    if not rows:
        raise InputError("has no rows of numbers")

    if header is None:
        usual_length = median_high(map(len, rows))
        width = max(_extent(row[:usual_length]) for row in rows)
    else:
        width = max(_extent(header), *(_extent(row[: len(header)]) for row in rows))
    columns = [
        Column(place, None if header is None else header[place], _kind(cells), cells)
        for place, cells in enumerate(_transposed(rows, width))
    ]
    titles = [record.cells[0] for record in records[:start]] if header is None else []
    notes = [f"Taken as a title, and not as a row: {title[:80]!r}" for title in titles]
    return Layout(separator, records[start].lines_above, len(records[start].cells), columns, notes)
