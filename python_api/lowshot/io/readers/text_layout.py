"""Finds the header and the columns among the first rows of a text table. Where it is in doubt, it refuses."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import median_high

import numpy as np

from lowshot.errors import InputError
from lowshot.io.cells import (
    are_sentences,
    counts_from,
    is_boolean,
    is_fraction,
    is_integer,
    is_missing,
    is_number,
    is_word,
)
from lowshot.io.dataset import TableOptions
from lowshot.io.image_names import is_image_name
from lowshot.io.readers.columns import Column, Kind, is_identifier_name
from lowshot.io.readers.roles import EMBED_TEXT_FIRST
from lowshot.io.text_files import LABEL_NAMES, plain_name

# "target" is left out, since it is a common name for a class too.
_HEADER_WORDS = set(LABEL_NAMES) - {"target"}
# A first row that counts 0, 1, 2 and so on this far is a header. Above whole numbers, it must count further.
_MIN_COUNT_ABOVE_FRACTIONS = 4
_MIN_COUNT_ABOVE_INTEGERS = 8

Cells = list[str]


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


def _transposed(rows: Sequence[Cells], width: int) -> list[Cells]:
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


def _could_be_names(first: Cells, numbers: Cells, rows: Sequence[Cells]) -> bool:
    """Whether the numbers of a first row stand out from the rows below, as wavelengths and codes of genes do."""
    if counts_from(numbers, 0):
        return True
    values = _values(numbers)
    below = _values([cell for row in rows for cell in row])
    if not len(values) or not len(below):
        return False
    if _is_evenly_spaced(numbers):
        return not all(map(_is_evenly_spaced, rows))
    # Names differ from each other. One or two numbers stand out by chance too often, unless a word is beside them.
    are_whole = all(map(is_integer, numbers))
    if are_whole and len(set(numbers)) == len(numbers) and (len(numbers) > 2 or any(map(is_word, first))):
        fractions = [sum(map(is_fraction, row)) for row in rows]
        if 2 * median_high(fractions) >= len(numbers):
            return True
    is_above = values.min() > below.max() and len(rows) > 2 and len(values) > 1
    return bool(is_above or (values.min() > 10 * np.abs(below).max() and (are_whole or len(values) > 2)))


def _is_header(first: Cells, rows: Sequence[Cells], options: TableOptions) -> bool | None:
    """Whether the first row names the columns of the rows below it, or None if both readings are plausible."""
    names = {plain_name(cell) for cell in first}
    if options.feature_columns is not None and names >= {plain_name(name) for name in options.feature_columns}:
        return True
    if is_word(str(options.label_column or "")) and plain_name(options.label_column) in names:
        return True
    if any(map(is_image_name, first)):
        return False
    columns = _transposed(rows, len(first))
    named = list(zip(first, columns, strict=True))
    # A class comes again in its column, and a column's name does not.
    repeats = any(cell and cell in column and _kind(column) is Kind.TEXT for cell, column in named)
    if names & _HEADER_WORDS and not repeats:
        return True
    kinds = list(map(_kind, columns))
    # This is a word where the rows below have numbers or files.
    stands_out = any(
        is_word(cell) and (kind not in (Kind.TEXT, Kind.EMPTY) or any(map(is_image_name, column)))
        for (cell, column), kind in zip(named, kinds, strict=True)
    )
    numbers = [cell for cell in first if is_number(cell) and not is_missing(cell)]
    if repeats and not names & set(LABEL_NAMES):
        return None if stands_out and not numbers else False
    if not numbers:
        if not any(map(is_word, first)):
            return False
        is_above_index = first[0] == "" and kinds[0] is Kind.INTEGER and len(first) > 2 and all(first[1:])
        if stands_out or is_above_index or not rows or "text" in names or any(map(is_identifier_name, first)):
            return True
        return None if set(kinds) <= {Kind.TEXT, Kind.EMPTY} else False

    min_count = _MIN_COUNT_ABOVE_FRACTIONS if Kind.REAL in kinds else _MIN_COUNT_ABOVE_INTEGERS
    if (counts_from(numbers, 0) or counts_from(numbers, 1)) and len(numbers) >= min_count:
        return True
    has_index = first[0] == "" and counts_from(numbers, 0)
    if has_index or (stands_out and _is_evenly_spaced(numbers)):
        return True
    return None if stands_out or _could_be_names(first, numbers, rows) else False


def _count_title_rows(rows: Sequence[Cells]) -> int:
    """How many rows at the top are empty, or start with a word and fill too little of the table's width."""
    usual = median_high(sum(map(bool, cells)) for cells in rows if any(cells))
    for place, cells in enumerate(rows):
        is_sparse = 2 * sum(map(bool, cells)) <= usual or len(cells) < usual - 1
        if any(cells) and not (is_sparse and is_word(cells[0])):
            return place
    return 0


def _with_row_names(header: Cells, rows: Sequence[Cells]) -> Cells:
    """Add the empty cell above an index, which R leaves out, and which a space as the separator hides."""
    if not rows or not all(len(row) == len(header) + 1 and row[-1] for row in rows):
        return header
    names = [row[0] for row in rows]
    are_row_names = counts_from(names, 1) or (_kind(names) is Kind.TEXT and len(set(names)) == len(names))
    has_index = counts_from(names, 0) or (are_row_names and not any(map(is_number, header)))
    return ["", *header] if has_index else header


def find_header(
    sample: Sequence[Cells], lines: Sequence[int], comment: Cells, separator: str, options: TableOptions
) -> tuple[Cells | None, int]:
    """Find the names of the columns.

    Args:
        sample: the first rows.
        lines: the line of each.
        comment: the cells of a comment just above them, where `np.savetxt` puts its header.
        separator: what parts the cells.
        options: what the user has stated.

    Returns:
        The names, or None if there are none, and the place in `sample` of the first row of data.
    """
    start = _count_title_rows(sample)
    first = sample[start]
    rows = [cells for cells in sample[start + 1 :] if any(cells)]
    names = _with_row_names(first, rows)
    is_header = options.header is not False and _is_header(names, rows, options)
    if options.header is not False and not is_header and start == 0 and len(comment) == len(first):
        return comment, 0
    if options.header or is_header:
        return names, start + 1
    if is_header is None:
        has_sentences = any(map(are_sentences, _transposed(rows, len(first))))
        raise InputError(
            f"line {lines[start]}, {', '.join(first[:8])[:100]!r}, could be a header or a row; say which with "
            "--header or --no-header (header=True or False in Python)" + has_sentences * f". {EMBED_TEXT_FIRST}"
        )
    # With no header between, a title can be told from a sparse row only if no row could start with a word.
    could_be_row = not is_number(first[0]) or (separator == " " and any(map(is_word, first)))
    return None, 0 if could_be_row or not all(map(any, sample[:start])) else start


def describe_columns(header: Cells | None, rows: Sequence[Cells]) -> list[Column]:
    """The columns, from their names and first rows. Those at the end with neither a name nor a value are left out."""
    width = len(header) if header else median_high(map(len, rows))
    columns = [
        Column(place, header[place] if header else None, _kind(cells), cells)
        for place, cells in enumerate(_transposed(rows, width))
    ]
    while columns and columns[-1].kind is Kind.EMPTY and not columns[-1].name:
        columns.pop()
    return columns
