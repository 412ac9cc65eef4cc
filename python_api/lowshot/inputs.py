"""Whatever a user gives as data, as features."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from lowshot.data.arrays import as_features, as_labels
from lowshot.data.atomic import PathLike, atomic_write
from lowshot.data.feature_files import Pixels, read_contents, read_labels
from lowshot.devices import choose_device
from lowshot.errors import InputError, about
from lowshot.images import sources
from lowshot.images.sources import ImageSet, listing
from lowshot.progress import note

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone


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
        arrays: dict[str, Any] = {"features": self.features, "items": np.array(self.items), "labels": self.labels}
        with atomic_write(path) as stream:
            np.savez(stream, **{name: array for name, array in arrays.items() if array is not None})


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
        return sources.from_folder(path)
    if sources.is_image_name(path):
        return ImageSet([path], [path.name], None)
    if suffix == ".json":
        return sources.from_json(path)
    if suffix in (".csv", ".tsv", ".txt") and sources.is_image_list(path):
        return sources.from_csv(path)
    features, labels = read_contents(path)
    if isinstance(features, Pixels):
        return sources.from_array(features.array, labels)
    return _table(features, labels)


def open_data(source: Any, labels: Any = None, need_labels: bool = False) -> ImageSet | Dataset:
    """`source` is a path, image files, uint8 images or features. `labels` may be a path too, and wins over its own."""
    if isinstance(labels, os.PathLike):
        with about(labels):
            labels = read_labels(Path(labels))
    with about(source if is_path(source) else None):
        if is_path(source):
            data = _open_path(Path(source))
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
        return sources.from_array(np.asarray(source), None)
    return _table(source, None)


def _embedded(data: ImageSet, backbone: "Backbone", device: torch.device, verbose: bool) -> Dataset:
    from lowshot.images.embedding import embed_images

    features, unreadable, computed = embed_images(data, backbone, device, verbose)
    readable = data.places_except(unreadable)
    labels = None if data.labels is None else data.labels[readable]
    if labels is not None and len(lost := np.setdiff1d(np.asarray(data.labels), labels)):
        data = replace(data, notes=[*data.notes, f"Classes with no readable image: {listing(lost.tolist())}"])
    return Dataset(
        as_features(features), labels, [data.items[i] for i in readable], backbone, data, unreadable, computed
    )


def read_data(
    source: Any, labels: Any, backbone: Callable[[], "Backbone"], device: str, verbose: bool, need_labels: bool = False
) -> Dataset:
    """As `open_data`, with images embedded. `backbone` is called only for them."""
    data = open_data(source, labels, need_labels)
    return data if isinstance(data, Dataset) else _embedded(data, backbone(), choose_device(device), verbose)


def open_images(source: Any, labels: Any = None, need_labels: bool = False) -> ImageSet:
    data = open_data(source, labels, need_labels)
    if not isinstance(data, ImageSet):
        raise InputError(f"{source if is_path(source) else 'images'}: holds features, not images")
    return data


def backbone_named(spec: "PathLike | Backbone | None") -> Callable[[], "Backbone"]:
    @cache
    def load() -> "Backbone":
        from lowshot.images.backbone import Backbone, load_backbone

        return spec if isinstance(spec, Backbone) else load_backbone(spec or "default")

    return load


def embed(
    images: Any, backbone: "PathLike | Backbone | None" = None, *, device: str = "auto", verbose: bool = False
) -> Dataset:
    """The features of a folder, list or array of images. `LowShotClassifier` takes the result as its `X`."""
    return read_data(open_images(images), None, backbone_named(backbone), device, verbose)
