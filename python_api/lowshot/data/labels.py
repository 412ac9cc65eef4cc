"""The one canonical form of labels. Some messages are worded as scikit-learn's own checks require."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from lowshot.data.arrays import to_numpy
from lowshot.errors import InputError

MAX_CLASSES = 100_000
# numpy gives every label the room of the longest one.
MAX_LABEL_LENGTH = 500

_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
# A whole number as a float is written: 7.0 by pandas, and 7.000000000000000000e+00 by np.savetxt.
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9]\d{0,14})\.0+|-?\d\.\d{18}e\+(0\d|1[0-4])", re.ASCII)
_BOOLEANS = {"true": True, "false": False}


def canonical_text(label: str) -> str:
    """A label with no space around it, and with its accents composed (Unicode's NFC)."""
    return unicodedata.normalize("NFC", label.strip())


def plain_spelling(label: str) -> str:
    """The form in which labels are compared: `1.0` and `1` give `1`. Other numbers, such as `007`, stay as they are."""
    text = canonical_text(label)
    if _WHOLE_FLOAT.fullmatch(text) and Decimal(text) % 1 == 0:
        return str(int(Decimal(text)))
    return text


def is_whole_number(label: str) -> bool:
    """Whether text is a whole number as a program writes one: `7` and `7.0` are, and `007` is a name."""
    return _INTEGER.fullmatch(plain_spelling(label)) is not None


def _canonical_text_array(labels: Sequence[str]) -> np.ndarray:
    """An array of the labels' `canonical_text`. Lengths are checked before numpy makes room for them."""
    canonical = {label: canonical_text(label) for label in set(labels)}
    longest = max(canonical, key=lambda label: len(canonical[label]), default="")
    if len(canonical_text(longest)) > MAX_LABEL_LENGTH:
        raise InputError(
            f"the label in row {labels.index(longest)} (from 0) has {len(longest):,} characters; "
            f"the limit is {MAX_LABEL_LENGTH}"
        )
    return np.array([canonical[label] for label in labels], dtype=str)


def _array_from_objects(items: list[Any]) -> np.ndarray:
    """An array of text or of numbers, from Python values, numpy scalars or 0-d tensors."""
    items = [item.item() if getattr(item, "ndim", None) == 0 else item for item in items]
    is_text = bool(items) and isinstance(items[0], (str, bytes))
    for row, item in enumerate(items):
        if isinstance(item, (str, bytes)) != is_text or not np.isscalar(item):
            raise InputError(f"labels must be all text or all numbers, but row {row} holds {item!r}")
    if not is_text:
        return np.array(items)
    try:
        return _canonical_text_array([item.decode() if isinstance(item, bytes) else item for item in items])
    except UnicodeDecodeError as error:
        raise InputError("labels are bytes, but not UTF-8") from error


def as_labels(labels: Any, rows: int) -> np.ndarray:
    """Check labels, and give them in canonical form.

    Numbers keep their type. Text loses the spaces around it and has its accents composed, so that labels which look
    the same are the same.

    Args:
        labels: whole numbers, booleans or text, as a list, array, tensor or Series.
        rows: how many there must be.

    Returns:
        An array [rows].

    Example:
        >>> as_labels(["dog ", "dog", "007"], 3).tolist()
        ['dog', 'dog', '007']
    """
    if labels is None:
        raise InputError("labels are missing: this requires y to be passed, but the target y is None")
    if isinstance(labels, (list, tuple)):
        # As objects, since numpy would turn a list's 1 and "1" into the same string.
        array = np.array([to_numpy(label) for label in labels], dtype=object)
    else:
        array = np.asarray(to_numpy(labels))
    if array.ndim == 2 and array.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning

        warnings.warn("A column-vector y was passed when a 1d array was expected", DataConversionWarning, stacklevel=2)
        array = array[:, 0]
    if array.shape != (rows,):
        raise InputError(f"labels must have one entry for each of the {rows} feature rows, got shape {array.shape}")
    if array.dtype.kind == "U":
        texts = array.tolist()
        is_canonical = all(text == canonical_text(text) and len(text) <= MAX_LABEL_LENGTH for text in set(texts))
        return array if is_canonical else _canonical_text_array(texts)
    if array.dtype.kind in "OST":
        array = _array_from_objects(array.tolist())
    if array.dtype.kind not in "Uiubf":
        raise InputError(f"labels must be text or whole numbers, got {array.dtype}")
    if array.dtype.kind == "f":
        fractions = np.flatnonzero(~np.isfinite(array) | (array != np.floor(array)))
        if fractions.size:
            row = fractions[0]
            raise InputError(f"labels must be classes, not continuous values, but row {row} holds {array[row]}")
    return array


def text_labels(cells: Sequence[str]) -> np.ndarray:
    """Labels [rows] from text, kept as text, in canonical form. `1` and `1.0` are one label."""
    distinct, places = np.unique(_canonical_text_array(cells), return_inverse=True)
    first_names: dict[str, str] = {}
    merged = [first_names.setdefault(plain_spelling(name), name) for name in distinct.tolist()]
    return np.array(merged, dtype=str)[places]


def typed_labels(cells: Sequence[str] | np.ndarray) -> np.ndarray:
    """Labels from text: numbers if all are written as whole numbers, and otherwise text, so that `007` stays `007`.

    Args:
        cells: each row's label as it was written.

    Returns:
        An array [rows] in canonical form.

    Example:
        >>> typed_labels(["1.0", "1", "2"]).tolist(), typed_labels(["007", "1"]).tolist()
        ([1, 1, 2], ['007', '1'])
    """
    labels = text_labels(cells.tolist() if isinstance(cells, np.ndarray) else cells)
    distinct, places = np.unique(labels, return_inverse=True)
    names = distinct.tolist()
    if not all(map(is_whole_number, names)):
        return labels
    all_floats = all(_WHOLE_FLOAT.fullmatch(name) for name in names)
    return np.array([int(plain_spelling(name)) for name in names], np.float64 if all_floats else np.int64)[places]


def _warn_of_lookalikes(names: Iterable[Any]) -> None:
    """Warn of the first two names that differ only in case or form. They stay apart, as an alphabet's letters must."""
    first_names: dict[str, str] = {}
    for name in sorted(name for name in set(names) if isinstance(name, str)):
        first = first_names.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            message = f"The labels {first!r} and {name!r} differ only in letter case or form, but are two classes"
            # From this line whoever calls, so that Python shows it once.
            warnings.warn(message, stacklevel=1)
            return


def _kind_mismatch_error(given: np.ndarray, known: np.ndarray) -> InputError:
    """The error for labels of another kind than the known ones, such as text against numbers."""
    return InputError(f"the known labels are like {known[0].item()!r}, but these are like {given[0].item()!r}")


def _match_text(given: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The given labels as text, with the known spelling for each that names a known class."""
    known_names = set(known.tolist())
    by_spelling = {plain_spelling(name): name for name in sorted(known_names, reverse=True)}
    distinct, places = np.unique(given, return_inverse=True)
    names = [
        name if name in known_names else by_spelling.get(plain_spelling(name), name)
        for name in map(str, distinct.tolist())
    ]
    _warn_of_lookalikes([*known_names, *names])
    return np.array(names, dtype=str)[places]


def _match_numbers(given: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The given labels as numbers or booleans, in the known labels' type if that changes no value."""
    if given.dtype.kind == "U":
        texts = given.tolist()
        if known.dtype.kind == "b" and all(text.lower() in _BOOLEANS for text in texts):
            return np.array([_BOOLEANS[text.lower()] for text in texts])
        words = [not is_whole_number(text) for text in texts]
        if any(words):
            raise _kind_mismatch_error(given[words], known)
        given = typed_labels(texts)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = given.astype(known.dtype)
    if converted.tolist() == given.tolist():
        return converted
    if known.dtype.kind == "b":
        raise _kind_mismatch_error(given[converted != given], known)
    return given


def match_labels(given: Any, known: np.ndarray, from_text: bool = False) -> np.ndarray:
    """Spell labels as a model or another file does.

    Args:
        given: the labels to match, [rows].
        known: the labels to match them to. They are taken as they are, canonical or not.
        from_text: whether `given` was read from text or from folder names, where `7` cannot be told from "7".

    Returns:
        An array [rows] of `known`'s kind. A label that names a known class equals it, and any other is canonical.

    Raises:
        InputError: if one side is text and the other numbers, and `from_text` does not settle it.

    Example:
        >>> match_labels(["dog", "fox "], np.array(["cat", "dog "])).tolist()
        ['dog ', 'fox']
        >>> match_labels(["7"], np.array([1, 7]), from_text=True).tolist()
        [7]
    """
    labels = as_labels(given, len(given))
    known = np.asarray(known)
    if not len(labels) or not len(known):
        return labels
    known_are_text = known.dtype.kind == "U"
    if (labels.dtype.kind == "U") != known_are_text and not from_text:
        raise _kind_mismatch_error(labels, known)
    return _match_text(labels, known) if known_are_text else _match_numbers(labels, known)


def encode_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the classes. Warns of labels that look alike, such as `Cat`, `cat` and `cat.`.

    Args:
        labels: an array [rows] from `as_labels`.

    Returns:
        The sorted class names [classes], and each row's place among them [rows].
    """
    names = np.unique(labels)
    if len(names) > MAX_CLASSES:
        raise InputError(f"labels name {len(names):,} classes; the limit is {MAX_CLASSES:,}")
    _warn_of_lookalikes(names.tolist())
    return names, np.searchsorted(names, labels)
