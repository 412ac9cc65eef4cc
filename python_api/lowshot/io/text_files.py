"""Opens text files, and reads those that hold one label or class on each line."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowshot.data.labels import canonical_text, match_labels, plain_spelling, typed_labels
from lowshot.errors import InputError
from lowshot.io.cells import is_number
from lowshot.io.image_names import is_image_name

LABEL_NAMES = ("label", "labels", "class", "class_name", "classes", "target", "category")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

_ENCODING_OPTION = "--encoding (encoding in Python)"
# These are what spreadsheets write. A few labels among numbers are too little text to tell other code pages apart.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_CHUNK_BYTES = 1 << 22
# A compressed file past both limits is refused.
_MAX_UNCHECKED_BYTES = 1 << 28
_MAX_INFLATION = 200


class Text(NamedTuple):
    """What a text file holds, with "\\n" at the end of each line, and a note if its encoding was not UTF-8."""

    content: str
    encoding: str
    notes: list[str]


def open_bytes(source: Path | bytes) -> Any:
    """A pyarrow stream of some bytes, or of those in a file, which is decompressed if its name says so."""
    import pyarrow

    if isinstance(source, bytes):
        return pyarrow.BufferReader(source)
    return pyarrow.input_stream(pyarrow.OSFile(os.fsencode(source)), COMPRESSIONS.get(source.suffix.lower()))


def _encoding_of(data: bytearray) -> str | None:
    # Plain ASCII has one reading, and loading the detector would add 60 ms to a command.
    if data.isascii() and b"\0" not in data:
        return "ascii"
    import chardet

    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]


def read_text(source: Path | bytes, encoding: str | None = None, max_bytes: int | None = None) -> Text:
    """Decompress and decode a text file.

    Args:
        source: the file, or its bytes.
        encoding: its encoding, or None to detect it.
        max_bytes: about how much of its start to read, or None for all of it.
    """
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    data = bytearray()
    with open_bytes(source) as stream:
        try:
            while (max_bytes is None or len(data) < max_bytes) and (chunk := stream.read(_CHUNK_BYTES)):
                data += chunk
                if len(data) > max(_MAX_UNCHECKED_BYTES, _MAX_INFLATION * size):
                    raise InputError(f"inflates to more than {_MAX_INFLATION} times its size; unpack it first")
        except OSError as error:
            raise InputError(f"is damaged ({error})") from error
    name = encoding or _encoding_of(data)
    if name is None:
        raise InputError(f"is not text in UTF-8, UTF-16 or Windows-1252; name its encoding with {_ENCODING_OPTION}")
    try:
        content = codecs.getincrementaldecoder(name)().decode(data, final=max_bytes is None)
    except UnicodeError as error:
        raise InputError(f"is not {name} text; name its encoding with {_ENCODING_OPTION}") from error
    is_utf8 = codecs.lookup(name).name in ("ascii", "utf-8", "utf-8-sig")
    notes = [] if encoding or is_utf8 else [f"Read as {name}; if names look wrong, give {_ENCODING_OPTION}"]
    content = content.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Text(content, "utf-8" if is_utf8 else name, notes)


def read_json(path: Path) -> Any:
    """The content of a JSON file."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not JSON: {error}") from error


def plain_name(name: object) -> str:
    """The form in which names of columns and arrays are compared: `Class Name` gives `class_name`."""
    return canonical_text(str(name)).lower().replace(" ", "_")


def _filled_lines(text: Text) -> dict[int, str]:
    """The lines that are not blank, by number, without the trailing separators that spreadsheets add."""
    lines = {number: line.strip().rstrip(",;\t") for number, line in enumerate(text.content.split("\n"), 1)}
    return {number: line for number, line in lines.items() if line}


def _unquoted(line: str) -> str:
    is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
    return line[1:-1].replace('""', '"') if is_quoted else line


def _has_columns(lines: list[str], separator: str) -> bool:
    """Whether lines such as `0,setosa` pair each label with something else, and are not names such as `sea lion`."""
    # The first line may be a header. A separator within quotes is part of a name.
    rows = [re.findall(rf'(?:"[^"]*"|[^{separator}])+', line) for line in lines[1:]]
    if min(map(len, rows), default=0) < 2:
        return False
    columns = [{row[0] for row in rows}, {row[-1] for row in rows}]
    has_values = any(all(is_number(cell) or is_image_name(cell) for cell in column) for column in columns)
    fewest, most = sorted(map(len, columns))
    has_keys = 1 < fewest < most == len(rows)
    return (has_values and has_keys) if separator == " " else (has_values or has_keys)


def label_lines(text: Text) -> np.ndarray:
    """Labels [rows] from a text file with one on each line, below an optional header such as `label`."""
    lines = list(_filled_lines(text).values())
    if any(_has_columns(lines, separator) for separator in ",;\t| "):
        raise InputError(
            f"has more than one column, as in {lines[-1][:80]!r}; keep only the labels, in the order of the rows, "
            "or put each in quotes if it is one name"
        )
    labels = [_unquoted(line) for line in lines]
    has_header = bool(labels) and plain_name(labels[0]) in LABEL_NAMES and labels[0] not in labels[1:]
    return typed_labels(labels[1:] if has_header else labels)


def read_class_list(path: Path, labels: np.ndarray) -> np.ndarray:
    """Read a text file that names a class on each line.

    Args:
        path: the file.
        labels: the data's labels. Each line must name one of them.

    Returns:
        The classes named, sorted, and spelled as in `labels`.
    """
    classes = np.unique(labels)
    spellings = {plain_spelling(str(name)) for name in classes.tolist()}
    names: list[str] = []
    for number, line in _filled_lines(read_text(path)).items():
        name = _unquoted(line)
        if plain_spelling(name) in spellings:
            names.append(name)
        elif names or plain_name(name) not in LABEL_NAMES:
            raise InputError(f"line {number} names {name!r}, which is not a class in the data")
    if not names:
        raise InputError("names no class")
    return np.unique(match_labels(names, classes, from_text=True))
