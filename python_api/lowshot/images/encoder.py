"""The encoder, which turns images into features. It knows nothing of the files and tables that listed them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from lowshot.data.arrays import as_features
from lowshot.errors import InputError
from lowshot.images.backbone import Backbone, load_backbone
from lowshot.images.origin import PER_IMAGE, WhiteLevel, white_level_of
from lowshot.io.atomic import PathLike
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet, listing
from lowshot.runtime.devices import choose_device
from lowshot.runtime.torch_state import standard_torch_state


def _checked_white_level(level: Any) -> WhiteLevel:
    if level is None or (isinstance(level, str) and level == PER_IMAGE):
        return level
    if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) < math.inf:
        raise InputError(f"white_level must be a number above 0, such as 4095, or {PER_IMAGE!r}; got {level!r}")
    return float(level)


@dataclass
class Encoder:
    """All that decides an image's features: a backbone, and the white level of deep images.

    Args:
        backbone_spec: a backbone, anything that `load_backbone` takes, or None for the default. It is loaded only
            when it is needed, so an encoder that never meets an image costs nothing.
        white_level: the value of a deep image that stands for white. None takes it from each set of images, and
            "per-image" scales each image by its own values.
        is_fitted: whether new features will be compared with earlier ones. A level that is taken from new images is
            then a guess, so a note states it.
    """

    backbone_spec: PathLike | Backbone | None = None
    white_level: WhiteLevel = None
    is_fitted: bool = False

    def __post_init__(self) -> None:
        self.white_level = _checked_white_level(self.white_level)

    @classmethod
    def matching(cls, origin: dict[str, Any], backbone: PathLike | Backbone | None) -> "Encoder":
        """Returns the encoder for images that are to be compared with features of `origin`, which `backbone` made."""
        return cls(backbone, white_level_of(origin), is_fitted=True)

    @cached_property
    def backbone(self) -> Backbone:
        """The backbone, loaded on first use."""
        spec = self.backbone_spec
        return spec if isinstance(spec, Backbone) else load_backbone(spec or "default")

    @standard_torch_state()
    def encode(self, images: ImageSet, device: str, verbose: bool = False) -> Dataset:
        """Turns images into features.

        Args:
            images: at least one.
            device: "auto", "cpu", "cuda" or "cuda:N".
            verbose: whether to show progress.

        Returns:
            Features [n, D], with their labels, names and origin. An image that cannot be read, or that the white level
            would clip badly, has no row and is named in `unreadable`.

        Raises:
            InputError: if the backbone cannot be loaded, or no image can be read.
        """
        # The pipeline imports Pillow, which work on features alone must not need.
        from lowshot.images.pipeline import embed_images

        chosen_device = choose_device(device)
        embedded, white_level = embed_images(images, self.backbone, self.white_level, chosen_device, verbose)
        labels = None
        if images.labels is not None:
            labels = images.labels[embedded.places]
            if lost_classes := np.setdiff1d(images.labels, labels).tolist():
                lost_note = f"Classes with no readable image: {listing(lost_classes)}"
                images = replace(images, notes=[*images.notes, lost_note])
        return Dataset(
            features=as_features(embedded.features),
            labels=labels,
            items=[images.items[place] for place in embedded.places.tolist()],
            backbone=self.backbone,
            images=images,
            unreadable=embedded.unreadable,
            computed=embedded.computed,
            label_column=images.label_column,
            ignored_columns=images.ignored_columns,
            labels_are_text=images.labels_are_text,
            origin=self.backbone.origin | {"white_level": white_level},
            digests=embedded.digests,
            notes=self._notes_on_level(white_level),
        )

    def _notes_on_level(self, used: WhiteLevel) -> list[str]:
        # At 255 the values were taken as they are, so nothing was guessed.
        if not self.is_fitted or used in (self.white_level, 255):
            return []
        return [f"The training images had 8 bits, so these deeper ones set their own white level: {used:.10g}"]
