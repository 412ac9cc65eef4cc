"""Gives each column of a table its role, and refuses a table whose columns could be meant in two ways."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from lowshot.data.labels import is_whole_number
from lowshot.errors import InputError
from lowshot.io.cells import are_sentences, is_number
from lowshot.io.image_sets import listing
from lowshot.io.readers.columns import Column, Kind, Table
from lowshot.io.readers.image_lists import ImageFinder
from lowshot.io.readers.request import Request
from lowshot.io.text_files import plain_name

LABEL_OPTION = "--label-column (label_column in Python)"
IGNORE_OPTION = "--ignore-columns (ignore_columns in Python)"
EMBED_TEXT_FIRST = "Text must be embedded first: see 'Sentences' in docs/files.md"
ONE_HOT_LIST = "_classes.csv"  # Roboflow's name for a list of images with a column for each class.
# This many columns of one kind are an embedding or pixels, and not separate facts about a row.
MIN_EMBEDDING_COLUMNS = 16

_FEATURE_KINDS = (Kind.INTEGER, Kind.REAL, Kind.BOOLEAN, Kind.VECTOR)
_NUMBERED = re.compile(r"(.*?)\d+")
_MIN_SERIES = 3


@dataclass(frozen=True)
class Roles:
    """What the columns of a table are for. Any others are ignored.

    Attributes:
        features: the columns of features, unless the table lists images.
        images: the column of images, or of their files.
        label: the column of labels.
        classes: in place of `label`, a column for each class, with 1 in its rows and 0 in the others.
        is_label_guessed: whether `label` was chosen only because it is left over.
        are_features_known: whether `features` are those that a fitted model names.
    """

    features: Sequence[Column] = ()
    images: Column | None = None
    label: Column | None = None
    classes: Sequence[Column] = ()
    is_label_guessed: bool = False
    are_features_known: bool = False


def in_series(columns: Sequence[Column]) -> set[Column]:
    """The columns whose names differ only in a last number, as `f0`, `f1` and `f2` do. They are features."""
    prefixes = {column: match[1] for column in columns if (match := _NUMBERED.fullmatch(column.name or ""))}
    counts = Counter(prefixes.values())
    return {column for column, prefix in prefixes.items() if counts[prefix] >= _MIN_SERIES}


def could_both_be_labels(first: Column, second: Column) -> InputError:
    """The error for two columns between which only the user can choose."""
    return InputError(f"columns {first} and {second} could both be the labels; name one with {LABEL_OPTION}")


def _only_label(candidates: Sequence[Column], request: Request) -> Column | None:
    if len(candidates) > 1 and request.needs_own_labels:
        raise could_both_be_labels(*candidates[:2])
    return candidates[0] if len(candidates) == 1 else None


def _find(columns: Sequence[Column], wanted: Any, is_needed: bool) -> Column | None:
    """A column by its name as written, by its plain name, or by its number."""
    found = [column for column in columns if column.name == wanted]
    if not found and not isinstance(wanted, Integral):
        found = [column for column in columns if column.plain_name == plain_name(wanted)]
    if len(found) > 1:
        raise InputError(f"has {len(found)} columns called {wanted!r}; give the number of one, from 0")
    if not found and re.fullmatch(r"-?\d+", str(wanted).strip()) and -len(columns) <= int(wanted) < len(columns):
        return columns[int(wanted)]
    if not found and is_needed:
        raise InputError(f"has no column {wanted!r}; its columns are {listing(columns)}")
    return found[0] if found else None


def _find_stated(columns: Sequence[Column], request: Request) -> tuple[Column | None, list[Column]]:
    """The label column, if the options name one, and the columns that the options leave free."""
    options = request.table
    label = None if options.label_column is None else _find(columns, options.label_column, request.needs_own_labels)
    names: Any = () if options.ignore_columns is None else options.ignore_columns
    if isinstance(names, str) and not (names and _find(columns, names, False)):
        names = [name.strip() for name in names.split(",") if name.strip()]
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    # New rows need not have the columns that were ignored in the training data.
    are_needed = request.needs_own_labels and options.feature_columns is None
    taken = {label, *(_find(columns, name, are_needed) for name in names)}
    return label, [column for column in columns if column not in taken]


def _find_model_columns(columns: Sequence[Column], names: Sequence[str] | None) -> list[Column]:
    """The columns that have a model's feature names, in the model's order, or none unless each is there once."""
    for spell in (str, plain_name):
        counts = Counter(spell(column.name) for column in columns if column.name is not None)
        wanted = [] if names is None else [spell(name) for name in names]
        if len(set(wanted)) == len(wanted) and all(counts[name] == 1 for name in wanted):
            by_name = {spell(column.name): column for column in columns if column.name is not None}
            return [by_name[name] for name in wanted]
    return []


def _could_name_files(column: Column) -> bool:
    """Whether to look for images by a column's names, which have no ending."""
    holds_names = column.kind is Kind.TEXT or (column.kind is Kind.INTEGER and column.is_identifier)
    return holds_names and column.name != "" and not column.has_repeats


