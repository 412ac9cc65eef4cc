"""Whatever a user gives as data, as features."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.data.arrays import as_features
from lowshot.data.labels import as_labels
from lowshot.errors import InputError, about
from lowshot.io import image_sets
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.feature_files import Pixels, read_contents, read_labels
from lowshot.io.image_sets import ImageSet


def is_path(source: object) -> bool:
    return isinstance(source, (str, os.PathLike))


def _table(source: Any, labels: Any) -> Dataset:
    features, names = as_features(source), list(getattr(source, "columns", ()))
    is_named = len(set(names)) == features.shape[1] and all(
        isinstance(name, str) and not name.isdecimal() for name in names
    )
    return Dataset(features, labels, range(len(features)), columns=names if is_named else None)


def _open_path(path: Path) -> ImageSet | Dataset:
    path.stat()
    suffix = path.suffix.lower()
    if path.is_dir():
        return image_sets.from_folder(path)
    if image_sets.is_image_name(path):
        return ImageSet([path], [path.name], None)
    if suffix == ".json":
        return image_sets.from_json(path)
    if suffix in (".csv", ".tsv", ".txt") and image_sets.is_image_list(path):
        return image_sets.from_csv(path)
    features, labels = read_contents(path)
    if isinstance(features, Pixels):
        return image_sets.from_array(features.array, labels)
    data = _table(features, labels)
    if suffix == ".npz":
        with np.load(path) as arrays:
            origin = json.loads(arrays["origin"].item()) if "origin" in arrays else None
            items = arrays["items"].tolist() if "items" in arrays else data.items
            data = replace(data, items=items, origin=origin, digests=arrays.get("digests"))
    return data


def open_data(
    source: Any, labels: Any = None, need_labels: bool = False, table: TableOptions | None = None
) -> ImageSet | Dataset:
    """`source` is a path, image files, uint8 images or features. `labels` may be a path too, and wins over its own."""
    if isinstance(labels, os.PathLike):
        with about(labels):
            labels = read_labels(Path(labels))
    with about(source if is_path(source) else None):
        if is_path(source):
            data = _open_path(Path(source))
            is_text = Path(source).is_dir() or Path(source).suffix.lower() in (".csv", ".tsv", ".txt")
            data = replace(data, files=[*data.files, Path(source)], labels_are_text=is_text)
        elif isinstance(source, (Dataset, ImageSet)):
            data = source
        elif _is_files(source):
            data = ImageSet(list(map(Path, source)), list(map(str, source)), None)
        else:
            data = _in_memory(source)
        if labels is not None:
            data = replace(
                data,
                labels=as_labels([labels] * len(data.items) if isinstance(labels, str) else labels, len(data.items)),
            )
        if need_labels and isinstance(data, ImageSet):
            return data.labelled()
        if need_labels and data.labels is None and is_path(source):
            raise InputError("has no array or column called 'labels' or 'label'; add one, or give --labels")
        return replace(data, labels=as_labels(data.labels, len(data.items))) if need_labels else data


def _is_files(source: Any) -> bool:
    is_list = isinstance(source, (list, tuple)) or getattr(source, "ndim", 0) == 1
    return is_list and len(source) > 0 and all(map(is_path, source))


def _in_memory(source: Any) -> ImageSet | Dataset:
    if len(getattr(source, "shape", ())) in (3, 4) and str(source.dtype).endswith("uint8"):
        return image_sets.from_array(np.asarray(source), None)
    return _table(source, None)


def open_images(
    source: Any, labels: Any = None, need_labels: bool = False, table: TableOptions | None = None
) -> ImageSet:
    data = open_data(source, labels, need_labels, table)
    if not isinstance(data, ImageSet):
        raise InputError(f"{source if is_path(source) else 'images'}: holds features, not images")
    return data
