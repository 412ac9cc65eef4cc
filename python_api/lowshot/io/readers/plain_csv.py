"""Reads large text tables with pyarrow, a block on each core, if every row is plain."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.io.readers.columns import Column, Kind, Rows
from lowshot.io.readers.csv_layout import Layout

_BLOCK_BYTES = 1 << 23
_MAX_THREADS = 16


class _NotPlainError(Exception):
    """A row that pyarrow would not read as Python's csv module does."""


def _block_spans(path: Path) -> list[tuple[int, int]]:
    """The first byte and the end of each block of whole lines."""
    size = path.stat().st_size
    starts = [0]
    with path.open("rb") as stream:
        while starts[-1] < size:
            stream.seek(starts[-1] + _BLOCK_BYTES)
            stream.readline()
            starts.append(min(stream.tell(), size))
    return list(pairwise(starts))


def _check_plain(cells: list[str], is_in_table: bool) -> None:
    """pyarrow keeps a quote that follows a space, and lets an unclosed one swallow the rows below."""
    for cell in set(cells):
        if "\n" in cell or "\r" in cell or cell.lstrip().startswith('"') or (cell.strip() and not is_in_table):
            raise _NotPlainError


def _parse_block(path: Path, layout: Layout, convert_options: Any, span: tuple[int, int]) -> Any:
    """An Arrow table whose columns are named by their numbers."""
    import pyarrow.csv

    start, end = span
    with path.open("rb") as stream:
        stream.seek(start)
        text = stream.read(end - start)
    read_options = pyarrow.csv.ReadOptions(
        use_threads=False,
        block_size=2 * _BLOCK_BYTES,
        skip_rows=layout.skipped_lines if start == 0 else 0,
        column_names=[str(place) for place in range(layout.cells_per_line)],
    )
    parse_options = pyarrow.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=len(layout.columns) > 1)
    return pyarrow.csv.read_csv(pyarrow.BufferReader(text), read_options, parse_options, convert_options)


def read_plain_csv(
    path: Path, layout: Layout, features: Sequence[Column], others: Sequence[Column], decimal_mark: str
) -> Rows | None:
    """Read the rows of a text table.

    Args:
        path: the file.
        layout: its layout.
        features: the columns to read as numbers.
        others: the columns to read as text.
        decimal_mark: a point or a comma.

    Returns:
        The rows, or None if any is not plain: it has a gap, an odd quote, padding or a cell that is no number.
    """
    import pyarrow.csv

    if layout.cells_per_line < len(layout.columns):
        return None
    types = {str(place): pyarrow.string() for place in range(layout.cells_per_line)}
    for column in features:
        types[str(column.place)] = pyarrow.bool_() if column.kind is Kind.BOOLEAN else pyarrow.float64()
    text_places = set(range(layout.cells_per_line)) - {column.place for column in features}
    convert_options = pyarrow.csv.ConvertOptions(column_types=types, null_values=[], decimal_point=decimal_mark)
    parse = partial(_parse_block, path, layout, convert_options)

    def read_block(span: tuple[int, int]) -> Rows:
        table = parse(span)
        texts = {place: table.column(place).to_pylist() for place in text_places}
        for place, cells in texts.items():
            _check_plain(cells, is_in_table=place < len(layout.columns))
        with np.errstate(over="ignore"):  # A number too large for float32 is named later, as infinite.
            values = np.array([table.column(column.place).to_numpy() for column in features], np.float32)
        return Rows(np.ascontiguousarray(values.T), [[cell.strip() for cell in texts[c.place]] for c in others])

    try:
        with ThreadPoolExecutor(min(pyarrow.cpu_count(), _MAX_THREADS)) as pool:
            blocks = list(pool.map(read_block, _block_spans(path)))
    except (pyarrow.ArrowInvalid, _NotPlainError):
        return None
    cells = [list(chain.from_iterable(block.cells[place] for block in blocks)) for place in range(len(others))]
    return Rows(np.concatenate([block.features for block in blocks]), cells)