def _find_images(table: Table, unnamed: Sequence[Column]) -> Column | None:
    """The column of images or of their files, if the table is a list of images and not of their features."""
    # Beside images, a few numbers are notes about them, and many are their features.
    numbers = [column for column in unnamed if column.kind in (Kind.INTEGER, Kind.REAL) and not column.is_identifier]
    fractions = [column for column in numbers if column.kind is Kind.REAL]
    has_vectors = any(column.kind is Kind.VECTOR for column in unnamed)
    if has_vectors or len(fractions) >= MIN_EMBEDDING_COLUMNS or in_series(numbers):
        return None
    stored = [column for column in unnamed if column.kind is Kind.IMAGE]
    stored = [column for column in stored if column.plain_name == "image" or not column.is_identifier]  # Not a UUID.
    if len(stored) > 1:
        raise InputError(f"columns {listing(stored)} could be the images; leave out all but one with {IGNORE_OPTION}")
    if stored:
        return stored[0]

    finder = ImageFinder(table.path)
    with_endings = [column for column in unnamed if column.has_image_names]
    for column in with_endings or filter(_could_name_files, unnamed):
        if finder.finds_most(column.sample):
            return column
    if with_endings and (fractions or len(numbers) > 1):
        raise InputError(
            f"column {with_endings[0]} names images, such as {with_endings[0].sample[0]!r}, that are not there; "
            f"if the table's numbers are the features, leave it out with {IGNORE_OPTION}"
        )
    return with_endings[0] if with_endings else None


def _could_be_label(column: Column) -> bool:
    return column.kind in (Kind.TEXT, Kind.INTEGER, Kind.BOOLEAN) or column.plain_name == "y"


def _guess_image_labels(images: Column, others: Sequence[Column], request: Request) -> Roles:
    """The roles in a list of images that has no column named as the labels."""
    spare = [column for column in others if not column.is_identifier]
    are_flags = all(column.name and column.sample and set(column.sample) <= {"0", "1"} for column in spare)
    if len(spare) > 1 and are_flags:
        return Roles(images=images, classes=spare, is_label_guessed=True)
    if not spare:  # In `file,name` or `image,category_id`, the second column names a class and not a row.
        spare = [column for column in others if column.plain_name == "name" or column.has_repeats]
    is_whole = len(spare) == 1 and spare[0].kind is Kind.REAL and all(map(is_whole_number, spare[0].sample))
    label = spare[0] if is_whole else _only_label(list(filter(_could_be_label, spare)), request)
    return Roles(images=images, label=label, is_label_guessed=True)


def _is_y(column: Column, table: Table) -> bool:
    """Whether a column is called `y`, and is not a coordinate."""
    is_y = column.plain_name == "y" and not column.is_feature
    return is_y and not any(other.plain_name == "x" for other in table.columns)


def _split_features(table: Table, usable: Sequence[Column], lacks_label: bool) -> tuple[list[Column], list[Column]]:
    """The feature columns, and those that are left over."""
    vectors = [column for column in usable if column.kind is Kind.VECTOR]
    if len(vectors) == 1:  # The other columns are notes about the row.
        return vectors, [column for column in usable if column is not vectors[0]]
    spare = [column for column in usable if column.kind not in _FEATURE_KINDS]
    if len(spare) == len(usable):
        has_text = any(column.kind is Kind.TEXT for column in usable)
        raise InputError("has neither columns of features nor a column of images" + has_text * f". {EMBED_TEXT_FIRST}")
    for column in spare:
        may_be_label = lacks_label and not column.is_feature and column.kind in (Kind.TEXT, Kind.EMPTY)
        if not may_be_label or len(spare) > 1:
            example = next((f", such as {cell[:40]!r}" for cell in column.sample if cell and not is_number(cell)), "")
            raise InputError(
                f"column {column} holds {column.kind.value}{example}, so it cannot be a feature; "
                f"leave it out with {IGNORE_OPTION}"
                + (f", or name it with {LABEL_OPTION}" if may_be_label else "")
                + (f". {EMBED_TEXT_FIRST}" if are_sentences(column.sample) else "")
            )
    if lacks_label:
        spare += [column for column in usable if _is_y(column, table) and column not in spare]
    return [column for column in usable if column not in spare], spare


def assign_roles(table: Table, request: Request) -> Roles:
    """Say which columns are the features or images, and which are the labels. No row past the first few is read.

    The options come first, then a fitted model's feature names, then the columns' names, and last what they hold.
    """
    stated, free = _find_stated(table.columns, request)
    if table.path and table.path.name == ONE_HOT_LIST and not stated:
        return Roles(images=free[0], classes=free[1:])
    known = _find_model_columns(table.columns, request.table.feature_columns)
    if stated in known:
        if request.needs_own_labels:
            raise InputError(f"column {stated} is one of the model's features, so it cannot be the labels")
        stated = None
    taken = set(known)
    named = [column for column in free if column.is_named_as_label and column not in taken]
    unnamed = [column for column in free if not column.is_named_as_label and column not in taken]
    label = stated or _only_label(named, request)
    lacks_label = not (stated or named)

    if images := None if known else _find_images(table, unnamed):
        others = [column for column in unnamed if column is not images]
        return _guess_image_labels(images, others, request) if lacks_label else Roles(images=images, label=label)
    usable = [column for column in unnamed if not column.is_identifier]
    features, spare = (known, usable) if known else _split_features(table, usable, lacks_label)
    guess = None if label else _only_label(list(filter(_could_be_label, spare)), request)
    if guess and (_is_y(guess, table) or guess.kind is Kind.TEXT):
        return Roles(features, label=guess, is_label_guessed=not _is_y(guess, table), are_features_known=bool(known))
    return Roles(features, label=label, are_features_known=bool(known))
