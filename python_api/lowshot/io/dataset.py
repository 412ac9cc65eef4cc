"""Features, with their labels and where they came from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from lowshot.data.arrays import to_numpy
from lowshot.data.labels import as_labels
from lowshot.errors import InputError
from lowshot.io.atomic import PathLike, atomic_write
from lowshot.io.image_sets import ImageSet, find_unlabelled
from lowshot.runtime.progress import note

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone

DIGEST_BYTES = 32  # The length of a SHA-256.


@dataclass(frozen=True)
class TableOptions:
    """How to read a table, where the file does not say. A column is given by its name, or by its number from 0.

    Attributes:
        label_column: the column of labels.
        ignore_columns: the columns to leave out. One string may hold several, between commas.
        header: whether a row of a text table names the columns.
        feature_columns: a fitted model's feature names. If the table has them all, exactly those are its features.
        encoding: that of a text file, such as "cp1250". Otherwise UTF-8, UTF-16 and Windows-1252 are told apart.
    """

    label_column: str | int | None = None
    ignore_columns: str | Sequence[str | int] | None = None
    header: bool | None = None
    feature_columns: Sequence[str] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.header not in (None, True, False):
            raise InputError(f"header must be True, False or None, got {self.header!r}")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError) as error:
            raise InputError(f"encoding must be a name such as 'cp1250' or 'utf-16', got {self.encoding!r}") from error


@dataclass(frozen=True)
class Dataset:
    """Features, and where they came from. Unreadable images have no row.

    Attributes:
        features: [rows, dimensions], as an array, or as a tensor if they were given on a GPU.
        labels: an array [rows], or None.
        items: each row's file name, or its number.
        backbone: what embedded the images.
        images: all the images, readable or not.
        unreadable: why an image could not be read, by its place in `images`.
        computed: how many images were not in the cache.
        columns: the features' names as written, if they came from a table that names them.
        label_column: the table's column that gave the labels.
        ignored_columns: the table's columns that gave neither features nor labels.
        labels_are_text: whether the labels were read from text or folder names, where "7" cannot be told from 7.
        origin: the `Backbone.origin` that made the features, if that is known.
        digests: uint8 [rows, 32], the SHA-256 of each row's image, if it had one.
        files: the files that the features and labels were read from.
        notes: what the reader left out, and why.
    """

    features: Any
    labels: np.ndarray | None
    items: Sequence[Any]
    backbone: "Backbone | None" = None
    images: ImageSet | None = None
    unreadable: dict[int, str] = field(default_factory=dict)
    computed: int = 0
    columns: list[str] | None = None
    label_column: str | None = None
    ignored_columns: Sequence[str] = ()
    labels_are_text: bool = False
    origin: dict[str, Any] | None = None
    digests: np.ndarray | None = None
    files: Sequence[Path] = ()
    notes: Sequence[str] = ()

    @property
    def labelled(self) -> tuple[Any, np.ndarray]:
        """The features [rows, dimensions] and their labels [rows], which must be there."""
        return self.features, as_labels(self.labels, len(self.features))

    @property
    def problems(self) -> list[str]:
        """A line for each thing that was left out. Unreadable images come last."""
        if self.images is None:
            return list(self.notes)
        unreadable = [f"Unreadable: {self.images.items[place]}: {why}" for place, why in self.unreadable.items()]
        return [*self.notes, *self.images.notes, *unreadable]

    def reported(self) -> Self:
        """This dataset, after printing its problems on standard error."""
        for problem in self.problems:
            note(problem)
        return self

    def input_files(self) -> list[Path]:
        """Every file that reading the data used, images included."""
        return [*self.files, *(self.images.input_files() if self.images else ())]

    def without_unlabelled(self) -> Self:
        """Without the rows of embedded images that had no class, and with a note that names them."""
        if self.labels is None:
            return self
        is_unlabelled, notes = find_unlabelled(self.labels, self.items)
        if not notes:
            return self
        rows = np.flatnonzero(~is_unlabelled)
        images = None if self.images is None else self.images.at(self.images.places_except(self.unreadable)[rows])
        return replace(
            self,
            features=self.features[rows],
            labels=self.labels[rows],
            items=[self.items[row] for row in rows.tolist()],
            digests=None if self.digests is None else self.digests[rows],
            images=None if images is None else replace(images, notes=[]),
            unreadable={},
            notes=[*self.problems, *notes],
        )

    def save(self, path: PathLike) -> None:
        """Write an .npz with arrays features and items and, where they are known, labels, origin and digests.

        Args:
            path: the file to write. An existing one is replaced only once the new one is complete.
        """
        arrays: dict[str, Any] = {
            "features": to_numpy(self.features),
            "items": np.array(self.items),
            "labels": self.labels,
            "origin": None if self.origin is None else json.dumps(self.origin),
            "digests": self.digests,
        }
        with atomic_write(path, ending=".npz") as stream:
            np.savez(stream, **{name: array for name, array in arrays.items() if array is not None})
