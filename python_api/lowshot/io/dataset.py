"""Features, with their labels and where they came from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from lowshot.data.arrays import to_numpy
from lowshot.data.labels import as_labels
from lowshot.io.atomic import PathLike, atomic_write
from lowshot.io.image_sets import ImageSet
from lowshot.runtime.progress import note

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone


@dataclass(frozen=True)
class TableOptions:
    """How to read a table, where the file does not say."""

    label_column: str | int | None = None
    ignore_columns: str | Sequence[str | int] | None = None  # one string may hold several, between commas
    header: bool | None = None
    feature_columns: Sequence[str] | None = None  # a fitted model's; if the table has them all, only they are read


@dataclass(frozen=True)
class Dataset:
    """Features, and where they came from. Unreadable images have no row."""

    features: np.ndarray
    labels: np.ndarray | None
    items: Sequence[Any]  # each row's file name, or its number
    backbone: "Backbone | None" = None
    images: ImageSet | None = None  # all of them, readable or not
    unreadable: dict[int, str] = field(default_factory=dict)  # the reason, by place in `images`
    computed: int = 0  # images that were not in the cache
    columns: list[str] | None = None  # the features' names, if they came from a table that has them
    label_column: str | None = None  # the table's column that gave the labels
    ignored_columns: Sequence[str] = ()  # the table's columns that gave neither features nor labels
    labels_are_text: bool = False  # whether the labels were read from text, where "7" cannot be told from 7
    origin: dict[str, Any] | None = None  # the `Backbone.origin` that made the features, if that is known
    digests: np.ndarray | None = None  # uint8 [rows, 32]: the SHA-256 of each row's image, if it had one
    files: Sequence[Path] = ()  # the files that the features and labels were read from

    def input_files(self) -> list[Path]:
        """Every file that reading the data used, images included."""
        return [*self.files, *(self.images.input_files() if self.images else ())]

    @property
    def labelled(self) -> tuple[np.ndarray, np.ndarray]:
        return self.features, as_labels(self.labels, len(self.features))

    @property
    def problems(self) -> list[str]:
        if self.images is None:
            return []
        return [
            *self.images.notes,
            *(f"Unreadable: {self.images.items[i]}: {why}" for i, why in self.unreadable.items()),
        ]

    def reported(self) -> Self:
        """After printing its problems on standard error."""
        for problem in self.problems:
            note(problem)
        return self

    def save(self, path: PathLike) -> None:
        """As .npz, with arrays features, items and, if there are any, labels."""
        arrays: dict[str, Any] = {
            "features": to_numpy(self.features),
            "items": np.array(self.items),
            "labels": self.labels,
            "origin": None if self.origin is None else json.dumps(self.origin),
            "digests": self.digests,
        }
        with atomic_write(path) as stream:
            np.savez(stream, **{name: array for name, array in arrays.items() if array is not None})
