"""Whatever a user gives as data, as features. Images go through a backbone."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lowshot.data.arrays import as_features
from lowshot.io.atomic import PathLike
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.sources import open_data, open_images
from lowshot.runtime.devices import choose_device

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone


def _embedded(data: ImageSet, backbone: "Backbone", device: torch.device, verbose: bool) -> Dataset:
    from lowshot.images.embedding import embed_images

    features, unreadable, computed, digests = embed_images(data, backbone, device, verbose)
    readable = data.places_except(unreadable)
    labels = None if data.labels is None else data.labels[readable]
    if labels is not None and len(lost := np.setdiff1d(np.asarray(data.labels), labels)):
        data = replace(data, notes=[*data.notes, f"Classes with no readable image: {listing(lost.tolist())}"])
    return Dataset(
        as_features(features),
        labels,
        [data.items[i] for i in readable],
        backbone,
        data,
        unreadable,
        computed,
        origin=backbone.origin,
        digests=digests,
        labels_are_text=data.labels_are_text,
        label_column=data.label_column,
        ignored_columns=data.ignored_columns,
    )


def read_data(
    source: Any,
    labels: Any,
    backbone: Callable[[], "Backbone"],
    device: str,
    verbose: bool,
    need_labels: bool = False,
    table: TableOptions | None = None,
) -> Dataset:
    """As `open_data`, with images embedded. `backbone` is called only for them."""
    data = open_data(source, labels, need_labels, table)
    return data if isinstance(data, Dataset) else _embedded(data, backbone(), choose_device(device), verbose)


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
