"""Opens text tables and workbooks. pyarrow parses every row, and the first ones settle the layout."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from lowshot.errors import InputError
from lowshot.io.cells import is_number
from lowshot.io.dataset import TableOptions
from lowshot.io.image_names import is_image_name
from lowshot.io.readers.columns import SAMPLE_ROWS, Column, Kind, Rows, Table
from lowshot.io.readers.text_layout import describe_columns, find_header
from lowshot.io.text_files import open_bytes, read_text

_SEPARATORS = "\t;|,"  # The comma loses a tie, since it may be a decimal mark.
_COMMENT = "# "  # As np.savetxt starts its header.
_LAST_LINE = "\n "  # This blank line is added to a text. A row ends with it only if its quote is never closed.
_MAX_COLUMNS = 1 << 15
_SEPARATOR_LINES = 20
_SAMPLE_BYTES = 1 << 22
_BLOCK_BYTES = 1 << 23
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_HAS_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?", re.IGNORECASE)


class _Record(NamedTuple):
    """The text of a row, which starts on `line` (from 1) and has `width` cells."""

    line: int
    width: int
    text: str


@dataclass(frozen=True)
class _Layout:
    """Where the rows of a text table are, and how they are written."""

    source: Path | bytes
    encoding: str
    separator: str
    first: _Record  # The first row of data.
    columns: list[Column]
    needs_tidying: bool  # Whether it has spaces or an open quote that would mislead pyarrow.
    notes: list[str]


def _parse(source: Any, separator: str, types: Sequence[Any], decimal_mark: str = ".", **reading: Any) -> Any:
    """An Arrow table from text, or from a stream of bytes, whose rows all have a cell for each of `types`."""
    import pyarrow.csv

    names = [str(place) for place in range(len(types))]
    is_text = isinstance(source, str)
    return pyarrow.csv.read_csv(
        pyarrow.BufferReader(source.encode()) if is_text else source,
        pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, **reading),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=is_text),
        pyarrow.csv.ConvertOptions(
            column_types=dict(zip(names, types, strict=True)), null_values=[""], decimal_point=decimal_mark
        ),
    )


def _without_padding(text: str, separator: str) -> str:
    """Without the spaces that align columns, or that stand before a quote and would hide it from pyarrow."""
    if separator != " ":
        return (
            re.sub(rf'("[^"\n]*")|(?:^|(?<=[{separator}])) +(?=")', r"\1", text, flags=re.M) if ' "' in text else text
        )
    split = re.compile(r'(?:"[^"]*"|[^ ])+').findall if '"' in text else str.split
    return "\n".join(" ".join(split(line)) for line in text.split("\n"))


def _records(text: str, separator: str, first_line: int = 1) -> list[_Record]:
    """The rows of some text from `first_line` on, whatever their widths. Blank lines are not rows."""
    import pyarrow.csv

    text = _without_padding("".join(text.split("\n", first_line - 1)[first_line - 1 :]), separator) + _LAST_LINE
    found: list[Any] = []

    def collect(row: Any) -> str:
        found.append(row)
        return "skip"

    # pyarrow reports each row that has not the width it expects. So it is told to expect one that is past the limit.
    too_wide = pyarrow.csv.read_csv(
        pyarrow.BufferReader(text.encode()),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=[""] * (_MAX_COLUMNS + 1)),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=collect),
        pyarrow.csv.ConvertOptions(include_columns=[""]),
    )
    if len(too_wide) or any(row.actual_columns > _MAX_COLUMNS for row in found):
        raise InputError(f"has more than {_MAX_COLUMNS:,} columns")
    records = []
    line, position = first_line, 0
    for row in found:
        start = text.index(row.text, position)
        line += text.count("\n", position, start)
        records.append(_Record(line, row.actual_columns, row.text))
        line += row.text.count("\n")
        position = start + len(row.text)
    return [record for record in records if record.text.strip(" ")]


def _cells(records: Sequence[_Record], separator: str) -> list[list[str]]:
    """The cells of a few rows. A row whose quote is never closed, perhaps because the sample ends there, has none."""
    closed = [record for record in records if not record.text.endswith(_LAST_LINE)]
    width = max((record.width for record in closed), default=0) + 1
    text = "".join(record.text + separator * (width - record.width) + "\n" for record in closed)
    columns = [column.to_pylist() for column in _parse(text, separator, ["string"] * width).columns] if closed else []
    rows = [[column[row].strip() for column in columns[: record.width]] for row, record in enumerate(closed)]
    return rows + [[]] * (len(records) - len(closed))


def _choose_separator(text: str) -> str:
    """The one that leaves the most numbers and file names whole, and then gives the most rows one width."""

    @cache
    def score(separator: str) -> tuple[int, int]:
        rows = _cells(_records(text, separator), separator) if separator in text else []
        values = sum(is_number(cell) or is_image_name(cell) for row in rows for cell in row)
        return values, max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    best = max([separator for separator in _SEPARATORS if separator in text] or "\t", key=score)
    values, even_rows = score(best)
    if 2 * values >= sum(bool(line.strip()) for line in text.split("\n")):
        return best
    # Names and sentences hold spaces, so a space must find far more values, and give rows that are no less even.
    return " " if score(" ")[0] > 2 * values and score(" ")[1] >= even_rows else best


def _find_layout(source: Path | bytes, options: TableOptions, separator: str | None) -> _Layout:
    text, encoding, notes = read_text(source, options.encoding, _SAMPLE_BYTES)
    lines = text.split("\n", SAMPLE_ROWS)
    if len(lines) > SAMPLE_ROWS or len(text) > _SAMPLE_BYTES // 2:
        lines.pop()  # This is the rest of the file, or a line that was cut short.
    if not lines:
        raise InputError(f"has a line of more than {_SAMPLE_BYTES // 2:,} characters")
    comments = [line.removeprefix(_COMMENT) for line in takewhile(lambda line: line.startswith(_COMMENT), lines)]
    text = "\n".join([""] * len(comments) + lines[len(comments) :])
    separator = separator or _choose_separator("\n".join(lines[len(comments) :][:_SEPARATOR_LINES]))
    records = _records(text, separator)
    sample = _cells(records, separator)
    if not any(map(any, sample)):
        raise InputError("has no rows of numbers")

    comment = _cells(_records(comments[-1], separator), separator) if comments else []
    lines_of_sample = [record.line for record in records]
    header, start = find_header(sample, lines_of_sample, comment[0] if comment else [], separator, options)
    rows = [cells for cells in sample[start:] if any(cells)]
    if not rows:
        raise InputError("has no rows of numbers" + (", or a stray quote" if [] in sample else ""))
    titles = [f"Taken as a title, and not as a row: {cells[0][:80]!r}" for cells in sample[:start] if not header]
    needs_tidying = _without_padding(text, separator) != text or [] in sample
    columns = describe_columns(header, rows)
    return _Layout(source, encoding, separator, records[start], columns, needs_tidying, [*notes, *titles])


def _decimal_mark(features: Sequence[Column]) -> str:
    """A comma, if some number can mean nothing else by it. With a point, any number that has a comma is refused."""
    cells = [(cell, column) for column in features for cell in column.sample]
    with_commas = [(cell, column) for cell, column in cells if "," in cell and _HAS_DECIMAL_COMMA.fullmatch(cell)]
    if with_commas and all(_COULD_BE_THOUSANDS.fullmatch(cell) for cell, _ in with_commas):
        cell, column = with_commas[0]
        readings = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        raise InputError(f"{cell!r} in column {column} could be {readings}; write the numbers in one of those ways")
    return "," if len(with_commas) > sum("." in cell for cell, _ in cells) else "."


def _row_lines(layout: _Layout) -> list[int]:
    """The line of each row of a regular file."""
    with io.TextIOWrapper(open_bytes(layout.source), layout.encoding) as stream:
        return [number for number, line in enumerate(stream, 1) if number >= layout.first.line and line != "\n"]


def _has_line_breaks(texts: Any) -> bool:
    import pyarrow.compute as pc

    return bool(pc.any(pc.match_substring_regex(texts, "[\r\n]")).as_py())


def _read_regular(layout: _Layout, features: Sequence[Column], decimal_mark: str) -> Rows | None:
    """The rows, straight from the file, or None unless each is one line of the right width, with plain numbers."""
    import pyarrow

    # In a single column, a blank line is a row, which pyarrow would pass over.
    if layout.needs_tidying or len(layout.columns) == 1 or layout.first.width != len(layout.columns):
        return None
    numbers = {column for column in features if column.kind is not Kind.BOOLEAN}
    types = ["float32" if column in numbers else "string" for column in layout.columns]
    reading = {"skip_rows": layout.first.line - 1, "encoding": layout.encoding}
    with suppress(pyarrow.ArrowInvalid, UnicodeError, OSError), open_bytes(layout.source) as stream:
        arrow = _parse(stream, layout.separator, types, decimal_mark, **reading)
        if not any(_has_line_breaks(values) for values in arrow.columns if values.type == "string"):
            return Rows(arrow, partial(_row_lines, layout), layout.notes, decimal_mark)
    return None


def _evened(record: _Record, layout: _Layout, min_width: int) -> str:
    """A row's text with a cell for every column, where only empty cells need to be added or removed."""
    separator, width = layout.separator, len(layout.columns)
    quoted_cell = rf'(?:^|(?<=[{separator}]))"(?:[^"]|"")*+" *(?=[{separator}]|\Z)'
    if "\n" in record.text and "\n" in re.sub(quoted_cell, "", record.text):
        raise InputError(f"has a stray quote on line {record.line}")
    extra = max(record.width - width, 0)
    text, is_cut = re.subn(rf'(?:[{separator}] *(?:"")?){{{extra}}}\Z', "", record.text) if extra else (record.text, 0)
    is_short = record.width < min_width and text.strip(f'{separator} "')
    if is_short or (extra and not is_cut):
        raise InputError(f"its rows are uneven: line {record.line} has {record.width} cells, not {width}")
    return text + separator * (width - record.width) or '""'


