"""Reads the rows of text tables. Python's csv module defines the result, and pyarrow speeds up large plain files."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from lowshot.data.arrays import check_size
from lowshot.errors import InputError
from lowshot.io.cells import BOOLEANS
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.readers.columns import Column, Kind, Rows, Table
from lowshot.io.readers.csv_layout import Layout, Record, find_layout, split_records
from lowshot.io.readers.plain_csv import read_plain_csv
from lowshot.io.readers.request import Request
from lowshot.io.readers.tables import read_table
from lowshot.io.text_files import open_text

# A smaller file is read sooner than pyarrow is imported.
_MIN_ARROW_BYTES = 1 << 20
_BATCH_CELLS = 1 << 18
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_HAS_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?", re.IGNORECASE)


def _decimal_mark(features: Sequence[Column]) -> str:
    """A comma, if some number can mean nothing else by it. With a point, any number that has a comma is refused."""
    with_commas = [
        (cell, column)
        for column in features
        for cell in column.sample
        if "," in cell and _HAS_DECIMAL_COMMA.fullmatch(cell)
    ]
    if not with_commas:
        return "."
    if all(_COULD_BE_THOUSANDS.fullmatch(cell) for cell, _ in with_commas):
        cell, column = with_commas[0]
        readings = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        raise InputError(f"{cell!r} in column {column} could be {readings}; write the numbers in one of those ways")
    with_points = sum("." in cell for column in features for cell in column.sample)
    return "," if len(with_commas) > with_points else "."


def _parse(cell: str, decimal_mark: str) -> float | None:
    text = cell.strip().lower()
    if text in BOOLEANS:
        return BOOLEANS[text]
    if "_" in text or (decimal_mark == "," and "." in text):
        return None
    try:
        return float(text.replace(decimal_mark, "."))
    except ValueError:
        return None


def _parse_row(record: Record, row: int, features: Sequence[Column], decimal_mark: str) -> list[float]:
    cells = [record.cells[column.place] for column in features]
    joined = "\n".join(cells)
    if "_" not in joined and (decimal_mark == "." or "." not in joined):
        with suppress(ValueError):  # Most rows need no look at each cell, and this is several times quicker.
            return list(map(float, cells if decimal_mark == "." else [cell.replace(",", ".") for cell in cells]))
    values = []
    for cell, column in zip(cells, features, strict=True):
        value = _parse(cell, decimal_mark)
        if value is None:
            content = repr(cell.strip()[:40]) if cell.strip() else "nothing"
            wanted = "a number with a decimal comma" if decimal_mark == "," else "a number"
            raise InputError(
                f"feature row {row} (from 0), on line {record.lines_above + 1}, holds {content} in column {column}, "
                f"not {wanted}; mend or remove it"
            )
        values.append(value)
    return values


def _records(path: Path, layout: Layout) -> Iterator[Record]:
    """Each row of data, with a cell for every column. Blank lines are not rows, except within a single column."""
    width = len(layout.columns)
    # A row may stop short of last columns that nothing fills, such as labels that are yet to be predicted.
    min_width = max((column.place + 1 for column in layout.columns if column.kind is not Kind.EMPTY), default=1)
    blank: Record | None = None
    lines_above = layout.skipped_lines
    with open_text(path) as stream:
        try:
            for above, cells in split_records(islice(stream, layout.skipped_lines, None), layout.separator, True):
                lines_above = layout.skipped_lines + above
                if not cells:
                    blank = blank or Record(lines_above, [""])
                    continue
                if blank and width == 1:
                    yield blank
                blank = None
                is_short = len(cells) < min_width and any(map(str.strip, cells))
                if is_short or any(map(str.strip, cells[width:])):
                    raise InputError(f"its rows are uneven: line {lines_above + 1} has {len(cells)} cells, not {width}")
                yield Record(lines_above, cells + [""] * (width - len(cells)))
        except csv.Error as error:
            raise InputError(f"has a stray quote or a huge cell, from line {lines_above + 1} on ({error})") from error


def _read_with_csv(
    path: Path, layout: Layout, features: Sequence[Column], others: Sequence[Column], skip_empty_rows: bool
) -> Rows:
    decimal_mark = _decimal_mark(features)
    blocks = []
    batch: list[list[float]] = []
    cells: list[list[str]] = [[] for _ in others]
    empty_lines = []
    rows = 0
    for record in _records(path, layout):
        line = record.lines_above + 1
        if not any(map(str.strip, record.cells)):
            if not skip_empty_rows:
                raise InputError(f"row {rows} (from 0), on line {line}, is empty; fill or remove it")
            empty_lines.append(line)
            continue
        batch.append(_parse_row(record, rows, features, decimal_mark))
        for column, column_cells in zip(others, cells, strict=True):
            cell = record.cells[column.place]
            if "\n" in cell:
                raise InputError(f"a quote on line {line}, in column {column}, is not closed on that line")
            column_cells.append(cell.strip())
        rows += 1
        if len(batch) * max(len(features), 1) >= _BATCH_CELLS:
            check_size((rows, 1))
            blocks.append(np.array(batch, np.float32))
            batch = []
    blocks.append(np.array(batch, np.float32).reshape(len(batch), len(features)))
    return Rows(np.concatenate(blocks), cells, empty_lines=empty_lines)


def _read_rows(
    path: Path, layout: Layout, features: Sequence[Column], others: Sequence[Column], skip_empty_rows: bool
) -> Rows:
    is_large = bool(features) and path.stat().st_size >= _MIN_ARROW_BYTES
    with np.errstate(over="ignore"):  # A number too large for float32 is named later, as infinite.
        rows = None
        if is_large:
            rows = read_plain_csv(path, layout, features, others, _decimal_mark(features), skip_empty_rows)
        rows = rows or _read_with_csv(path, layout, features, others, skip_empty_rows)
    notes = [f"Lines with only empty cells: {listing(rows.empty_lines)}"] if rows.empty_lines else []
    return rows._replace(notes=[*layout.notes, *notes])


def open_csv(path: Path, options: TableOptions) -> Table:
    """A text table, with only its first lines read."""
    layout = find_layout(path, options)
    return Table(layout.columns, partial(_read_rows, path, layout), path, is_text=True)


def read_csv(path: Path, request: Request) -> ImageSet | Dataset:
    """Features or a list of images, with commas, semicolons, tabs, bars or spaces between the cells."""
    return read_table(open_csv(path, request.table), request)
