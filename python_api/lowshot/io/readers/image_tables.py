"""Reads a table that lists image files."""

from lowshot.data.labels import as_labels, is_whole_number, text_labels
from lowshot.errors import InputError
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.columns import (
    IGNORE_OPTION,
    MIN_EMBEDDING_COLUMNS,
    Column,
    Kind,
    Table,
    find_named_label,
    find_spare_label,
    find_stated,
    in_series,
    named_as_labels,
)
from lowshot.io.readers.image_lists import ImageFinder
from lowshot.io.readers.request import Request


def _could_name_files(column: Column) -> bool:
    """Whether to look for images by a column's names, which have no ending."""
    holds_names = column.kind is Kind.TEXT or (column.kind is Kind.INTEGER and column.is_identifier)
    return holds_names and column.name != "" and not column.has_repeats


def find_image_column(table: Table, request: Request) -> Column | None:
    """The column that names image files, if the table is a list of images and not of their features."""
    _, free = find_stated(table.columns, request.table, needs_label=False)
    named = named_as_labels(free)
    free = [column for column in free if column not in named]
    # Beside file names, a few numbers are notes about the images, and many are their features.
    numbers = [column for column in free if column.kind in (Kind.INTEGER, Kind.REAL) and not column.is_identifier]
    fractions = [column for column in numbers if column.kind is Kind.REAL]
    has_vectors = any(column.kind is Kind.VECTOR for column in free)
    if has_vectors or len(fractions) >= MIN_EMBEDDING_COLUMNS or in_series(numbers):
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
    label = find_named_label(stated, others, request)
    if label or named_as_labels(others):
        return label
    spare = [column for column in others if not column.is_identifier]
    if not spare:  # In `file,name` or `image,category_id`, the second column names a class and not a row.
        spare = [column for column in others if column.plain_name == "name" or column.has_repeats]
    if len(spare) == 1 and spare[0].kind is Kind.REAL and all(map(is_whole_number, spare[0].sample)):
        return spare[0]
    return find_spare_label(spare, request)


def read_image_table(table: Table, files: Column, request: Request) -> ImageSet:
    """The images that the column `files` names, with their labels."""
    stated, free = find_stated(table.columns, request.table, request.needs_own_labels)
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
        ignored_columns=table.titles_except([files, label]),
    )