def _read_rows(layout: _Layout, options: TableOptions, features: Sequence[Column]) -> Rows:
    decimal_mark = _decimal_mark(features)
    if rows := _read_regular(layout, features, decimal_mark):
        return rows
    # Any other file is made regular first, and its cells stay text, so that a faulty one can be named.
    text, _, notes = read_text(layout.source, options.encoding)
    try:
        records = _records(text, layout.separator, layout.first.line)
    except ValueError as error:
        raise InputError(f"has a stray quote or a huge row ({str(error)[:100]})") from error
    if len(layout.columns) == 1:  # Here a blank line is a row with an empty cell.
        blank_lines = set(range(layout.first.line, records[-1].line)) - {record.line for record in records}
        records = sorted([*records, *(_Record(line, 1, "") for line in blank_lines)])
    # A row may stop short of last columns that nothing fills, such as labels that are yet to be predicted.
    min_width = max(column.place + 1 for column in layout.columns if column.kind is not Kind.EMPTY)
    text = "".join(_evened(record, layout, min_width) + "\n" for record in records)
    arrow = _parse(text, layout.separator, ["string"] * len(layout.columns))
    lines = [record.line for record in records]
    return Rows(arrow, lambda: lines, list(dict.fromkeys([*notes, *layout.notes])), decimal_mark)


