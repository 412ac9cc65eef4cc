"""Reads a table that holds images, or lists their files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.data.labels import as_labels, text_labels
from lowshot.errors import InputError
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.readers.columns import Column, Kind, Rows, Table
from lowshot.io.readers.image_lists import ImageFinder, without_apostrophe
from lowshot.io.readers.request import Request
from lowshot.io.readers.roles import Roles


def _marked_classes(rows: Rows, classes: Sequence[Column]) -> list[str]:
    """For each row, the name of the column that holds its 1, or "" if none does."""
    labels = []
    for row, marks in enumerate(zip(*map(rows.cells, classes), strict=True)):
        if not set(marks) <= {"0", "1"}:
            raise InputError(f"{rows.where(row)} must hold 0 or 1 for each class, not {listing(marks)}")
        names = [column.title for column, mark in zip(classes, marks, strict=True) if mark == "1"]
        if len(names) > 1:
            raise InputError(f"{rows.where(row)} has several classes, {listing(names)}; an image can have only one")
        labels.append(names[0] if names else "")
    return labels


def _labels(table: Table, rows: Rows, roles: Roles, request: Request) -> np.ndarray | None:
    """Labels [rows], with "" for a row that has none, or None if no row has one."""
    cells = rows.cells(roles.label) if roles.label else []
    if roles.classes:
        try:
            cells = _marked_classes(rows, roles.classes)
        except InputError:
            if request.needs_own_labels:
                raise
    if all(cell == "" for cell in cells):
        if roles.label and request.needs_own_labels:
            raise InputError(f"has no labels yet: column {roles.label} is empty; fill it in for the images to learn")
        return None
    if table.is_text or "" in cells:
        return text_labels([without_apostrophe(str(cell)) for cell in cells])
    return as_labels(cells, len(cells))


def _stored_image(cell: Any, folder: Path) -> bytes | Path:
    """An image's bytes. Hugging Face pairs them with a path, and may store only that."""
    return (cell["bytes"] or folder / (cell["path"] or "")) if isinstance(cell, dict) else cell


def read_image_table(table: Table, rows: Rows, roles: Roles, request: Request) -> ImageSet:
    """The images in the rows of a table, with their labels."""
    assert roles.images is not None
    cells = rows.cells(roles.images)
    if "" in cells:
        raise InputError(f"{rows.where(cells.index(''))} names no file in column {roles.images}")
    labels = _labels(table, rows, roles, request)
    sources: Sequence[Any]
    items: Sequence[Any]
    if roles.images.kind is Kind.IMAGE:
        sources = [_stored_image(cell, table.path.parent if table.path else Path()) for cell in cells]
        items = range(len(cells))
    else:
        items = [without_apostrophe(str(cell)).replace("\\", "/") for cell in cells]
        sources = ImageFinder(table.path).find_all(items, labels)
    return ImageSet(sources, items, labels)
