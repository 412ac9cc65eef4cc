"""From the data that `evaluate` is given to a split of its classes and rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.data.labels import match_labels
from lowshot.data.split import Split, make_split
from lowshot.errors import InputError, about
from lowshot.evaluation.imagenet import BenchmarkFiles, imagenet_split
from lowshot.images.encoder import Encoder
from lowshot.images.origin import check_same_origin, white_level_of
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.sources import is_path, open_data
from lowshot.io.text_files import read_class_list
from lowshot.model.inputs import as_dataset

Opened = Dataset | ImageSet


@dataclass(frozen=True)
class Source:
    """Data as the user gave it.

    Attributes:
        data: anything that `open_data` takes.
        labels: its labels or their file, or None if it has its own.
    """

    data: Any
    labels: Any = None

    @classmethod
    def of_test(cls, test: Any) -> "Source":
        """Returns the source of `evaluate`'s `test`: data with labels of its own, or a pair of data and labels."""
        is_pair = isinstance(test, (tuple, list)) and len(test) == 2
        return cls(*test) if is_pair else cls(test)

    @property
    def path(self) -> Path | None:
        """The data's file or folder, if it has one."""
        return Path(self.data) if is_path(self.data) else None

    def open(self, table: TableOptions) -> Opened:
        """Read features, or list images, with their labels. `table` says how to read a table."""
        labels = Path(self.labels) if is_path(self.labels) else self.labels
        return open_data(self.data, labels, need_labels=True, table=table)


def open_sources(source: Source, test_source: Source | None, table: TableOptions) -> tuple[Opened, Opened | None]:
    """Open the data and the test data. No image is decoded yet.

    Args:
        source: the data.
        test_source: the test data, if there is any.
        table: how to read either, if it is a table.

    Returns:
        Both. The test data has the data's columns in the data's order, and its labels are spelled as the data's are.
    """
    data = source.open(table)
    if test_source is None:
        return data, None
    columns = data.columns if isinstance(data, Dataset) else None
    test = test_source.open(replace(table, feature_columns=columns))
    with about(test_source.path or "the test data"):
        if columns and isinstance(test, Dataset) and test.columns and test.columns != columns:
            missing = [name for name in columns if name not in test.columns]
            raise InputError(f"lacks the data's columns {listing(missing)}" if missing else "has other columns")
        labels = match_labels(test.labels, np.asarray(data.labels), data.labels_are_text or test.labels_are_text)
    return data, replace(test, labels=labels)


def read_features(
    opened: Opened, opened_test: Opened | None, encoder: Encoder, device: str, verbose: bool
) -> tuple[Dataset, Dataset | None]:
    """Embed any images, name those that cannot be read, and refuse test features of another origin.

    Args:
        opened: the data, from `open_sources`.
        opened_test: the test data, if there is any.
        encoder: for images. Test images get the white level of the data.
        device: where it runs.
        verbose: whether to show progress on standard error.

    Returns:
        Both as features.
    """
    data = as_dataset(opened, encoder, device, verbose).reported()
    if opened_test is None:
        return data, None
    if data.origin and encoder.white_level is None:
        encoder = Encoder.matching(data.origin, data.backbone or encoder.backbone_spec)
    with about("the test data"):
        test = as_dataset(opened_test, encoder, device, verbose).reported()
        check_same_origin(test.origin, data.origin)
    return data, test


def without_features(data: Opened) -> Dataset:
    """Returns the labels with features of no width, so that classes can be checked before images are embedded."""
    return Dataset(np.empty((len(data.items), 0)), data.labels, data.items, labels_are_text=data.labels_are_text)


@dataclass(frozen=True)
class SplitOptions:
    """The arguments of `evaluate` that decide the split.

    Attributes:
        base_classes: their labels, a text file of them, or None to choose them.
        benchmark: the ImageNet benchmark's files, which then decide the classes and the shots.
        benchmark_part: 1 for its validation classes, or 2 for its test classes.
        shots: the most rows that a novel class will be given.
        ways: for N-way episodes, N.
        min_rows: classes with fewer rows are left out.
        seed: decides the random classes and queries.
    """

    base_classes: Any
    benchmark: BenchmarkFiles | None
    benchmark_part: int
    shots: int
    ways: int | None
    min_rows: int
    seed: int

    def _base_labels(self, data: Dataset, test: Dataset | None) -> np.ndarray | None:
        if self.base_classes is None:
            return None
        known = np.unique(np.concatenate([np.asarray(part.labels) for part in (data, test) if part is not None]))
        if is_path(self.base_classes):
            with about(self.base_classes):
                return read_class_list(Path(self.base_classes), known)
        if not isinstance(self.base_classes, Iterable):
            raise InputError(f"base_classes must be a list of labels or a file of them, got {self.base_classes!r}")
        given = list(self.base_classes)
        with about("base_classes"):
            return match_labels(given, known, data.labels_are_text) if given else known[:0]

    def split(self, data: Dataset, test: Dataset | None, name: Path | None) -> Split:
        """Divide the classes and rows.

        Args:
            data: the data, from `open_sources`, as features.
            test: the test data, if there is any.
            name: the data's file or folder, for messages.

        Returns:
            The split.
        """
        rows = (data.features, np.asarray(data.labels))
        test_rows = None if test is None else (test.features, np.asarray(test.labels))
        if self.benchmark and test_rows is not None:
            return imagenet_split(self.benchmark, self.benchmark_part, rows, test_rows, self.shots)
        base = self._base_labels(data, test)
        with about(name):
            return make_split(rows, base, self.shots, self.seed, test_rows, ways=self.ways, min_rows=self.min_rows)


def item_names(data: Dataset, test: Dataset | None) -> np.ndarray:
    """Returns the file name or row number of each row of `data` and then of `test`, as Python objects."""
    items = [*data.items, *(test.items if test else ())]
    return np.array([item.item() if isinstance(item, np.generic) else item for item in items], dtype=object)


def data_notes(data: Dataset, split: Split, min_rows: int) -> list[str]:
    """Says what an evaluation left out, and how it scaled deep images.

    Args:
        data: what was read.
        split: what was made of it.
        min_rows: the size below which classes were left out.

    Returns:
        A sentence on columns and one on classes, where any were left out, and one on the white level.
    """
    notes = []
    if data.ignored_columns:
        notes.append(f"Columns left out: {listing(list(data.ignored_columns))}.")
    if min_rows > 1:
        left_out = np.setdiff1d(np.asarray(data.labels), split.names).tolist()
        if left_out:
            notes.append(f"Left out, with fewer than {min_rows} rows: {listing(left_out)}.")
    level = data.origin and white_level_of(data.origin)
    if isinstance(level, float):
        notes.append(f"White level: {level:.10g}.")
    return notes