def open_text_table(path: Path, options: TableOptions) -> Table:
    """A table with commas, semicolons, tabs, bars or spaces between its cells. Only its start is read yet."""
    layout = _find_layout(path, options, None)
    return Table(layout.columns, partial(_read_rows, layout, options), path, is_text=True)


def open_workbook(path: Path, options: TableOptions) -> Table:
    """The first sheet that has cells. It is read as if saved as text, so that titles and headers are found alike."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_path(path)
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names]
    except CalamineError as error:
        raise InputError(f"is damaged, or is not a workbook ({error})") from error
    sheets = [sheet for sheet in sheets if sheet.start]
    if not sheets or sheets[0].start is None:
        raise InputError("has no rows of numbers")
    text = io.StringIO()
    text.write("\n" * sheets[0].start[0])  # Then a line's number is that of its row in the sheet.
    # A workbook keeps every number as a float, but shows 7.0 as 7.
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        for row in sheets[0].to_python()
    )
    options = replace(options, encoding="utf-8")
    layout = _find_layout(text.getvalue().encode(), options, "\t")
    if len(sheets) > 1:
        layout.notes.append(f"Read the sheet {sheets[0].name!r}, the first of {len(sheets)}")
    return Table(layout.columns, partial(_read_rows, layout, options), path, is_text=True)
