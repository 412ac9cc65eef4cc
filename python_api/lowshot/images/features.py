"""Whatever a user gives as data, as features. Images go through a backbone."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from lowshot.data.arrays import as_features
from lowshot.images.backbone import Backbone, load_backbone
from lowshot.io.atomic import PathLike
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.sources import open_data, open_images
from lowshot.runtime.devices import choose_device
from lowshot.runtime.torch_state import standard_torch_state


def _embedded(images: ImageSet, backbone: Backbone, device: torch.device, verbose: bool) -> Dataset:
    # It imports Pillow, which work on features alone must not need.
    from lowshot.images.embedding import embed_images

    embedded = embed_images(images, backbone, device, verbose)
    readable = images.places_except(embedded.unreadable)
    labels = None
    if images.labels is not None:
        labels = images.labels[readable]
        lost_classes = np.setdiff1d(images.labels, labels).tolist()
        if lost_classes:
            images = replace(images, notes=[*images.notes, f"Classes with no readable image: {listing(lost_classes)}"])
    return Dataset(
        features=as_features(embedded.features),
        labels=labels,
        items=[images.items[index] for index in readable],
        backbone=backbone,
        images=images,
        unreadable=embedded.unreadable,
        computed=embedded.computed,
        label_column=images.label_column,
        ignored_columns=images.ignored_columns,
        labels_are_text=images.labels_are_text,
        origin=backbone.origin,
        digests=embedded.digests,
    )


@standard_torch_state()
def read_data(
    source: Any,
    labels: Any,
    backbone: Callable[[], Backbone],
    device: str,
    verbose: bool,
    need_labels: bool = False,
    table: TableOptions | None = None,
) -> Dataset:
    """Opens any source as `open_data` does, and embeds it if it holds images.

    Args:
        source: a path, images or features.
        labels: labels or a file of them, in place of the source's own; or None.
        backbone: gives the backbone. It is called only for images.
        device: where to embed: "auto", "cpu", "cuda" or "cuda:N".
        verbose: whether to show progress.
        need_labels: whether to refuse a source that has no labels.
        table: how to read a table.

    Returns:
        Features [n, D], with their labels, names and origin. An unreadable image has no row.
    """
    data = open_data(source, labels, need_labels, table)
    if isinstance(data, Dataset):
        return data
    chosen_device = choose_device(device)
    return _embedded(data, backbone(), chosen_device, verbose)


def backbone_named(spec: PathLike | Backbone | None) -> Callable[[], Backbone]:
    """Puts off loading a backbone until images are met.

    Args:
        spec: a backbone, anything that `load_backbone` takes, or None for the default.

    Returns:
        A function that loads it, once.
    """

    @cache
    def load() -> Backbone:
        return spec if isinstance(spec, Backbone) else load_backbone(spec or "default")

    return load


def embed(
    images: Any, backbone: PathLike | Backbone | None = None, *, device: str = "auto", verbose: bool = False
) -> Dataset:
    """Turns images into features, which `LowShotClassifier` and `evaluate` take in place of the images.

    Features are cached by each image's content, so a second call costs little more than reading the files.

    Args:
        images: a folder, a file that lists images, or one image; a list of paths, bytes, PIL images or arrays; or an
            array [n, height, width] or [n, height, width, channels].
        backbone: "default", "fast", a timm name, `hf-hub:owner/name` or a folder that timm saved, each with `@size`
            if wished; or a backbone, or its file. The default is DINOv2-S, which is downloaded once.
        device: "auto", "cpu", "cuda" or "cuda:N".
        verbose: whether to show progress on standard error.

    Returns:
        A `Dataset`, with float32 `features` [n, D], `labels` [n] or None, each row's name in `items`, and the
        backbone and preprocessing in `origin`. An unreadable image has no row, and is named in `problems`.
        `save(path)` writes it to an .npz file.

    Raises:
        InputError: if the backbone cannot be loaded, or no image can be read.

    Example:
        An untrained network stands in here for a pretrained one, as in `embed("photos/", "fast")`.

        >>> from lowshot.images.networks import conv4
        >>> from lowshot.images.preprocessing import Preprocessing
        >>> backbone = Backbone.of("conv4", Preprocessing(size=16), conv4().state_dict())
        >>> photo = np.zeros((30, 40, 3), np.uint8)
        >>> data = embed([photo, b"not an image", photo + 200], backbone)
        >>> data.features.shape, list(data.unreadable)
        ((2, 64), [1])
    """
    return read_data(open_images(images), None, backbone_named(backbone), device, verbose)
