"""What a model expects of the data that it is given."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lowshot.data.arrays import Features
from lowshot.errors import InputError
from lowshot.images.features import read_data
from lowshot.images.origin import check_same_origin
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_sets import listing
from lowshot.io.text_files import plain_name

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone


@dataclass(frozen=True)
class ExpectedInput:
    """The features that a model was fitted to.

    Attributes:
        width: their number.
        columns: their names, if they came from a table that has them.
        origin: the backbone and preprocessing that made them, if that is known.
        backbone: what turns images into such features, if the model has it or can fetch it.
    """

    width: int
    columns: list[str] | None = None
    origin: dict[str, Any] | None = None
    backbone: "Backbone | None" = None

    @classmethod
    def of(cls, dataset: Dataset) -> "ExpectedInput":
        """What is like this data."""
        backbone = dataset.backbone
        if backbone is None and dataset.origin is not None:
            from lowshot.images.backbone import Backbone

            backbone = Backbone.from_origin(dataset.origin)
        return cls(dataset.features.shape[1], dataset.columns, dataset.origin, backbone)

    def _backbone_for_images(self) -> "Backbone":
        if self.backbone is None:
            raise InputError("this model was fitted to features, so it cannot take images; embed them first")
        return self.backbone

    def read(
        self, source: Any, labels: Any, device: str, verbose: bool, need_labels: bool, table: TableOptions | None = None
    ) -> Dataset:
        """As `read_data`, with the model's backbone and columns."""
        table = replace(table or TableOptions(), feature_columns=self.columns)
        return read_data(source, labels, self._backbone_for_images, device, verbose, need_labels, table)

    def features(self, dataset: Dataset) -> Features:
        """The data's features, checked, and with their columns in the model's order."""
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
