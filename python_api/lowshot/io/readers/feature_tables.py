"""Reads a table of features, and refuses one whose columns could be meant in two ways."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lowshot.data.arrays import check_size
from lowshot.data.labels import typed_labels
from lowshot.errors import InputError
from lowshot.io.cells import counts_from, is_number
from lowshot.io.dataset import Dataset
from lowshot.io.readers.columns import (
    IGNORE_OPTION,
    LABEL_OPTION,
    MIN_EMBEDDING_COLUMNS,
    Column,
    Kind,
    Table,
    could_both_be_labels,
    find_named_label,
    find_spare_label,
    find_stated,
    in_series,
    named_as_labels,
)
from lowshot.io.readers.in_memory import read_features
from lowshot.io.readers.named_arrays import with_own_labels
from lowshot.io.readers.request import Request

_FEATURE_KINDS = (Kind.INTEGER, Kind.REAL, Kind.BOOLEAN, Kind.VECTOR)
# A column of whole numbers could be labels if it has this few values, or if they count from 0 or 1.
_MAX_UNCOUNTED_CLASSES = 20
# In fewer rows, a real feature may well count up by chance, and real labels may all differ.
_MIN_TELLING_ROWS = 10


def _is_y(column: Column, table: Table) -> bool:
    """Whether a column is called `y`, and is not a coordinate."""
    is_y = column.plain_name == "y" and not column.is_feature
    return is_y and not any(other.plain_name == "x" for other in table.columns)


def _not_a_feature(column: Column, may_be_label: bool) -> InputError:
    example = next((f", such as {cell[:40]!r}" for cell in column.sample if cell and not is_number(cell)), "")
    return InputError(
        f"column {column} holds {column.kind.value}{example}, so it cannot be a feature; "
        f"leave it out with {IGNORE_OPTION}" + (f", or name it with {LABEL_OPTION}" if may_be_label else "")
    )


def _split_columns(table: Table, free: Sequence[Column], has_label: bool) -> tuple[list[Column], list[Column]]:
    """The feature columns, and those that are left over. Identifiers and named labels are neither."""
    named = named_as_labels(free)
    usable = [column for column in free if not column.is_identifier and column not in named]
    vectors = [column for column in usable if column.kind is Kind.VECTOR]
    if len(vectors) == 1:  # The other columns are notes about the row.
        return vectors, [column for column in usable if column is not vectors[0]]
    lacks_label = not has_label and not named
    spare = [column for column in usable if column.kind not in _FEATURE_KINDS]
    for column in spare:
        may_be_label = lacks_label and not column.is_feature and column.kind is not Kind.OTHER
        if not may_be_label or len(spare) > 1:
            raise _not_a_feature(column, may_be_label)
    if lacks_label:
        spare += [column for column in usable if _is_y(column, table) and column not in spare]
    return [column for column in usable if column not in spare], spare


def _choose_columns(
    table: Table, model_columns: list[Column] | None, request: Request
) -> tuple[list[Column], Column | None, bool]:
    """The feature columns, the label column, and whether that was chosen only because it holds text."""
    stated, free = find_stated(table.columns, request.table, request.needs_own_labels)
    taken = set(model_columns or ())
    if stated in taken and request.needs_own_labels:
        raise InputError(f"column {stated} is one of the model's features, so it cannot be the labels")
    free = [column for column in free if column not in taken]
    label = find_named_label(None if stated in taken else stated, free, request)
    if model_columns:
        features = model_columns
        spare = [column for column in free if not column.is_identifier]
    else:
        features, spare = _split_columns(table, free, has_label=label is not None)
    if label:
        return features, label, False
    label = find_spare_label(spare, request)
    if label and _is_y(label, table):
        return features, label, False
    return (features, label, True) if label and label.kind is Kind.TEXT else (features, None, False)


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


def _check_no_row_numbers(table: Table, features: Sequence[Column], values: np.ndarray, request: Request) -> list[str]:
    """Refuse a file with a feature that numbers the rows. For a DataFrame, whose columns were chosen, give a note."""
    series = in_series(features)
    integers = [place for place, column in enumerate(features) if column.kind is Kind.INTEGER]
    is_only_integer = len(integers) == 1 < len(features)
    for place in integers:
        column = features[place]
        # New rows are checked only for an index with no header. Their features are the model's affair.
        matters = request.need_labels or (column.name is None and column.place == 0)
        if matters and column not in series and _could_number_rows(column, values[:, place], is_only_integer):
            message = (
                f"column {column} seems to number the rows; leave it out with {IGNORE_OPTION}, "
                "or write it with decimals if it is a feature"
            )
            if table.path is None:
                return [f"The {message}"]
            raise InputError(message)
    return []


def _feature_names(features: Sequence[Column], dimensions: int) -> list[str] | None:
    """The names as written, unless they say no more than the columns' places do."""
    names = [column.name for column in features if column.name]
    is_counted = counts_from(names, 0) or counts_from(names, 1)
    return names if len(set(names)) == dimensions == len(features) and not is_counted else None


def _row_labels(cells: list[Any], table: Table) -> Any:
    if "" in cells:
        raise InputError(f"row {cells.index('')} (from 0) has no label")
    return typed_labels(cells) if table.is_text else cells


def read_feature_table(table: Table, model_columns: list[Column] | None, request: Request) -> Dataset:
    """The features and labels of a table.

    Args:
        table: the table.
        model_columns: a fitted model's feature columns, if the table has them all.
        request: what the caller wants.
    """
    features, label, is_chosen_as_text = _choose_columns(table, model_columns, request)
    if not features:
        raise InputError("has neither columns of features nor a column of image files")
    check_size((1, len(features)))
    if label is None and request.needs_own_labels:
        raise InputError(
            f"has no array or column called 'labels' or 'label'; name the column with {LABEL_OPTION}, or give --labels"
        )

    rows = table.read(features, [label] if label else [], request.needs_own_labels)
    data = read_features(rows.features)
    notes = list(rows.notes)
    if not model_columns and data.features.shape[1] == len(features):
        if label and is_chosen_as_text and request.needs_own_labels:
            _check_text_label(label, rows.cells[0], features, data.features)
        notes += _check_no_row_numbers(table, features, data.features, request)
    if label and request.labels is None:
        data = with_own_labels(data, lambda: _row_labels(rows.cells[0], table), request)
    if data.labels is None:
        label = None
    return replace(
        data,
        columns=_feature_names(features, data.features.shape[1]),
        label_column=label.title if label else None,
        ignored_columns=table.titles_except([*features, label]),
        labels_are_text=table.is_text,
        notes=notes,
    )
