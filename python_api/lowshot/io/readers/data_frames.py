"""Reads pandas DataFrames, without importing pandas."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from lowshot.data.arrays import check_size, to_numpy
from lowshot.io.cells import is_number
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.columns import SAMPLE_ROWS, Column, Kind, Rows, Table
from lowshot.io.readers.in_memory import stack_vectors
from lowshot.io.readers.request import Request
from lowshot.io.readers.tables import read_table
from lowshot.io.text_files import LABEL_NAMES

_KINDS = {"i": Kind.INTEGER, "u": Kind.INTEGER, "f": Kind.REAL, "b": Kind.BOOLEAN}


def is_data_frame(source: object) -> bool:
    """Whether a source is a pandas DataFrame. Whoever holds one has imported pandas."""
    return isinstance(source, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def _cells(series: Any) -> list[Any]:
    return ["" if is_missing else cell for cell, is_missing in zip(series.tolist(), series.isna(), strict=True)]


def _kind_of_objects(cells: list[Any]) -> Kind:
    if not cells:
        return Kind.EMPTY
    if all(isinstance(cell, (Real, Decimal)) or (isinstance(cell, str) and is_number(cell)) for cell in cells):
        return Kind.REAL
    if isinstance(cells[0], (str, os.PathLike)):
        return Kind.TEXT
    return Kind.VECTOR if np.ndim(cells[0]) == 1 else Kind.OTHER


def _column(head: Any, place: int, name: Any, dtype: Any, all_missing: bool) -> Column:
    title = name if isinstance(name, str) else str(name)
    kind = _KINDS.get(dtype.kind)
    column = Column(place, title, kind or Kind.OTHER)
    if kind and not column.is_identifier and not all_missing:
        return column
    cells = _cells(head.iloc[:, place])
    if all_missing or not kind:
        kind = _kind_of_objects([cell for cell in cells if not (isinstance(cell, str) and cell == "")])
    return replace(column, kind=kind, sample=[] if kind is Kind.VECTOR else [str(cell) for cell in cells])


def _is_meant_as_feature(column: Column, frame: Any, labels: Any) -> bool:
    """With labels given separately, every column is a feature, as in scikit-learn, but for a copy of those labels."""
    if column.plain_name not in (*LABEL_NAMES, "y"):
        return True
    if isinstance(labels, (str, os.PathLike)):
        return False
    return column.kind is not Kind.TEXT and not np.array_equal(frame.iloc[:, column.place], to_numpy(labels))


def read_data_frame(frame: Any, request: Request) -> ImageSet | Dataset:
    """Features or a list of images. The frame's index is not read."""
    check_size((len(frame), min(frame.shape[1], 1)))
    head = frame.iloc[:SAMPLE_ROWS]
    missing = head.isna().all().tolist()
    columns = [
        _column(head, place, name, dtype, missing[place] and frame.iloc[:, place].isna().all())
        for place, (name, dtype) in enumerate(frame.dtypes.items())
    ]
    if request.labels is not None:
        columns = [replace(c, is_feature=_is_meant_as_feature(c, frame, request.labels)) for c in columns]

    def read(features: Sequence[Column], others: Sequence[Column], skip_empty_rows: bool) -> Rows:
        places = [column.place for column in features]
        values = frame if places == list(range(frame.shape[1])) else frame.iloc[:, places]
        if any(column.kind is Kind.VECTOR for column in features):
            values = np.column_stack([to_numpy(stack_vectors(frame.iloc[:, place].tolist())) for place in places])
        return Rows(values, [_cells(frame.iloc[:, column.place]) for column in others])

    data = read_table(Table(columns, read), request)
    has_names = all(isinstance(name, str) for name in frame.columns if name != data.label_column)
    return data if has_names or isinstance(data, ImageSet) else replace(data, columns=None)
