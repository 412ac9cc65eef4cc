"""Reads large text tables with pyarrow, a block on each core, if every row is plain."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain, pairwise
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


def _read_span(path: Path, span: tuple[int, int]) -> bytes:
    start, end = span
    with path.open("rb") as stream:
        stream.seek(start)
        return stream.read(end - start)


def _count_lines(path: Path, span: tuple[int, int]) -> int:
    # Unlike `bytes.count`, numpy lets the other threads run.
    return int(np.count_nonzero(np.frombuffer(_read_span(path, span), np.uint8) == ord("\n")))


def _clear_empty_rows(text: bytes, separator: str) -> tuple[bytes, list[int]]:
    """The text with each row such as `,,,` made a blank line, and those lines' numbers, from 1."""
    empty_row = re.compile(f"{re.escape(separator)}+\r?".encode())
    lines = text.split(b"\n")
    numbers = [number for number, line in enumerate(lines, 1) if empty_row.fullmatch(line)]
    for number in numbers:
        lines[number - 1] = b""
    return b"\n".join([*lines, b""]), numbers  # pyarrow refuses a block with no bytes at all.


def _parse_block(text: bytes, is_first: bool, layout: Layout, convert_options: Any) -> Any:
    """An Arrow table whose columns are named by their numbers."""
    import pyarrow.csv

    read_options = pyarrow.csv.ReadOptions(
        use_threads=False,
        block_size=2 * _BLOCK_BYTES,
        skip_rows=layout.skipped_lines if is_first else 0,
        column_names=[str(place) for place in range(layout.cells_per_line)],
    )
    parse_options = pyarrow.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=len(layout.columns) > 1)
    return pyarrow.csv.read_csv(pyarrow.BufferReader(text), read_options, parse_options, convert_options)


def read_plain_csv(
    path: Path,
    layout: Layout,
    features: Sequence[Column],
    others: Sequence[Column],
    decimal_mark: str,
    skip_empty_rows: bool,
) -> Rows | None:
    """Read the rows of a text table.

    Args:
        path: the file.
        layout: its layout.
        features: the columns to read as numbers.
        others: the columns to read as text.
        decimal_mark: a point or a comma.
        skip_empty_rows: whether a row such as `,,,` may be passed over.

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

    def read_block(span: tuple[int, int]) -> Rows:
        text = _read_span(path, span)
        parse = partial(_parse_block, is_first=span[0] == 0, layout=layout, convert_options=convert_options)
        empty_lines: list[int] = []
        try:
            table = parse(text)
        except pyarrow.ArrowInvalid:
            if not skip_empty_rows or layout.separator == " ":
                raise
            text, empty_lines = _clear_empty_rows(text, layout.separator)
            table = parse(text)
        texts = {place: table.column(place).to_pylist() for place in text_places}
        for place, cells in texts.items():
            _check_plain(cells, is_in_table=place < len(layout.columns))
        with np.errstate(over="ignore"):  # A number too large for float32 is named later, as infinite.
            values = np.array([table.column(column.place).to_numpy() for column in features], np.float32)
        stripped = [[cell.strip() for cell in texts[column.place]] for column in others]
        return Rows(np.ascontiguousarray(values.T), stripped, empty_lines=empty_lines)

    spans = _block_spans(path)
    empty_lines = []
    with ThreadPoolExecutor(min(pyarrow.cpu_count(), _MAX_THREADS)) as pool:
        try:
            blocks = list(pool.map(read_block, spans))
        except (pyarrow.ArrowInvalid, _NotPlainError):
            return None
        if any(block.empty_lines for block in blocks):
            lines_above = accumulate(pool.map(partial(_count_lines, path), spans[:-1]), initial=0)
            for above, block in zip(lines_above, blocks, strict=True):
                empty_lines += [above + line for line in block.empty_lines if above + line > layout.skipped_lines]
    cells = [list(chain.from_iterable(block.cells[place] for block in blocks)) for place in range(len(others))]
    return Rows(np.concatenate([block.features for block in blocks]), cells, empty_lines=empty_lines)
