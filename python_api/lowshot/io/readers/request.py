"""What a caller wants of a reader."""

from dataclasses import dataclass
from typing import Any

from lowshot.io.dataset import TableOptions


@dataclass(frozen=True)
class Request:
    """The arguments of `open_data`, besides the source."""

    labels: Any  # Labels that were given separately, or None.
    need_labels: bool
    table: TableOptions

    @property
    def needs_own_labels(self) -> bool:
        """Whether the source itself must hold the labels."""
        return self.need_labels and self.labels is None
