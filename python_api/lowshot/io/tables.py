"""Reads features from CSV and Parquet tables."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lowshot.data.arrays import check_size
from lowshot.errors import InputError
from lowshot.io.text_files import LABEL_NAMES, find_layout, is_number, open_text, plain_name, typed_labels

# Columns that identify a row. As features, they would leak its class.
_IDENTIFIERS = {"", "unnamed:_0", "__index_level_0__", "index", "id", "row", "item", "name", "file", "filename", "path"}
_CHUNK_VALUES = 1 << 22


def _roles(names: list[str], is_text: list[bool]) -> tuple[list[int], int | None]:
    """The feature columns, and the label column: the one named so, or else the only one with text."""
    used = [column for column in range(len(is_text)) if not names or names[column] not in _IDENTIFIERS]
    labels = [column for column in used if names and names[column] in LABEL_NAMES]
    if len(labels) > 1:
        raise InputError(f"columns {names[labels[0]]!r} and {names[labels[1]]!r} could both be the labels; keep one")
    labels = labels or [column for column in used if is_text[column]]
    if not labels and "y" in names and "x" not in names:
        labels = [names.index("y")]
    label = labels[0] if len(labels) == 1 else None
    return [column for column in used if column != label], label


def _numbers(cells: pd.DataFrame, names: list[str], decimal: str) -> np.ndarray:
    for column in cells.select_dtypes(exclude="number"):
        numbers = pd.to_numeric(cells[column].astype(str).str.strip().str.replace(decimal, "."), errors="coerce")
        if numbers.isna().any():
            row, name = numbers.isna().idxmax(), repr(names[column]) if names else column
            cell = "nothing" if pd.isna(cells[column][row]) else repr(cells[column][row])
            raise InputError(
                f"feature row {row} (from 0) holds {cell} in column {name}, not a number; mend or remove it"
            )
        cells[column] = numbers
    return cells.to_numpy(np.float32)


def _named(features: np.ndarray, names: list[str]) -> Any:
    return pd.DataFrame(features, columns=names, copy=False) if len(names) == features.shape[1] else features


def read_csv(path: Path) -> tuple[Any, Any]:
    layout = find_layout(path)
    cells = layout.first_row
    width = len(cells) - (not cells[-1].strip() and not any(layout.names[len(cells) - 1 :]))  # a trailing separator
    if layout.names and not width <= len(layout.names) <= width + 1:
        raise InputError(f"the header has {len(layout.names)} columns, but the first row has {width}")
    columns, label = _roles(layout.names, [bool(cell.strip()) and not is_number(cell) for cell in cells[:width]])
    if not columns:
        raise InputError("has neither columns of features nor a column of image files")
    check_size((1, len(columns)))
    features, labels, done = [], [], 0
    with open_text(path) as stream:
        for _ in range(layout.skipped_lines):
            stream.readline()
        options: dict[str, Any] = {"sep": layout.separator, "decimal": layout.decimal, "skipinitialspace": True}
        options |= {"keep_default_na": False, "na_values": [""], "dtype": {} if label is None else {label: str}}
        try:
            for chunk in pd.read_csv(
                stream, header=None, chunksize=1 + _CHUNK_VALUES // width, low_memory=False, **options
            ):
                chunk = chunk.dropna(how="all")
                chunk.index, done = pd.RangeIndex(done, done + len(chunk)), done + len(chunk)
                features.append(_numbers(chunk[columns].copy(), layout.names, layout.decimal))
                if label is not None:
                    if chunk[label].isna().any():
                        raise InputError(f"row {chunk[label].isna().idxmax()} (from 0) has no label")
                    labels.append(chunk[label].to_numpy(str))
        except pd.errors.ParserError as error:
            raise InputError(
                f"its rows are uneven, counting from the first row of data: {str(error).split('error: ')[-1].strip()}"
            ) from error
    names = [layout.names[column] for column in columns] if layout.names else []
    return _named(np.concatenate(features), names), typed_labels(np.concatenate(labels)) if labels else None


def _matrix(column: pa.Array, name: str) -> np.ndarray:
    """[rows, values] from a column of numbers, or of lists of them."""
    lists = hasattr(column, "value_lengths")
    values = column.flatten() if lists else column
    if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
        raise InputError(f"column {name!r} holds {column.type}, not numbers")
    if lists and (column.null_count or len(column.value_lengths().unique()) > 1):
        raise InputError(f"column {name!r} holds lists of different lengths")
    return values.to_numpy(zero_copy_only=False).reshape(len(column), -1)


def read_parquet(path: Path) -> tuple[Any, Any]:
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream)
        schema, rows = file.schema_arrow, file.metadata.num_rows
        is_text = ["string" in str(kind) for kind in schema.types]
        columns, label = _roles([plain_name(name) for name in schema.names], is_text)
        # Beside one column of vectors, other columns are notes about the row.
        vectors = [column for column in columns if "list<" in str(schema.types[column])]
        names = [schema.names[column] for column in (vectors if len(vectors) == 1 else columns)]
        check_size((rows, len(names)))
        features, filled = None, 0
        for batch in file.iter_batches(8192, columns=names):
            part = np.concatenate([_matrix(batch[name], name) for name in names], 1, dtype=np.float32)
            if features is None:
                check_size((rows, part.shape[1]))
                features = np.empty((rows, part.shape[1]), np.float32)
            features[filled : filled + len(part)], filled = part, filled + len(part)
        assert features is not None
        return _named(features, names), None if label is None else file.read([schema.names[label]])[0].to_pylist()
