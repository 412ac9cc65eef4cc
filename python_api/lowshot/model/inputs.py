"""Brings data to a model: it is read, any images are encoded, and the features are checked against the model's."""

from dataclasses import dataclass, replace
from typing import Any

from lowshot.data.arrays import Features
from lowshot.errors import InputError
from lowshot.images.backbone import Backbone
from lowshot.images.encoder import Encoder
from lowshot.images.origin import check_same_origin, check_same_white_level, white_level_of
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.sources import open_data
from lowshot.io.text_files import plain_name
from lowshot.runtime.torch_state import standard_torch_state


def as_dataset(items: Dataset | ImageSet, encoder: Encoder | None, device: str, verbose: bool) -> Dataset:
    """Encodes images, and returns features as they are.

    Args:
        items: what `open_data` found.
        encoder: for images, or None if a model takes only features.
        device: where to encode: "auto", "cpu", "cuda" or "cuda:N".
        verbose: whether to show progress.

    Raises:
        InputError: for images without an encoder, or features that were made at another white level than its own.
    """
    if isinstance(items, Dataset):
        if encoder and items.origin:
            check_same_white_level(white_level_of(items.origin), encoder.white_level)
        return items
    if encoder is None:
        raise InputError("this model was fitted to features, so it cannot take images; embed them first")
    return encoder.encode(items, device, verbose)


@standard_torch_state()
def read_data(
    source: Any,
    labels: Any,
    encoder: Encoder | None,
    device: str,
    verbose: bool,
    need_labels: bool = False,
    table: TableOptions | None = None,
) -> Dataset:
    """Reads any source with `open_data`, and makes features of it with `as_dataset`. The arguments are theirs."""
    return as_dataset(open_data(source, labels, need_labels, table), encoder, device, verbose)


@dataclass(frozen=True)
class ExpectedInput:
    """The features that a model was fitted to.

    Attributes:
        width: their number.
        columns: their names, if they came from a table that has them.
        origin: the backbone, preprocessing and white level that made them, if that is known.
        backbone: the network that made them, if the model has it or can fetch it.
    """

    width: int
    columns: list[str] | None = None
    origin: dict[str, Any] | None = None
    backbone: Backbone | None = None

    @classmethod
    def of(cls, dataset: Dataset) -> "ExpectedInput":
        """Returns what a model that is fitted to `dataset` expects of later data."""
        backbone = dataset.backbone or Backbone.from_origin(dataset.origin)
        return cls(dataset.features.shape[1], dataset.columns, dataset.origin, backbone)

    @property
    def encoder(self) -> Encoder | None:
        """What turns images into these features, or None if the model takes only features."""
        return Encoder.matching(self.origin, self.backbone) if self.origin and self.backbone else None

    def after_adding(self, dataset: Dataset) -> "ExpectedInput":
        """Returns what the model expects once it has learned from `dataset`. Its first deep examples fix its level."""
        level = dataset.origin and white_level_of(dataset.origin)
        if self.origin is None or white_level_of(self.origin) is not None or not isinstance(level, float):
            return self
        return replace(self, origin=self.origin | {"white_level": level})

    def read(
        self, source: Any, labels: Any, device: str, verbose: bool, need_labels: bool, table: TableOptions | None = None
    ) -> Dataset:
        """Calls `read_data` with the model's encoder and columns."""
        table = replace(table or TableOptions(), feature_columns=self.columns)
        return read_data(source, labels, self.encoder, device, verbose, need_labels, table)

    def features(self, dataset: Dataset) -> Features:
        """Returns the data's features with their columns in the model's order, or refuses them if they do not fit."""
        features = dataset.features
        check_same_origin(dataset.origin, self.origin)
        if features.shape[1] != self.width:
            raise InputError(
                f"X has {features.shape[1]} features, but LowShotClassifier is expecting {self.width} features as input"
            )
        if not (dataset.columns and self.columns) or dataset.columns == self.columns:
            return features
        wanted = [plain_name(name) for name in self.columns]
        places = {plain_name(name): place for place, name in enumerate(dataset.columns)}
        if len(places) < self.width or places.keys() != set(wanted):
            raise InputError(f"the table's columns are not the model's: {listing(self.columns, 5)}")
        return features[:, [places[name] for name in wanted]]
