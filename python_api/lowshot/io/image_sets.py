"""Finds images and their labels in the layouts that users hold. Nothing here decodes an image."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.data.arrays import MOST_ROWS
from lowshot.data.labels import as_labels
from lowshot.errors import InputError
from lowshot.io.text_files import LABEL_NAMES, open_text, plain_name, read_json, sample_records

# HEIC is here so that such photos are named as unreadable, and not passed over.
_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".avif",
    ".ppm",
    ".pgm",
    ".heic",
)
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_PARTS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True)
class ImageSet:
    sources: Sequence[Path] | np.ndarray  # files, or uint8 pixels [n, height, width] or [n, height, width, channels]
    items: Sequence[Any]  # what the user calls each image
    labels: np.ndarray | None  # "" for an image that has none, among others that do
    notes: list[str] = field(default_factory=list)
    files: Sequence[Path] = ()
    labels_are_text: bool = False
    label_column: str | None = None
    ignored_columns: Sequence[str] = ()

    def input_files(self) -> list[Path]:
        images = () if isinstance(self.sources, np.ndarray) else self.sources
        return [*self.files, *(image for image in images if isinstance(image, Path))]

    def __len__(self) -> int:
        return len(self.items)

    def at(self, places: np.ndarray) -> "ImageSet":
        chosen = places.tolist()
        sources = self.sources[places] if isinstance(self.sources, np.ndarray) else [self.sources[i] for i in chosen]
        labels = None if self.labels is None else self.labels[places]
        return ImageSet(sources, [self.items[i] for i in chosen], labels, self.notes)

    def places_except(self, places: Iterable[int]) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self)), list(places))

    def labelled(self) -> "ImageSet":
        if self.labels is None:
            raise InputError("has no labels; put the images in a folder for each class, or list them in a CSV")
        loose = np.flatnonzero(self.labels.astype(str) == "")
        if not len(loose):
            return self
        note = f"Left out, for lack of a class: {listing([self.items[i] for i in loose.tolist()])}"
        return replace(self.at(self.places_except(loose.tolist())), notes=[*self.notes, note])


def listing(names: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def is_image_name(name: object) -> bool:
    return str(name).strip().lower().endswith(_SUFFIXES)


def from_array(pixels: np.ndarray, labels: Any) -> ImageSet:
    if pixels.ndim == 2:  # as CIFAR's own files have them
        pixels = pixels.reshape(-1, 3, 32, 32)
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and pixels.shape[3] not in (1, 3, 4):
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.ndim not in (3, 4) or pixels.shape[3:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise InputError(f"images must have shape (n, height, width) with 1, 3 or 4 channels, got {pixels.shape}")
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind not in "biuf" or not 0 <= pixels.min() <= pixels.max() <= 255:
            raise InputError("images must hold values from 0 to 255, or from 0 to 1")
        pixels = np.rint(pixels * np.float32(255 if pixels.max() <= 1 else 1)).astype(np.uint8)
    pixels = pixels[..., 0] if pixels.shape[3:] == (1,) else pixels
    return ImageSet(pixels, range(len(pixels)), None if labels is None else as_labels(labels, len(pixels)))


def _text(path: Path) -> str:
    """A name that can be printed and saved, even if its bytes are not UTF-8."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _refuse(error: OSError) -> None:
    raise error


def from_folder(root: Path) -> ImageSet:
    """An image's label is the path of its folder. Top folders such as train/ and test/ are not part of it."""
    lists = sorted(path for path in root.glob("*.[cC][sS][vV]") if not path.name.startswith("."))
    sets = [from_csv(path) for path in lists if is_image_list(path)] if (root / "images").is_dir() else []
    if sets and all(part.labels is not None for part in sets):
        sources, items = [s for part in sets for s in part.sources], [i for part in sets for i in part.items]
        return ImageSet(sources, items, np.concatenate([np.asarray(part.labels) for part in sets]), files=lists)
    found, others, empty = list[Path](), list[str](), list[str]()
    for name, folders, files in os.walk(root, onerror=_refuse, followlinks=True):
        folder = Path(name).relative_to(root)
        above = {(root / path).resolve() for path in (folder, *folder.parents)}  # a link may lead back up
        folders[:], files = (
            sorted(name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_FILES)
            for names in ([name for name in folders if (root / folder / name).resolve() not in above], files)
        )
        found += [folder / file for file in files if is_image_name(file)]
        others += [_text(folder / file) for file in files if not is_image_name(file)]
        empty += [_text(folder)] * (not folders and not any(map(is_image_name, files)))
        if len(found) > MOST_ROWS:
            raise InputError(f"holds more than {MOST_ROWS:,} images")
    if not found:
        raise InputError("holds no images" + (f", only {listing(others, 3)}" if others else ""))
    nested = [path for path in found if len(path.parts) > 1]
    skipped = int(all(len(path.parts) > 2 and path.parts[0].lower() in _PARTS for path in nested))
    labels = np.array([_text(Path(*path.parts[skipped:-1])) if len(path.parts) > 1 else "" for path in found])
    notes = [f"{text}: {listing(names)}" for text, names in (("Empty folders", empty), ("Not images", others)) if names]
    return ImageSet([root / path for path in found], list(map(_text, found)), labels if nested else None, notes)


def _listed(path: Path, names: list[str], labels: np.ndarray | None) -> ImageSet:
    """Names are relative to the list's folder, or to images/ beside it."""
    names = [name.replace("\\", "/") for name in names]
    folders = [path.parent, path.parent / "images"]
    folder = max(folders, key=lambda folder: sum((folder / name).exists() for name in names[:100]))
    return ImageSet([folder / name for name in names], names, labels)


def _image_rows(path: Path) -> tuple[str, list[list[str]]]:
    """The separator, and those of the first rows that name an image. Names may hold spaces, so that is tried last."""
    for separators in ("\t;,|", " "):
        separator, records = sample_records(path, separators)
        if rows := [cells for _, cells in records if any(map(is_image_name, cells))]:
            break
    return separator, rows


def is_image_list(path: Path) -> bool:
    """Whether a table names image files. One that has fractions beside the names holds their features."""
    rows = _image_rows(path)[1]
    return bool(rows) and not any(re.fullmatch(r"-?\d*[.,]\d+(e.\d+)?", cell.strip()) for row in rows for cell in row)


def from_csv(path: Path) -> ImageSet:
    with open_text(path) as stream:
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(stream, delimiter=_image_rows(path)[0], skipinitialspace=True)
        ]
    rows = [row for row in rows if any(row)]
    first = next(place for place, row in enumerate(rows) if any(map(is_image_name, row)))
    header, rows = [plain_name(cell) for cell in rows[first - 1]] if first else [], rows[first:]
    file = next(column for column, cell in enumerate(rows[0]) if is_image_name(cell))
    others = [column for column, cell in enumerate(rows[0]) if cell and column != file]
    named = [column for column, name in enumerate(header) if name in LABEL_NAMES] or others
    if len(named) > 1:
        raise InputError("needs exactly one column called 'label'")
    if short := [row for row in rows if len(row) <= max([file, *named]) or not row[file]]:
        raise InputError(f"the row {listing(short[0])!r} lacks a file or a label")
    return _listed(path, [row[file] for row in rows], np.array([row[named[0]] for row in rows]) if named else None)


def from_json(path: Path) -> ImageSet:
    lists = read_json(path)
    try:
        names, labels = list(map(str, lists["image_names"])), np.array(lists["label_names"])[lists["image_labels"]]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError("needs lists image_names, label_names, and image_labels that index label_names") from error
    return _listed(path, names, as_labels(labels, len(names)))
