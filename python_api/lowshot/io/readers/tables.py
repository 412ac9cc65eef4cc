"""Reads a table, whether CSV, Parquet or a DataFrame, as features or as a list of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowshot.data.arrays import check_size
from lowshot.data.labels import as_labels, is_whole_number, text_labels, typed_labels
from lowshot.errors import InputError
from lowshot.io.cells import is_number
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers import columns as roles
from lowshot.io.readers.columns import IGNORE_OPTION, LABEL_OPTION, SCALAR_KINDS, Column, Kind
from lowshot.io.readers.image_lists import ImageFinder
from lowshot.io.readers.in_memory import read_features
from lowshot.io.readers.named_arrays import with_own_labels
from lowshot.io.readers.request import Request

# Beside file names, this many columns of fractions are the images' features, and fewer are notes about them.
_MIN_EMBEDDING_COLUMNS = 16


class Rows(NamedTuple):
    """What was read of a table."""

    features: Any  # [rows, dimensions]
    cells: list[list[Any]]  # Each of the other columns that was asked for. A missing cell is "".
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    """A table whose columns are known, and whose rows are yet to be read.

    Attributes:
        columns: all of them.
        read: takes the feature columns, the other columns wanted, and whether rows with no value may be passed over.
        path: its file, or None if it is in memory.
        is_text: whether its cells are all text, as in a CSV.
    """

    columns: Sequence[Column]
    read: Callable[[Sequence[Column], Sequence[Column], bool], Rows]
    path: Path | None = None
    is_text: bool = False


def _named_label(stated: Column | None, free: Sequence[Column], request: Request) -> Column | None:
    """The column that the options name, or else the one called `label` or the like."""
    named = [stated] if stated else roles.named_as_labels(free)
    if len(named) > 1 and request.needs_own_labels:
        raise roles.could_both_be_labels(*named[:2])
    return named[0] if len(named) == 1 else None


def _titles_except(table: Table, used: Sequence[Column | None]) -> list[str]:
    used_columns = set(used)
    return [column.title for column in table.columns if column not in used_columns]


def _choose_label(spare: Sequence[Column], request: Request) -> Column | None:
    """Where no column is named as the labels: the only one of those left over that could hold them."""
    possible = [column for column in spare if column.kind in (Kind.TEXT, Kind.INTEGER, Kind.BOOLEAN)]
    possible += [column for column in spare if column.kind is Kind.REAL and column.plain_name == "y"]
    if len(possible) > 1 and request.needs_own_labels:
        raise roles.could_both_be_labels(*possible[:2])
    return possible[0] if len(possible) == 1 else None


def _is_y(column: Column, table: Table) -> bool:
    """Whether a column is called `y`, and is not a coordinate."""
    is_y = column.plain_name == "y" and not column.is_feature
    return is_y and not any(other.plain_name == "x" for other in table.columns)


def _choose_features(table: Table, free: Sequence[Column], has_label: bool) -> tuple[list[Column], list[Column]]:
    """The feature columns, and the columns that are left over. Identifiers are neither."""
    named = roles.named_as_labels(free)
    usable = [column for column in free if not column.is_identifier and column not in named]
    vectors = [column for column in usable if column.kind is Kind.VECTOR]
    if len(vectors) == 1:  # The other columns are notes about the row.
        return vectors, [column for column in usable if column is not vectors[0]]
    features = [column for column in usable if column.kind in (*SCALAR_KINDS, Kind.VECTOR)]
    spare = [column for column in usable if column.kind not in (*SCALAR_KINDS, Kind.VECTOR)]
    has_room_for_label = not has_label and not named
    for place, column in enumerate(spare):
        if column.is_feature or column.kind is Kind.OTHER or not has_room_for_label or place > 0:
            example = next((f", such as {cell[:40]!r}" for cell in column.sample if _is_not_numeric(cell)), "")
            hint = f", or name it with {LABEL_OPTION}" if has_room_for_label and not column.is_feature else ""
            raise InputError(
                f"column {column} holds {column.kind.value}{example}, so it cannot be a feature; "
                f"leave it out with {IGNORE_OPTION}{hint}"
            )
    if has_room_for_label:
        spare += [column for column in features if _is_y(column, table)]
    return [column for column in features if column not in spare], spare


def _is_not_numeric(cell: str) -> bool:
    return bool(cell) and not is_number(cell)


def _check_no_rival(label: Column, cells: list[Any], features: Sequence[Column], values: np.ndarray) -> None:
    """A column is taken as the labels for holding text only if no column of numbers could be them as well."""
    if len(set(cells)) == len(cells) >= roles.MIN_TELLING_ROWS:
        raise InputError(
            f"column {label} differs in every row; if it does hold the labels, name it with {LABEL_OPTION}"
        )
    series = roles.in_series(features)
    for place, column in enumerate(features):
        # With no names to go by, labels are looked for where people put them.
        is_plausible = column not in series if column.name is not None else place in (0, len(features) - 1)
        if is_plausible and roles.could_be_labels(values[:, place]):
            raise roles.could_both_be_labels(label, column)


def _check_no_row_numbers(table: Table, features: Sequence[Column], values: np.ndarray, request: Request) -> list[str]:
    """Refuse a file with a feature that numbers the rows. For a DataFrame, whose columns were chosen, give a note."""
    series = roles.in_series(features)
    integers = [place for place, column in enumerate(features) if column.kind is Kind.INTEGER]
    is_only_integer = len(integers) == 1 < len(features)
    for place in integers:
        column = features[place]
        matters = request.need_labels or (column.name is None and column.place == 0)
        if matters and column not in series and roles.could_number_rows(column, values[:, place], is_only_integer):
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
    is_counted = any(names == [str(start + place) for place in range(len(names))] for start in (0, 1))
    return names if len(set(names)) == dimensions == len(features) and not is_counted else None


def _row_labels(cells: list[Any], table: Table) -> Any:
    if "" in cells:
        raise InputError(f"row {cells.index('')} (from 0) has no label")
    return typed_labels(cells) if table.is_text else cells


def _read_features(table: Table, of_model: list[Column] | None, request: Request) -> Dataset:
    stated, free = roles.find_stated(table.columns, request.table, request.needs_own_labels)
    if of_model:
        taken = set(of_model)
        free = [column for column in free if column not in taken]
        if stated in taken and request.needs_own_labels:
            raise InputError(f"column {stated} is one of the model's features, so it cannot be the labels")
        stated = None if stated in taken else stated
    label = _named_label(stated, free, request)
    if of_model:
        features, spare = of_model, [column for column in free if not column.is_identifier]
    else:
        features, spare = _choose_features(table, free, has_label=label is not None)
    if not features:
        raise InputError("has neither columns of features nor a column of image files")
    check_size((1, len(features)))
    is_guessed = False
    if label is None:
        label = _choose_label(spare, request)
        if label is not None and not _is_y(label, table):
            is_guessed = label.kind is Kind.TEXT
            label = label if is_guessed else None
    if label is None and request.needs_own_labels:
        raise InputError(
            f"has no array or column called 'labels' or 'label'; name the column with {LABEL_OPTION}, or give --labels"
        )

    rows = table.read(features, [label] if label else [], request.needs_own_labels)
    data = read_features(rows.features)
    notes = list(rows.notes)
    if not of_model and data.features.shape[1] == len(features):
        if label and is_guessed and request.needs_own_labels:
            _check_no_rival(label, rows.cells[0], features, data.features)
        notes += _check_no_row_numbers(table, features, data.features, request)
    if label and request.labels is None:
        data = with_own_labels(data, lambda: _row_labels(rows.cells[0], table), request)
    label = None if data.labels is None else label
    return replace(
        data,
        columns=_feature_names(features, data.features.shape[1]),
        label_column=label.title if label else None,
        ignored_columns=_titles_except(table, [*features, label]),
        labels_are_text=table.is_text,
        notes=notes,
    )


def _could_name_files(column: Column) -> bool:
    """Whether to look for images by a column's names, which have no ending."""
    holds_names = column.kind is Kind.TEXT or (column.kind is Kind.INTEGER and column.is_identifier)
    return holds_names and column.name != "" and not column.has_repeats


