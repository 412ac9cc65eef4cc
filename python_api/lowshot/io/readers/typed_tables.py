"""Opens tables whose columns have types: Parquet, JSON Lines, pandas, Polars, Arrow and Hugging Face data sets."""

import os
import sys
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.data.arrays import check_size, to_numpy
from lowshot.errors import InputError
from lowshot.io.cells import is_number
from lowshot.io.dataset import TableOptions
from lowshot.io.readers.columns import SAMPLE_ROWS, Column, Kind, Rows, Table, is_identifier_name
from lowshot.io.readers.named_arrays import explaining_damage
from lowshot.io.text_files import LABEL_NAMES

_GZIP_MAGIC = b"\x1f\x8b"
_NUMBERS = (Kind.INTEGER, Kind.REAL, Kind.BOOLEAN)


def _kind(arrow_type: Any) -> Kind:
    from pyarrow import types

    if types.is_dictionary(arrow_type):
        return _kind(arrow_type.value_type)
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        return Kind.VECTOR if _kind(arrow_type.value_type) in _NUMBERS else Kind.OTHER
    if types.is_struct(arrow_type):  # Hugging Face stores an image as its bytes and its path.
        return Kind.IMAGE if {field.name for field in arrow_type} == {"bytes", "path"} else Kind.OTHER
    # The name of a type covers all its widths: int8 and uint64; string, large_string and string_view.
    kinds = {"int": Kind.INTEGER, "uint": Kind.INTEGER, "bool": Kind.BOOLEAN, "null": Kind.EMPTY}
    kinds |= {"string": Kind.TEXT, "binary": Kind.IMAGE}
    name = str(arrow_type).removeprefix("large_").removesuffix("_view").rstrip("0123456789")
    return Kind.REAL if types.is_floating(arrow_type) or types.is_decimal(arrow_type) else kinds.get(name, Kind.OTHER)


def _table(arrow: Any, path: Path | None) -> Table:
    """Describe the columns of a `pyarrow.Table`."""
    check_size((arrow.num_rows, min(arrow.num_columns, 1)))
    indexes = (arrow.schema.pandas_metadata or {}).get("index_columns", [])
    head = Rows(arrow.slice(0, SAMPLE_ROWS))
    columns = []
    for place, (name, values) in enumerate(zip(arrow.column_names, arrow.columns, strict=True)):
        kind = Kind.EMPTY if values.null_count == len(values) else _kind(values.type)
        column = Column(place, name, kind, is_index=name in indexes)
        if kind is Kind.TEXT or (kind in _NUMBERS and is_identifier_name(name)):
            column = replace(column, sample=[str(cell) for cell in head.cells(column)])
        # A frame often holds numbers as text, where it was read from a file with no types.
        if kind is Kind.TEXT and path is None and all(is_number(cell) for cell in column.sample if cell):
            column = replace(column, kind=Kind.REAL if any(column.sample) else Kind.EMPTY)
        columns.append(column)
    return Table(columns, lambda features: Rows(arrow), path)


def open_parquet(path: Path, options: TableOptions) -> Table:
    """A Parquet file. An index that pandas saved in it is no feature."""
    from pyarrow.parquet import ParquetFile

    with explaining_damage(path), path.open("rb") as stream:
        if stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
            raise InputError("is compressed as a whole; unpack it with gunzip")
        file = ParquetFile(stream)
        check_size((file.metadata.num_rows, 1))
        return _table(file.read(), path)


def open_json_lines(path: Path, options: TableOptions) -> Table:
    """A file with a JSON object on each line, such as `metadata.jsonl`."""
    from pyarrow.json import read_json

    with explaining_damage(path):
        return _table(read_json(path), path)


def _is_a(source: object, package: str, name: str) -> bool:
    """Whether an object is of a package's class. Whoever holds one has imported the package, so lowshot need not."""
    return isinstance(source, getattr(sys.modules.get(package), name, ()))


def _series_as_arrow(series: Any) -> Any:
    """A pandas column, even one of objects that Arrow does not know, such as paths, tensors or a mixture."""
    import pyarrow

    try:
        return pyarrow.array(series, from_pandas=True)
    except (pyarrow.ArrowException, TypeError, OverflowError):
        cells: list[Any] = [to_numpy(cell) for cell in series]
    if all(np.ndim(cell) == 1 for cell in cells):
        return pyarrow.array([list(cell) for cell in cells])
    gaps = series.isna().to_numpy(bool)
    if all(is_gap or isinstance(cell, (str, os.PathLike, Real)) for cell, is_gap in zip(cells, gaps, strict=True)):
        return pyarrow.array(list(map(str, cells)), mask=gaps)
    return pyarrow.array([{type(cells[0]).__name__: None}] * len(cells))  # Such a column can only be left out.


def as_arrow(source: Any) -> Any:
    """A table in memory as a `pyarrow.Table`, or None if the source is no table. A pandas index is left out."""
    if _is_a(source, "datasets", "DatasetDict"):
        raise InputError(f"the data set has the splits {', '.join(source)}; give one of them")
    if _is_a(source, "datasets", "Dataset"):
        return source.with_format("arrow")[:]
    is_pandas = _is_a(source, "pandas", "DataFrame")
    # Polars and others offer Arrow's interface. Their single columns do too, but have no schema.
    if not (is_pandas or (hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema"))):
        return None
    import pyarrow

    if is_pandas:
        return pyarrow.table([_series_as_arrow(series) for _, series in source.items()], list(map(str, source.columns)))
    return pyarrow.table(source)


def _is_meant_as_feature(column: Column, arrow: Any, labels: Any) -> bool:
    """With labels given separately, every column is a feature, as in scikit-learn, but for a copy of those labels."""
    if column.plain_name not in (*LABEL_NAMES, "y"):
        return True
    if isinstance(labels, (str, os.PathLike)):
        return False
    return column.kind is not Kind.TEXT and not np.array_equal(arrow[column.place].to_pylist(), to_numpy(labels))


def open_arrow(arrow: Any, labels: Any) -> Table:
    """A `pyarrow.Table` in memory, with the labels that were given separately, or None."""
    table = _table(arrow, None)
    if labels is None:
        return table
    columns = [replace(column, is_feature=_is_meant_as_feature(column, arrow, labels)) for column in table.columns]
    return replace(table, columns=columns)
