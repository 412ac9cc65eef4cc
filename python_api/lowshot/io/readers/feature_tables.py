"""Reads the features of a table, and checks that their values do not belie the columns' roles."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lowshot.data.arrays import check_size
from lowshot.data.labels import typed_labels
from lowshot.errors import InputError
from lowshot.io.cells import counts_from
from lowshot.io.dataset import Dataset
from lowshot.io.readers.columns import Column, Kind, Rows, Table
from lowshot.io.readers.in_memory import read_features
from lowshot.io.readers.named_arrays import with_own_labels
from lowshot.io.readers.request import Request
from lowshot.io.readers.roles import (
    IGNORE_OPTION,
    LABEL_OPTION,
    MIN_EMBEDDING_COLUMNS,
    Roles,
    could_both_be_labels,
    in_series,
)

_PLAIN_NUMBER = r"^([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity))$"
_BATCH_ROWS = 2048
# A column of whole numbers could be labels if it has this few values, or if they count from 0 or 1.
_MAX_UNCOUNTED_CLASSES = 20
# In fewer rows, a real feature may well count up by chance, and real labels may all differ.
_MIN_TELLING_ROWS = 10


def _not_a_number(rows: Rows, row: int, column: Column) -> InputError:
    cell = rows.cells(column)[row]
    wanted = "a number with a decimal comma" if rows.decimal_mark == "," else "a number"
    content = repr(cell[:40]) if cell else "nothing"
    return InputError(f"feature {rows.where(row)} holds {content} in column {column}, not {wanted}; mend or remove it")


def _parse_numbers(rows: Rows, column: Column) -> Any:
    """A column of text as numbers. True and false are 1 and 0."""
    import pyarrow.compute as pc

    cells = pc.utf8_trim_whitespace(rows.arrow[column.place].cast("large_string"))
    if rows.decimal_mark == ",":  # A point then parts thousands, or is a slip. Either way it must not be parsed.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    if column.kind is not Kind.BOOLEAN:
        with suppress(ValueError):
            return cells.cast("float64")
    cells = pc.replace_substring_regex(pc.replace_substring_regex(pc.utf8_lower(cells), "^true$", "1"), "^false$", "0")
    for row, is_plain in enumerate(pc.match_substring_regex(cells, _PLAIN_NUMBER).to_pylist()):
        if not is_plain:
            raise _not_a_number(rows, row, column)
    return cells.cast("float64")


def _numbers(rows: Rows, column: Column, dtype: str) -> Any:
    """A column as Arrow floats. A number too large for them is named later, as infinite."""
    from pyarrow import types

    values = rows.arrow[column.place]
    if column.kind in (Kind.IMAGE, Kind.OTHER):
        raise InputError(f"column {column} holds {values.type}, not numbers")
    if types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if "string" in str(values.type):
        values = _parse_numbers(rows, column)
    elif values.null_count and rows.lines:
        raise _not_a_number(rows, values.to_pylist().index(None), column)
    return values if values.type == dtype else values.cast(dtype, safe=False)


def _vectors(rows: Rows, column: Column, dtype: str) -> np.ndarray:
    """[rows, numbers in each] from a column of lists of numbers, or of single ones."""
    import pyarrow.compute as pc

    values = rows.arrow[column.place]
    if column.kind is not Kind.VECTOR:
        return _numbers(rows, column, dtype).to_numpy()[:, None]
    if values.null_count or len(pc.list_value_length(values).unique()) > 1:
        raise InputError(f"column {column} holds lists of different lengths")
    return pc.list_flatten(values).cast(dtype, safe=False).to_numpy().reshape(len(values), -1)


def _feature_matrix(table: Table, rows: Rows, features: Sequence[Column]) -> np.ndarray:
    """[rows, dimensions], as float32, unless a table in memory holds float64. A missing number becomes NaN."""
    import pyarrow

    check_size((len(rows.arrow), len(features)))
    is_double = table.path is None and any("double" in str(rows.arrow[column.place].type) for column in features)
    dtype = "float64" if is_double else "float32"
    if any(column.kind is Kind.VECTOR for column in features):
        return np.hstack([_vectors(rows, column, dtype) for column in features])
    arrow = pyarrow.Table.from_arrays([_numbers(rows, column, dtype) for column in features], list(map(str, features)))
    matrix = np.empty(arrow.shape, dtype)
    start = 0
    # A column's `to_numpy` would import pandas, which slows the start of a command.
    for batch in filter(len, arrow.to_batches(_BATCH_ROWS)):
        matrix[start : start + len(batch)] = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        start += len(batch)
    return matrix


def _could_be_labels(values: np.ndarray) -> bool:
    """Whether a column of numbers [rows] looks like numbered classes."""
    if (values != np.floor(values)).any():
        return False
    classes = np.unique(values)
    is_counted = classes[0] in (0, 1) and classes[-1] <= len(classes)
    return 1 < len(classes) < len(values) and (is_counted or len(classes) <= _MAX_UNCOUNTED_CLASSES)


def _check_text_label(label: Column, cells: list[Any], features: Sequence[Column], values: np.ndarray) -> None:
    """Refuse a column of text as the labels if it seems to name the rows, or if a column of numbers could be them."""
    if len(set(cells)) == len(cells) >= _MIN_TELLING_ROWS:
        raise InputError(
            f"column {label} differs in every row; if it does hold the labels, name it with {LABEL_OPTION}"
        )
    if label.name is not None:
        series = in_series(features)
        places = [place for place, column in enumerate(features) if column not in series]
    elif len(features) >= MIN_EMBEDDING_COLUMNS and all(column.kind is Kind.INTEGER for column in features):
        places = []
    else:  # With no names to go by, labels are looked for where people put them.
        places = [0, len(features) - 1]
    for place in places:
        if _could_be_labels(values[:, place]):
            raise could_both_be_labels(label, features[place])


def _could_number_rows(column: Column, values: np.ndarray, is_only_integer: bool) -> bool:
    """Whether a column of whole numbers looks like row numbers or ids.

    Args:
        column: the column.
        values: its values, [rows].
        is_only_integer: whether there are other features, and none of them is whole numbers.
    """
    if len(values) < 2 or len(np.unique(values)) < len(values):
        return False
    steps = np.diff(values)
    is_unnamed_first = column.place == 0 and column.name is None
    if len(values) < _MIN_TELLING_ROWS:
        counts_up = values[0] in (0, 1) and bool((steps == 1).all())
        return is_unnamed_first and counts_up and (len(values) > 2 or is_only_integer)
    has_no_gaps = np.ptp(values) == len(values) - 1
    return bool(has_no_gaps or (column.place == 0 and (steps > 0).all()) or (is_unnamed_first and is_only_integer))


def _check_no_row_numbers(features: Sequence[Column], values: np.ndarray, request: Request) -> None:
    """Refuse a table with a feature that numbers the rows."""
    series = in_series(features)
    integers = [place for place, column in enumerate(features) if column.kind is Kind.INTEGER]
    is_only_integer = len(integers) == 1 < len(features)
    for place in integers:
        column = features[place]
        # New rows are checked only for an index with no header. Their features are the model's affair.
        matters = request.need_labels or (column.name is None and column.place == 0)
        if matters and column not in series and _could_number_rows(column, values[:, place], is_only_integer):
            raise InputError(
                f"column {column} seems to number the rows; leave it out with {IGNORE_OPTION}, "
                "or write it with decimals if it is a feature"
            )


def _feature_names(features: Sequence[Column], dimensions: int) -> list[str] | None:
    """The names as written, unless they say no more than the columns' places do."""
    names = [column.name for column in features if column.name]
    is_counted = counts_from(names, 0) or counts_from(names, 1)
    return names if len(set(names)) == dimensions == len(features) and not is_counted else None


def _row_labels(cells: list[Any], table: Table) -> Any:
    if "" in cells:
        raise InputError(f"row {cells.index('')} (from 0) has no label")
    return typed_labels(cells) if table.is_text else cells


def read_feature_table(table: Table, rows: Rows, roles: Roles, request: Request) -> Dataset:
    """The features and labels in the rows of a table."""
    features, label = roles.features, roles.label
    data = read_features(_feature_matrix(table, rows, features))
    cells = rows.cells(label) if label else []
    if not roles.are_features_known and data.features.shape[1] == len(features):
        if label and roles.is_label_guessed and request.needs_own_labels:
            _check_text_label(label, cells, features, data.features)
        _check_no_row_numbers(features, data.features, request)
    if label and request.labels is None:
        data = with_own_labels(data, lambda: _row_labels(cells, table), request)
    return replace(data, columns=_feature_names(features, data.features.shape[1]))
