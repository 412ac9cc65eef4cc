"""Finds the image files that a list names."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lowshot.data.labels import as_labels, canonical_text
from lowshot.errors import InputError
from lowshot.io.image_names import is_image_name
from lowshot.io.image_sets import ImageSet
from lowshot.io.predictions import as_spreadsheet_text
from lowshot.io.readers.request import Request
from lowshot.io.text_files import read_json

_SAMPLE_NAMES = 100

Index = dict[str, list[Path]]


def without_apostrophe(cell: str) -> str:
    """A cell without the apostrophe that lowshot writes before text which a spreadsheet would run."""
    return cell[1:] if as_spreadsheet_text(cell[1:]) == cell else cell


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name)
    except (OSError, ValueError):
        return []


def _index(folders: Sequence[Path]) -> Index:
    """The images directly in some folders, by their names with and without the ending."""
    index: Index = defaultdict(list)
    for folder in folders:
        for entry in _entries(folder):
            if is_image_name(entry.name):
                name = canonical_text(entry.name)
                index[name].append(folder / entry.name)
                index[name.rpartition(".")[0]].append(folder / entry.name)
    return index


def _likely_folders(path: Path) -> list[Path]:
    """Where the images of a list may be: beside it, in images/, or in a folder that is named after it."""
    names = [".", "images", path.stem, f"{path.stem}_images", f"images/{path.stem}"]
    stem = path.stem.lower()
    if "test" in stem or "submission" in stem:
        names.append("test")
    elif "train" in stem or stem == "labels":
        names.append("train")
    return [path.parent / name for name in names if os.path.isdir(path.parent / name)]  # noqa: PTH112


class ImageFinder:
    """Finds files from their names in a list. A name may lack its ending, and its class's folder, and
    may start with folders that are not on this machine.

    Args:
        path: the list's file. With None, names are relative to the current folder.
    """

    def __init__(self, path: Path | None) -> None:
        self._folders = [Path()] if path is None else _likely_folders(path)
        self._indexes: dict[Path, Index] = {}
        self._subfolder_indexes: dict[Path, Index] = {}

    def _matches(self, folder: Path, name: str, label: str = "") -> list[Path]:
        path = folder / name
        if os.path.isfile(path):  # noqa: PTH113  Path.is_file raises at text that is too long to be a name.
            return [path]
        if path.parent not in self._indexes:
            self._indexes[path.parent] = _index([path.parent])
        if found := self._indexes[path.parent].get(canonical_text(path.name)):
            return found
        if label and (found := self._matches(folder / label, name)):
            return found
        # Labelling tools export the paths that their own server had, such as /data/upload/1/0.png.
        is_elsewhere = not any(os.path.isdir((likely / name).parent) for likely in self._folders)  # noqa: PTH112
        if is_elsewhere and path.name not in ("", name):
            return self._matches(folder, path.name, label)
        # The list's own folder may be a home folder, too large to look through.
        if folder not in self._folders[1:]:
            return []
        if folder not in self._subfolder_indexes:
            self._subfolder_indexes[folder] = _index([Path(entry) for entry in _entries(folder) if entry.is_dir()])
        return self._subfolder_indexes[folder].get(canonical_text(name), [])

    def _count_found(self, folder: Path, names: Sequence[str]) -> tuple[int, int]:
        """How many of the names lead to images, and how many of those lie in the folder itself."""
        matches = [self._matches(folder, without_apostrophe(name).replace("\\", "/")) for name in names if name]
        images = [found[0] for found in matches if found and (is_image_name(found[0]) or not found[0].suffix)]
        return len(images), sum(image.parent == folder for image in images)

    def finds_most(self, names: Sequence[str]) -> bool:
        """Whether at least half of some names lead to files in one of the likely folders."""
        return any(2 * self._count_found(folder, names)[0] >= max(len(names), 1) for folder in self._folders)

    def find_all(self, names: Sequence[str], labels: np.ndarray | None) -> list[Path]:
        """The file of each name, looking in a folder named for its label too. A missing one is reported on decoding."""
        folder = max(self._folders, key=lambda folder: self._count_found(folder, names[:_SAMPLE_NAMES]))
        paths = []
        first_names: dict[Path, str] = {}
        for place, name in enumerate(names):
            found = self._matches(folder, name, "" if labels is None else str(labels[place]))
            if len(found) > 1:
                raise InputError(f"{name!r} could be {found[0]} or {found[1]}; write the name in full")
            paths.append(found[0] if found else folder / name)
            first = first_names.setdefault(paths[-1], name)
            if first != name and len({(folder / n).parent.resolve() for n in (first, name) if "/" in n}) > 1:
                raise InputError(f"{first!r} and {name!r} could both be {paths[-1]}; write where each file is")
        return paths


def read_image_file(path: Path, request: Request) -> ImageSet:
    """One image, with no label."""
    return ImageSet([path], [path.name], None)


def read_json_list(path: Path, request: Request) -> ImageSet:
    """A JSON object with the lists image_names, image_labels and label_names."""
    lists = read_json(path)
    try:
        names = [str(name).replace("\\", "/") for name in lists["image_names"]]
        classes = as_labels(lists["label_names"], len(lists["label_names"]))
        labels = as_labels(classes[lists["image_labels"]], len(names))
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError("needs lists image_names, label_names, and image_labels that index label_names") from error
    if not names:
        raise InputError("lists no images")
    return ImageSet(ImageFinder(path).find_all(names, labels), names, labels)
