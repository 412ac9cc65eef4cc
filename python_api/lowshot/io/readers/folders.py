"""Finds the images in a folder, and their labels: from class folders, or from lists that lie beside them."""

import os
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lowshot.data.arrays import MAX_ROWS
from lowshot.data.labels import text_labels
from lowshot.errors import InputError, about
from lowshot.io.image_names import is_image_name
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.predictions import FIRST_COLUMNS
from lowshot.io.readers.columns import Column, Table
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
        if len(contents.images) > MAX_ROWS:
            raise InputError(f"holds more than {MAX_ROWS:,} images")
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


def _find_lists(root: Path, names: Sequence[Path], request: Request) -> dict[Path, tuple[Table, Column]]:
    """The tables directly in the folder that list images, each with its column of files.

    A sample submission and earlier predictions are not among them, since their labels are not true ones.
    """
    lists = {}
    for name in names:
        if len(name.parts) > 1 or name.suffix.lower() != ".csv" or "submission" in name.name.lower():
            continue
        with suppress(InputError):  # Other tables may lie there too.
            table = open_csv(root / name, request.table)
            first_names = tuple(column.name for column in table.columns[: len(FIRST_COLUMNS)])
            if first_names != FIRST_COLUMNS and (files := find_image_column(table, request)):
                lists[name] = (table, files)
    return lists


def _read_lists(tables: dict[Path, tuple[Table, Column]], request: Request) -> ImageSet | None:
    """All the labelled lists as one. An image that several of them name counts once."""
    lists = {}
    for name, (table, files) in tables.items():
        if len(table.columns) > 1:
            with about(name):
                lists[name] = read_image_table(table, files, request)
    lists = {name: images for name, images in lists.items() if images.labels is not None}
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
            raise InputError(f"{first_path} and {path} label the images differently; give one of them as the data")
        for source, item, label in rows:
            if source not in earlier:
                sources.append(source)
                items.append(item)
                labels.append(label)
        earlier.update((source, label) for source, _, label in rows)
    return replace(first, sources=sources, items=items, labels=text_labels(labels))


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

    Lists in the folder give the labels if it has images/, or has no class folders.
    """
    contents = _walk(root)
    classes = _class_names({path.parts[:-1] for path in contents.images})
    labels = text_labels([classes[path.parts[:-1]] for path in contents.images]) if any(classes.values()) else None
    images = ImageSet([root / path for path in contents.images], list(map(_text, contents.images)), labels)

    has_images_folder = (root / "images").is_dir()
    has_class_folders = len(set(classes.values()) - {""}) > 1
    lists = _find_lists(root, contents.other_files, request) if has_images_folder or not has_class_folders else {}
    # Where labels are not needed, a faulty list costs only the labels.
    with nullcontext() if request.needs_own_labels else suppress(InputError):
        if listed := _read_lists(lists, request):
            images = _with_listed_labels(images, listed, in_list_order=has_images_folder)
    list_files = [root / name for name in lists]
    used = {*images.sources, *list_files}
    other_files = [_text(path) for path in contents.other_files if root / path not in used]
    if not images:
        raise InputError("holds no images" + (f", only {listing(other_files, 3)}" if other_files else ""))

    left_out = {"Empty folders": list(map(_text, contents.empty_folders)), "Not images": other_files}
    notes = [f"{what}: {listing(names)}" for what, names in left_out.items() if names]
    return replace(images, notes=notes, files=list_files, labels_are_text=True)
