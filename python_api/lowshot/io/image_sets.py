"""Images that have been found but not decoded, with their labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.errors import InputError


def listing(names: Sequence[object], most: int = 10) -> str:
    """The first `most` of some names, for a message, and how many more there are."""
    shown = ", ".join(map(str, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def item_name(item: object) -> str:
    """An image's file name, or a row's number, for a message."""
    return item if isinstance(item, str) else f"row {item}"


def find_unlabelled(labels: np.ndarray, items: Sequence[Any]) -> tuple[np.ndarray, list[str]]:
    """Find the images whose label is "".

    Returns:
        A mask [images] that is true for them, and a note that names them, if there are any.
    """
    is_unlabelled = labels == "" if labels.dtype.kind == "U" else np.zeros(len(labels), bool)
    names = [items[place] for place in np.flatnonzero(is_unlabelled).tolist()]
    return is_unlabelled, [f"Left out, for lack of a class: {listing(names)}"] if names else []


@dataclass(frozen=True)
class ImageSet:
    """Images that have been found but not decoded.

    Attributes:
        sources: each image as a Path, bytes, a PIL image or an array; or all as one array. Arrays have any dtype,
            and each image in them is [height, width] or [height, width, channels].
        items: what the user calls each image: its file name, or its number.
        labels: an array [images], with "" for an image that has none among others that do.
        notes: what was left out, and why.
        files: the lists and archives that were read to find the images.
        labels_are_text: whether the labels were read from text or folder names, where "7" cannot be told from 7.
        label_column: the list's column that gave the labels.
        ignored_columns: the list's columns that gave neither images nor labels.
    """

    sources: Sequence[Any] | np.ndarray
    items: Sequence[Any]
    labels: np.ndarray | None
    notes: list[str] = field(default_factory=list)
    files: Sequence[Path] = ()
    labels_are_text: bool = False
    label_column: str | None = None
    ignored_columns: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.items)

    def input_files(self) -> list[Path]:
        """Every file that reading the images used, or will use."""
        images = () if isinstance(self.sources, np.ndarray) else self.sources
        return [*self.files, *(image for image in images if isinstance(image, Path))]

    def at(self, places: np.ndarray) -> "ImageSet":
        """The images at `places`, an array of integers, in that order."""
        chosen = places.tolist()
        sources = self.sources[places] if isinstance(self.sources, np.ndarray) else [self.sources[i] for i in chosen]
        labels = None if self.labels is None else self.labels[places]
        return replace(self, sources=sources, items=[self.items[i] for i in chosen], labels=labels)

    def places_except(self, places: Iterable[int]) -> np.ndarray:
        """The places of all images but those at `places`, in order."""
        return np.setdiff1d(np.arange(len(self)), list(places))

    def labelled(self) -> "ImageSet":
        """Only the images that have a label, with a note that names the others."""
        if self.labels is not None:
            is_unlabelled, notes = find_unlabelled(self.labels, self.items)
            if not notes:
                return self
            if not is_unlabelled.all():
                return replace(self.at(np.flatnonzero(~is_unlabelled)), notes=[*self.notes, *notes])
        raise InputError("has no labels; put the images in a folder for each class, or list them in a CSV")
