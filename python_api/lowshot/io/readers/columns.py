"""The columns of any kind of table, and what the options and their names say that they are for."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from lowshot.errors import InputError
from lowshot.io.dataset import TableOptions
from lowshot.io.image_names import is_image_name
from lowshot.io.image_sets import listing
from lowshot.io.readers.request import Request
from lowshot.io.text_files import LABEL_NAMES, plain_name

SAMPLE_ROWS = 60
LABEL_OPTION = "--label-column (label_column in Python)"
IGNORE_OPTION = "--ignore-columns (ignore_columns in Python)"

# These identify a row. As features, they would give away its class in a table that is sorted by class.
_IDENTIFIER = re.compile(
    r"|#|unnamed:_\d+(\.\d+)?|level_0|index|idx|id|uuid|row|item|name|image|file|(file|image)_?(name|path)|path"
    r"|.+[_.-](id|idx)|id_\D+|(row|sample)_?(id|index|no|number)"
)
_CAMEL_CASE_ID = re.compile(r".*[a-z](Id|ID)")
_NUMBERED = re.compile(r"(.*?)\d+")
_MIN_SERIES = 3
# This many columns of one kind are an embedding or pixels, and not separate facts about a row.
MIN_EMBEDDING_COLUMNS = 16


class Kind(Enum):
    """What a column holds. The values are for messages."""

    INTEGER = "whole numbers"
    REAL = "numbers"
    BOOLEAN = "true or false"
    VECTOR = "lists of numbers"
    TEXT = "text"
    EMPTY = "nothing"
    OTHER = "neither numbers nor text"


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

    @property
    def plain_name(self) -> str | None:
        """Its name in the form in which names are compared."""
        return None if self.name is None else plain_name(self.name)

    @property
    def is_identifier(self) -> bool:
        """Whether the file, the column's name or its file names say that it identifies rows."""
        return self.is_index or (self.name is not None and is_identifier_name(self.name)) or self.has_image_names

    @property
    def has_image_names(self) -> bool:
        """Whether most of its first cells end as the names of images do."""
        return self.kind is Kind.TEXT and 2 * sum(map(is_image_name, self.sample)) > sum(map(bool, self.sample))

    @property
    def has_repeats(self) -> bool:
        """Whether any of its first cells are equal."""
        return len(set(self.sample)) < len(self.sample)


class Rows(NamedTuple):
    """What was read of a table."""

    features: Any  # [rows, dimensions]
    cells: list[list[Any]]  # Each of the other columns that was asked for. A missing cell is "".
    notes: Sequence[str] = ()
    empty_lines: Sequence[int] = ()  # In a text table, the lines such as `,,,` that were passed over, from 1.


@dataclass(frozen=True)
class Table:
    """A table whose columns are known, and whose rows are yet to be read.

    Attributes:
        columns: all of them.
        read: takes the feature columns, the other columns wanted, and whether rows with no value may be passed over.
        path: its file, or None if it is in memory.
        is_text: whether its cells are all text, as in a CSV.
    """

    columns: Sequence[Column]
    read: Callable[[Sequence[Column], Sequence[Column], bool], Rows]
    path: Path | None = None
    is_text: bool = False

    def titles_except(self, used: Sequence[Column | None]) -> list[str]:
        """The names, or else the numbers, of all the other columns."""
        used_columns = set(used)
        return [column.title for column in self.columns if column not in used_columns]


def is_identifier_name(name: str) -> bool:
    """Whether a name is one such as `id`, `sample_id`, `PassengerId` or `filename`."""
    return bool(_IDENTIFIER.fullmatch(plain_name(name)) or _CAMEL_CASE_ID.fullmatch(name))


def _find(columns: Sequence[Column], wanted: Any) -> Column | None:
    """A column by its name as written, by its plain name, or by its number."""
    if not isinstance(wanted, Integral):
        found = [column for column in columns if column.name == wanted]
        found = found or [column for column in columns if column.plain_name == plain_name(wanted)]
        if len(found) > 1:
            raise InputError(f"has {len(found)} columns called {wanted!r}; give the number of one, from 0")
        if found or not re.fullmatch(r"-?\d+", str(wanted).strip()):
            return found[0] if found else None
    return columns[int(wanted)] if -len(columns) <= int(wanted) < len(columns) else None


def _no_such_column(columns: Sequence[Column], wanted: object) -> InputError:
    return InputError(f"has no column {wanted!r}; its columns are {listing(columns)}")


def find_stated(
    columns: Sequence[Column], options: TableOptions, needs_label: bool
) -> tuple[Column | None, list[Column]]:
    """Apply the options for the label column and the ignored ones.

    Returns:
        The label column, if the options name one, and the columns that they leave free.
    """
    label = None if options.label_column is None else _find(columns, options.label_column)
    if label is None and options.label_column is not None and needs_label:
        raise _no_such_column(columns, options.label_column)
    names: Any = () if options.ignore_columns is None else options.ignore_columns
    if isinstance(names, str) and not (names and _find(columns, names)):
        names = [name.strip() for name in names.split(",") if name.strip()]
    taken = {label}
    for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
        column = _find(columns, name)
        # New rows need not have the columns that were ignored in the training data.
        if column is None and needs_label and options.feature_columns is None:
            raise _no_such_column(columns, name)
        taken.add(column)
    return label, [column for column in columns if column not in taken]


def find_model_columns(columns: Sequence[Column], names: Sequence[str] | None) -> list[Column] | None:
    """The columns that have a model's feature names, in the model's order, or None unless each is there once."""
    if names is None or not len(names):
        return None
    for spell in (str, plain_name):
        counts = Counter(spell(column.name) for column in columns if column.name is not None)
        wanted = [spell(name) for name in names]
        if len(set(wanted)) == len(wanted) and all(counts[name] == 1 for name in wanted):
            by_name = {spell(column.name): column for column in columns if column.name is not None}
            return [by_name[name] for name in wanted]
    return None


def named_as_labels(columns: Sequence[Column]) -> list[Column]:
    """The columns called `label`, `class` and so on."""
    return [column for column in columns if column.plain_name in LABEL_NAMES and not column.is_feature]


def in_series(columns: Sequence[Column]) -> set[Column]:
    """The columns whose names differ only in a last number, as `f0`, `f1` and `f2` do. They are features."""
    prefixes = {column: match[1] for column in columns if (match := _NUMBERED.fullmatch(column.name or ""))}
    counts = Counter(prefixes.values())
    return {column for column, prefix in prefixes.items() if counts[prefix] >= _MIN_SERIES}


def could_both_be_labels(first: Column, second: Column) -> InputError:
    """The error for two columns between which only the user can choose."""
    return InputError(f"columns {first} and {second} could both be the labels; name one with {LABEL_OPTION}")


def find_named_label(stated: Column | None, free: Sequence[Column], request: Request) -> Column | None:
    """The column that the options name, or else the one called `label` or the like."""
    return _only([stated] if stated else named_as_labels(free), request)


def find_spare_label(spare: Sequence[Column], request: Request) -> Column | None:
    """Where no column is named as the labels: the only one of those left over that could hold them."""
    kinds = (Kind.TEXT, Kind.INTEGER, Kind.BOOLEAN)
    return _only([column for column in spare if column.kind in kinds or column.plain_name == "y"], request)


def _only(candidates: Sequence[Column], request: Request) -> Column | None:
    if len(candidates) > 1 and request.needs_own_labels:
        raise could_both_be_labels(*candidates[:2])
    return candidates[0] if len(candidates) == 1 else None
