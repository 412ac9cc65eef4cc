"""Reads the rows of text tables. Python's csv module defines the result, and pyarrow speeds up large plain files."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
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
from lowshot.io.readers.request import Request
from lowshot.io.readers.tables import read_table
from lowshot.io.text_files import open_text

# A smaller file is read sooner than pyarrow is imported.
_MIN_ARROW_BYTES = 1 << 20
_ARROW_BLOCK_BYTES = 1 << 23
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
    values = []
    for column in features:
        cell = record.cells[column.place]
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
    notes = [f"Lines with only empty cells: {listing(empty_lines)}"] if empty_lines else []
    return Rows(np.concatenate(blocks), cells, notes)


def _read_with_arrow(path: Path, layout: Layout, features: Sequence[Column], others: Sequence[Column]) -> Rows | None:
    """The same result as `_read_with_csv`, or None if any row is not plain, and that function must read or name it."""
    import pyarrow
    import pyarrow.csv

    if layout.cells_per_line < len(layout.columns):
        return None
    types = dict.fromkeys(range(layout.cells_per_line), pyarrow.string())
    for column in features:
        types[column.place] = pyarrow.bool_() if column.kind is Kind.BOOLEAN else pyarrow.float64()
    text_places = [place for place, arrow_type in types.items() if arrow_type == pyarrow.string()]
    read_options = pyarrow.csv.ReadOptions(
        skip_rows=layout.skipped_lines, column_names=list(map(str, types)), block_size=_ARROW_BLOCK_BYTES
    )
    parse_options = pyarrow.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=len(layout.columns) > 1)
    convert_options = pyarrow.csv.ConvertOptions(
        column_types={str(place): arrow_type for place, arrow_type in types.items()},
        null_values=[],
        decimal_point=_decimal_mark(features),
    )
    blocks = []
    cells: list[list[str]] = [[] for _ in others]
    try:
        with (
            pyarrow.OSFile(os.fsencode(path)) as file,
            pyarrow.csv.open_csv(file, read_options, parse_options, convert_options) as batches,
        ):
            for batch in batches:
                texts = {place: batch.column(place).to_pylist() for place in text_places}
                if not all(_is_plain(text, place < len(layout.columns)) for place, text in texts.items()):
                    return None
                for column, column_cells in zip(others, cells, strict=True):
                    column_cells += map(str.strip, texts[column.place])
                block = np.empty((len(features), batch.num_rows), np.float32)
                for values, column in zip(block, features, strict=True):
                    values[:] = batch.column(column.place).to_numpy(zero_copy_only=False)
                blocks.append(np.ascontiguousarray(block.T))
    except pyarrow.ArrowInvalid:
        return None
    return Rows(np.concatenate(blocks), cells)


def _is_plain(cells: list[str], is_in_table: bool) -> bool:
    """pyarrow keeps a quote that follows a space, and lets an unclosed one swallow the rows below."""
    if not is_in_table:
        return not any(map(str.strip, cells))
    return not any("\n" in cell or "\r" in cell or cell.lstrip().startswith('"') for cell in set(cells))


def _read_rows(
    path: Path, layout: Layout, features: Sequence[Column], others: Sequence[Column], skip_empty_rows: bool
) -> Rows:
    is_large = bool(features) and path.stat().st_size >= _MIN_ARROW_BYTES
    with np.errstate(over="ignore"):  # A number too large for float32 is named later, as infinite.
        rows = _read_with_arrow(path, layout, features, others) if is_large else None
        rows = rows or _read_with_csv(path, layout, features, others, skip_empty_rows)
    return rows._replace(notes=[*layout.notes, *rows.notes])


def open_csv(path: Path, options: TableOptions) -> Table:
    """A text table, with only its first lines read."""
    layout = find_layout(path, options)
    return Table(layout.columns, partial(_read_rows, path, layout), path, is_text=True)


def read_csv(path: Path, request: Request) -> ImageSet | Dataset:
    """Features or a list of images, with commas, semicolons, tabs, bars or spaces between the cells."""
    return read_table(open_csv(path, request.table), request)