def find_image_column(table: Table, request: Request) -> Column | None:
    """The column that names image files, if the table is a list of images and not of their features."""
    _, free = roles.find_stated(table.columns, request.table, needs_label=False)
    named = roles.named_as_labels(free)
    free = [column for column in free if column not in named]
    numbers = [column for column in free if column.kind in (Kind.INTEGER, Kind.REAL) and not column.is_identifier]
    fractions = [column for column in numbers if column.kind is Kind.REAL]
    has_vectors = any(column.kind is Kind.VECTOR for column in free)
    if has_vectors or len(fractions) >= _MIN_EMBEDDING_COLUMNS or roles.in_series(numbers):
        return None

    finder = ImageFinder(table.path)
    with_endings = [column for column in free if column.has_image_names]
    bare = [column for column in free if _could_name_files(column)]
    for column in with_endings or bare:
        if finder.finds_most(column.sample):
            return column
    if with_endings and (fractions or len(numbers) > 1):
        raise InputError(
            f"column {with_endings[0]} names images, such as {with_endings[0].sample[0]!r}, that are not there; "
            f"if the table's numbers are the features, leave it out with {IGNORE_OPTION}"
        )
    return with_endings[0] if with_endings else None


def _image_label_column(others: list[Column], stated: Column | None, request: Request) -> Column | None:
    label = _named_label(stated, others, request)
    if label or roles.named_as_labels(others):
        return label
    spare = [column for column in others if not column.is_identifier]
    if not spare:  # In `file,name` or `image,category_id`, the second column names a class and not a row.
        spare = [column for column in others if column.plain_name == "name" or column.has_repeats]
    if len(spare) == 1 and spare[0].kind is Kind.REAL and all(map(is_whole_number, spare[0].sample)):
        return spare[0]
    return _choose_label(spare, request)


def read_image_list(table: Table, files: Column, request: Request) -> ImageSet:
    """The images that the column `files` names, with their labels."""
    stated, free = roles.find_stated(table.columns, request.table, request.needs_own_labels)
    label = _image_label_column([column for column in free if column is not files], stated, request)
    rows = table.read([], [files, label] if label else [files], True)
    names = [str(name).strip().replace("\\", "/") for name in rows.cells[0]]
    if "" in names:
        raise InputError(f"row {names.index('')} (from 0) names no file in column {files}")
    labels = None
    if label and any(cell != "" for cell in rows.cells[1]):
        cells = rows.cells[1]
        is_text = table.is_text or "" in cells
        labels = text_labels([str(cell) for cell in cells]) if is_text else as_labels(cells, len(cells))
    return ImageSet(
        ImageFinder(table.path).find_all(names, labels),
        names,
        labels,
        labels_are_text=table.is_text,
        label_column=label.title if label else None,
        ignored_columns=_titles_except(table, [files, label]),
    )


def read_table(table: Table, request: Request) -> ImageSet | Dataset:
    """The features or the images of a table, with their labels."""
    of_model = roles.find_model_columns(table.columns, request.table.feature_columns)
    files = None if of_model else find_image_column(table, request)
    return read_image_list(table, files, request) if files else _read_features(table, of_model, request)
