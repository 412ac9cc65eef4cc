"""Finds the images in a folder, and their labels: from class folders, or from lists that lie beside them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lowshot.data.arrays import MOST_ROWS
from lowshot.data.labels import text_labels
from lowshot.errors import InputError, about
from lowshot.io.image_names import is_image_name
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.predictions import FIRST_COLUMNS
from lowshot.io.readers.csv_files import open_csv
from lowshot.io.readers.image_tables import find_image_column, read_image_table
from lowshot.io.readers.request import Request

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
# Folders that divide or wrap a data set, and are not classes.
_PART = re.compile(r"images|(train|training|val|valid|validation|test|testing)([_-]?(images|set))?", re.IGNORECASE)


class _Contents(NamedTuple):
    """Paths within the root folder."""

    images: list[Path]
    other_files: list[Path]
    empty_folders: list[Path]


def _text(path: Path) -> str:
    """A name that can be printed and saved, even if its bytes are not UTF-8."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _visible(names: Sequence[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_FILES)


def _raise(error: OSError) -> None:
    raise error


def _walk(root: Path) -> _Contents:
    contents = _Contents([], [], [])
    for place, subfolders, all_files in os.walk(root, onerror=_raise, followlinks=True):
        folder = Path(place).relative_to(root)
        above = {(root / path).resolve() for path in (folder, *folder.parents)}  # A link may lead back up.
        subfolders[:] = [name for name in _visible(subfolders) if (root / folder / name).resolve() not in above]
        files = _visible(all_files)
        contents.images.extend(folder / name for name in files if is_image_name(name))
        contents.other_files.extend(folder / name for name in files if not is_image_name(name))
        if not subfolders and not any(map(is_image_name, files)):
            contents.empty_folders.append(folder)
        if len(contents.images) > MOST_ROWS:
            raise InputError(f"holds more than {MOST_ROWS:,} images")
    return contents


def _class_names(folders: set[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """The class of each folder of images: its path, less any top folders such as train/. It is "" if none is left."""
    tops = {parts[0] for parts in folders if parts}
    nested_tops = {parts[0] for parts in folders if len(parts) > 1}
    all_are_parts = all(map(_PART.fullmatch, tops))
    # One flat folder called train may hold trains. Beside train/CLASS and valid/CLASS, no flat folder is a class.
    is_divided = (all_are_parts and (len(tops) > 1 or bool(nested_tops))) or (
        len(nested_tops) > 1 and all(map(_PART.fullmatch, nested_tops))
    )
    if not is_divided:
        return {parts: _text(Path(*parts)) if parts else "" for parts in folders}
    inner = _class_names({parts[1:] for parts in folders})
    return {parts: inner[parts[1:]] for parts in folders}


def _read_list(path: Path, request: Request) -> ImageSet | None:
    """The labelled images that a table in the folder names, or None if it is some other table."""
    try:
        table = open_csv(path, request.table)
        files = find_image_column(table, request)
    except InputError:
        return None
    is_predictions = tuple(column.name for column in table.columns[: len(FIRST_COLUMNS)]) == FIRST_COLUMNS
    if files is None or is_predictions or len(table.columns) == 1:
        return None
    try:
        with about(path.name):
            images = read_image_table(table, files, request)
    except InputError:
        if request.needs_own_labels:
            raise
        return None
    return None if images.labels is None else images


def _read_lists(root: Path, paths: Sequence[Path], request: Request) -> ImageSet | None:
    """All the labelled lists as one. An image that several of them name counts once."""
    lists = {path: images for path in paths if (images := _read_list(root / path, request))}
    if not lists:
        return None
    first_path, first = next(iter(lists.items()))
    sources, items, labels = [], [], []
    earlier: dict[Path, str] = {}
    for path, images in lists.items():
        assert images.labels is not None
        rows = list(zip(images.sources, images.items, images.labels.tolist(), strict=True))
        disagrees = any(earlier.get(source, label) != label for source, _, label in rows)
        if disagrees or str(images.label_column).lower() != str(first.label_column).lower():
            if not request.needs_own_labels:
                return None
            raise InputError(f"{first_path} and {path} label the images differently; give one of them as the data")
        for source, item, label in rows:
            if source not in earlier:
                sources.append(source)
                items.append(item)
                labels.append(label)
        earlier.update((source, label) for source, _, label in rows)
    return replace(first, sources=sources, items=items, labels=text_labels(labels), files=list(lists))


def _with_listed_labels(found: ImageSet, listed: ImageSet, in_list_order: bool) -> ImageSet:
    """The images of both, each once. Those that no list names have no label."""
    assert listed.labels is not None
    first, second = (listed, found) if in_list_order else (found, listed)
    known = set(first.sources)
    extra = [place for place, source in enumerate(second.sources) if source not in known]
    sources = [*first.sources, *(second.sources[place] for place in extra)]
    items = [*first.items, *(second.items[place] for place in extra)]
    if in_list_order:
        labels = [*listed.labels.tolist(), *[""] * len(extra)]
    else:
        label_of = dict(zip(listed.sources, listed.labels.tolist(), strict=True))
        labels = [label_of.get(source, "") for source in sources]
    return replace(listed, sources=sources, items=items, labels=np.array(labels))


def read_folder(root: Path, request: Request) -> ImageSet:
    """Every image in a folder or below it.

    Lists in the folder give the labels if it has images/, or has no class folders. A sample submission is never used.
    """
    contents = _walk(root)
    classes = _class_names({path.parts[:-1] for path in contents.images})
    labels = text_labels([classes[path.parts[:-1]] for path in contents.images]) if any(classes.values()) else None
    images = ImageSet([root / path for path in contents.images], list(map(_text, contents.images)), labels)

    tables = [path for path in contents.other_files if len(path.parts) == 1 and path.suffix.lower() == ".csv"]
    tables = [path for path in tables if "submission" not in path.name.lower()]
    has_images_folder = (root / "images").is_dir()
    has_class_folders = len(set(classes.values()) - {""}) > 1
    listed = _read_lists(root, tables, request) if has_images_folder or not has_class_folders else None
    used: set[Path] = set()
    if listed:
        images = _with_listed_labels(images, listed, in_list_order=has_images_folder)
        used = {*listed.sources, *(root / path for path in listed.files)}
    other_files = [_text(path) for path in contents.other_files if root / path not in used]
    if not images:
        raise InputError("holds no images" + (f", only {listing(other_files, 3)}" if other_files else ""))

    left_out = {"Empty folders": list(map(_text, contents.empty_folders)), "Not images": other_files}
    notes = [f"{what}: {listing(names)}" for what, names in left_out.items() if names]
    return replace(images, notes=notes, files=[root / path for path in images.files], labels_are_text=True)
