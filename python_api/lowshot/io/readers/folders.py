"""Finds the images in a folder, and their labels: from class folders, or from lists that lie beside them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lowshot.data.arrays import MAX_ROWS
from lowshot.data.labels import text_labels
from lowshot.errors import InputError, about
from lowshot.io.image_names import is_image_name
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.readers.columns import Kind
from lowshot.io.readers.request import Request
from lowshot.io.readers.roles import LABEL_OPTION, ONE_HOT_LIST, assign_roles
from lowshot.io.readers.tables import open_table, read_table
from lowshot.io.text_files import LABEL_NAMES, plain_name

# These label the images of the folder that they lie in, at any depth. Hugging Face and Roboflow write them.
_LABEL_FILES = ("metadata.csv", "metadata.jsonl", ONE_HOT_LIST)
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


def _read_list(root: Path, name: Path, beside_classes: bool, request: Request) -> ImageSet | None:
    """The images that a file in the folder lists, or None if it is no list whose labels can be true ones."""
    is_label_file = name.name in _LABEL_FILES
    is_top_csv = len(name.parts) == 1 and name.suffix.lower() == ".csv" and "submission" not in name.name.lower()
    if not (is_label_file or is_top_csv):
        return None
    try:
        table = open_table(root / name, request.table)
        roles = assign_roles(table, replace(request, need_labels=False))
    except InputError:
        if is_label_file:
            raise
        return None  # Other tables may lie there too.
    names = [column.name for column in table.columns]
    # These are the columns of lowshot's predictions and suggestions.
    if roles.images is None or ("item" in names and ("probability" in names or "guess" in names)):
        return None
    # Beside class folders, a column that is merely left over is more likely a split or an author.
    if beside_classes and not is_label_file and (roles.is_label_guessed or roles.label is None):
        return None
    is_unlabelled = len(names) == 1 or (roles.label is not None and roles.label.kind is Kind.EMPTY)
    images = read_table(table, replace(request, need_labels=False) if is_unlabelled else request)
    assert isinstance(images, ImageSet)
    items = [_text(name.parent / item) for item in images.items] if len(name.parts) > 1 else images.items
    return replace(images, items=items, notes=[f"{_text(name)}: {note}" for note in images.notes])


def _merge_lists(lists: dict[Path, ImageSet]) -> ImageSet:
    """Labelled lists as one. An image that several of them name counts once."""
    first_path, first = next(iter(lists.items()))
    rows: list[tuple[Path, str, str]] = []
    for path, images in lists.items():
        assert images.labels is not None
        earlier = {source: label for source, _, label in rows}
        new_rows = list(zip(images.sources, images.items, images.labels.tolist(), strict=True))
        disagrees = any(earlier.get(source, label) != label for source, _, label in new_rows)
        if disagrees or str(images.label_column).lower() != str(first.label_column).lower():
            raise InputError(f"{first_path} and {path} label the images differently; give one of them as the data")
        rows += [row for row in new_rows if row[0] not in earlier]
    sources, items, labels = map(list, zip(*rows, strict=True))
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


def _outranks_folders(lists: dict[Path, ImageSet], listed: ImageSet, found: ImageSet, request: Request) -> bool:
    """Whether lists give the labels where there are class folders too. If that is in doubt, they must not disagree."""
    assert listed.labels is not None
    assert found.labels is not None
    is_named = listed.label_column is None or plain_name(listed.label_column) in LABEL_NAMES
    if request.table.label_column is not None or (is_named and all(name.name in _LABEL_FILES for name in lists)):
        return True
    folder_of = dict(zip(found.sources, found.labels.tolist(), strict=True))
    pairs = {(label, folder_of.get(source)) for source, label in zip(listed.sources, listed.labels, strict=True)}
    labels = [label for label, folder in pairs if label and folder]
    if len(set(labels)) < len(labels):
        raise InputError(
            f"the folders and column {listed.label_column!r} of {next(iter(lists))} label the images differently; "
            f"name that column with {LABEL_OPTION}, or move the file away"
        )
    return False


def _with_labels_of_lists(root: Path, found: ImageSet, names: Sequence[Path], request: Request) -> ImageSet:
    """The images that were found in a folder, with the labels that any lists among the files `names` give them."""
    has_images_folder = (root / "images").is_dir()
    beside_classes = not has_images_folder and found.labels is not None and len(set(found.labels) - {""}) > 1
    lists = {}
    for name in names:
        with about(name):
            if images := _read_list(root, name, beside_classes, request):
                lists[name] = images
    files = [root / name for name in lists]
    lists = {name: images for name, images in lists.items() if images.labels is not None}
    if lists:
        listed = _merge_lists(lists)
        if not beside_classes or _outranks_folders(lists, listed, found, request):
            notes = [note for images in lists.values() for note in images.notes]
            found = replace(_with_listed_labels(found, listed, in_list_order=has_images_folder), notes=notes)
    return replace(found, files=files)


def read_folder(root: Path, request: Request) -> ImageSet:
    """Every image in a folder or below it. Those in a folder whose name starts with `_` take no label from folders."""
    contents = _walk(root)
    folders = {path.parts[:-1] for path in contents.images}
    classes = _class_names({parts for parts in folders if not any(part.startswith("_") for part in parts)})
    names = [classes.get(path.parts[:-1], "") for path in contents.images]
    labels = text_labels(names) if any(names) else None
    images = ImageSet([root / path for path in contents.images], list(map(_text, contents.images)), labels)
    try:
        images = _with_labels_of_lists(root, images, contents.other_files, request)
    except InputError:
        if request.needs_own_labels:
            raise
        # Where labels are not needed, a faulty list costs only the labels. It is still an input, not to be overwritten.
        images = replace(images, files=[root / path for path in contents.other_files if path.suffix == ".csv"])
    used = {*images.sources, *images.files}
    other_files = [_text(path) for path in contents.other_files if root / path not in used]
    if not images:
        raise InputError("holds no images" + (f", only {listing(other_files, 3)}" if other_files else ""))

    left_out = {"Empty folders": list(map(_text, contents.empty_folders)), "Not images": other_files}
    notes = [f"{what}: {listing(names)}" for what, names in left_out.items() if names]
    return replace(images, notes=[*images.notes, *notes], labels_are_text=True)
