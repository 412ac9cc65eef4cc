"""A table of any format, as its readers see it: described columns, and rows in one Arrow table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

from lowshot.errors import InputError
from lowshot.io.cells import is_fraction
from lowshot.io.image_names import is_image_name
from lowshot.io.text_files import LABEL_NAMES, plain_name

SAMPLE_ROWS = 60

# These identify a row. As features, they would give away its class in a table that is sorted by class.
_IDENTIFIER = re.compile(
    r"#|level_0|index|idx|id|uuid|row|item|name|image|file|(file|image)_?(name|path)|path"
    r"|.+[_.-](id|idx)|id_\D+|(row|sample)_?(id|index|no|number)"
)
_CAMEL_CASE_ID = re.compile(r".*[a-z](Id|ID)")
_UNNAMED = re.compile(r"|unnamed:_\d+(\.\d+)?")  # pandas writes its index under no name, and reads it back as this.


class Kind(Enum):
    """What a column holds. The values are for messages."""

    INTEGER = "whole numbers"
    REAL = "numbers"
    BOOLEAN = "true or false"
    VECTOR = "lists of numbers"
    IMAGE = "images"
    TEXT = "text"
    EMPTY = "nothing"
    OTHER = "neither numbers nor text"


def is_identifier_name(name: str) -> bool:
    """Whether a name is one such as `id`, `sample_id`, `PassengerId` or `filename`."""
    return bool(_IDENTIFIER.fullmatch(plain_name(name)) or _CAMEL_CASE_ID.fullmatch(name))


@dataclass(frozen=True, eq=False)
class Column:
    """A column of any kind of table.

    Attributes:
        place: its number, from 0.
        name: as written, or None if the table has no header.
        kind: what it holds.
        sample: its first cells, as text. They may be left out for features.
        is_index: whether the file states that it is the rows' index.
        is_feature: whether the caller means it as a feature, even if its name is that of a label.
    """

    place: int
    name: str | None
    kind: Kind
    sample: Sequence[str] = ()
    is_index: bool = False
    is_feature: bool = False

    def __str__(self) -> str:
        return repr(self.name) if self.name else str(self.place)

    @property
    def title(self) -> str:
        """Its name, or its number if it has none."""
        return self.name or str(self.place)

    @cached_property
    def plain_name(self) -> str | None:
        """Its name in the form in which names are compared."""
        return None if self.name is None else plain_name(self.name)

    @property
    def is_named_as_label(self) -> bool:
        """Whether it is called `label`, `class` or the like."""
        return self.plain_name in LABEL_NAMES and not self.is_feature

    @cached_property
    def is_identifier(self) -> bool:
        """Whether it tells rows apart and does not describe them. Fractions are measurements, whatever their name."""
        if (
            self.is_index
            or self.has_image_names
            or (self.name is not None and _UNNAMED.fullmatch(self.plain_name or ""))
        ):
            return True
        has_such_a_name = is_identifier_name(self.name or "")
        return has_such_a_name and not (self.kind is Kind.REAL and any(map(is_fraction, self.sample)))

    @property
    def has_image_names(self) -> bool:
        """Whether most of its first cells end as the names of images do."""
        return self.kind is Kind.TEXT and 2 * sum(map(is_image_name, self.sample)) > sum(map(bool, self.sample))

    @property
    def has_repeats(self) -> bool:
        """Whether any of its first cells are equal."""
        return len(set(self.sample)) < len(self.sample)


@dataclass(frozen=True)
class Rows:
    """All the rows of a table.

    Attributes:
        arrow: a `pyarrow.Table`, with a column at the place of each `Column`.
        lines: gives the line of each row in a text file, from 1. Only messages need them.
        notes: what the user should know of how they were read.
        decimal_mark: the one in numbers that are held as text.
    """

    arrow: Any
    lines: Callable[[], Sequence[int]] | None = None
    notes: Sequence[str] = ()
    decimal_mark: str = "."

    def cells(self, column: Column) -> list[Any]:
        """A column's values. Text has no space around it, and a missing value is ""."""
        values = self.arrow[column.place].to_pylist()
        for row, cell in enumerate(values):
            if self.lines and "\n" in str(cell):  # Two stray quotes have made one cell of the rows between them.
                raise InputError(f"has a stray quote on line {self.lines()[row]}, in column {column}")
        return ["" if cell is None else cell.strip() if isinstance(cell, str) else cell for cell in values]

    def where(self, row: int) -> str:
        """A row's number and line, for a message."""
        return f"row {row} (from 0)" + (f", on line {self.lines()[row]}," if self.lines else "")


@dataclass(frozen=True)
class Table:
    """A table whose columns are known.

    Attributes:
        columns: all of them.
        load: gives the rows. It is told the feature columns, so that a large text file is parsed straight to numbers.
        path: its file, or None if it is in memory.
        is_text: whether its cells are all text, as in a CSV.
    """

    columns: Sequence[Column]
    load: Callable[[Sequence[Column]], Rows]
    path: Path | None = None
    is_text: bool = False
