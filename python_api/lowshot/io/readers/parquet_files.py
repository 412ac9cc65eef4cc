"""Reads Parquet tables."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.data.arrays import check_size
from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.columns import SAMPLE_ROWS, Column, Kind, Rows, Table
from lowshot.io.readers.named_arrays import explaining_damage
from lowshot.io.readers.request import Request
from lowshot.io.readers.tables import read_table

_BATCH_ROWS = 8192
_GZIP_MAGIC = b"\x1f\x8b"


def _kind(arrow_type: Any) -> Kind:
    from pyarrow import types

    if types.is_dictionary(arrow_type):
        return _kind(arrow_type.value_type)
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        return Kind.VECTOR if _kind(arrow_type.value_type) in (Kind.INTEGER, Kind.REAL, Kind.BOOLEAN) else Kind.OTHER
    if types.is_integer(arrow_type):
        return Kind.INTEGER
    if types.is_floating(arrow_type) or types.is_decimal(arrow_type):
        return Kind.REAL
    if types.is_boolean(arrow_type):
        return Kind.BOOLEAN
    if types.is_null(arrow_type):
        return Kind.EMPTY
    return Kind.TEXT if "string" in str(arrow_type) and not types.is_nested(arrow_type) else Kind.OTHER


def _cells(values: Any) -> list[Any]:
    return ["" if cell is None else cell for cell in values.to_pylist()]


def _columns(file: Any) -> list[Column]:
    schema = file.schema_arrow
    if len(set(schema.names)) < len(schema.names):
        raise InputError("has two columns with the same name")
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    columns = [
        Column(place, field.name, _kind(field.type), is_index=field.name in indexes)
        for place, field in enumerate(schema)
    ]
    sampled = [column for column in columns if column.kind is Kind.TEXT or column.is_identifier]
    if sampled:
        head = next(file.iter_batches(SAMPLE_ROWS, columns=[column.name for column in sampled]))
        for column in sampled:
            columns[column.place] = replace(column, sample=[str(cell) for cell in _cells(head[column.name])])
    return columns


def _matrix(values: Any, column: Column) -> np.ndarray:
    """[rows, numbers in each] from a column of numbers, or of lists of them. A missing number becomes NaN."""
    rows = len(values)
    if column.kind is Kind.VECTOR:
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise InputError(f"column {column} holds lists of different lengths")
        values = values.flatten()
    elif column.kind in (Kind.TEXT, Kind.OTHER):
        raise InputError(f"column {column} holds {values.type}, not numbers")
    return values.to_numpy(zero_copy_only=False).astype(np.float32, copy=False).reshape(rows, -1)


def _read_features(file: Any, columns: Sequence[Column]) -> np.ndarray | None:
    features = None
    filled = 0
    for batch in file.iter_batches(_BATCH_ROWS, columns=[column.name for column in columns]):
        part = np.concatenate([_matrix(batch[column.name], column) for column in columns], axis=1)
        if features is None:
            shape = (file.metadata.num_rows, part.shape[1])
            check_size(shape)
            features = np.empty(shape, np.float32)
        if part.shape[1] != features.shape[1]:
            raise InputError("holds lists of different lengths")
        features[filled : filled + len(part)] = part
        filled += len(part)
    return features


def _read_rows(file: Any, features: Sequence[Column], others: Sequence[Column], skip_empty_rows: bool) -> Rows:
    cells = [_cells(file.read([column.name])[0]) for column in others]
    return Rows(_read_features(file, features) if features else None, cells)


def read_parquet(path: Path, request: Request) -> ImageSet | Dataset:
    """Features, in columns of numbers or of lists, or a list of images. An index that pandas saved is no feature."""
    from pyarrow.parquet import ParquetFile

    with explaining_damage(path), path.open("rb") as stream:
        if stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
            raise InputError("is compressed as a whole; unpack it with gunzip")
        file = ParquetFile(stream)
        check_size((file.metadata.num_rows, 1))
        return read_table(Table(_columns(file), partial(_read_rows, file), path), request)
