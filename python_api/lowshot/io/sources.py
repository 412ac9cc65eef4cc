"""Recognises whatever a user gives as data, and hands it to its reader."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowshot.data.labels import as_labels
from lowshot.errors import InputError, about
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_names import IMAGE_SUFFIXES
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.folders import read_folder
from lowshot.io.readers.hdf5_files import read_hdf5
from lowshot.io.readers.image_lists import read_image_file, read_json_list
from lowshot.io.readers.in_memory import read_in_memory
from lowshot.io.readers.named_arrays import explaining_damage, read_safetensors
from lowshot.io.readers.numpy_files import load_npy, read_npy, read_npz
from lowshot.io.readers.pickles import load_torch, read_pickle, read_torch
from lowshot.io.readers.request import Request
from lowshot.io.readers.tables import TABLE_ENDINGS, open_table, read_table
from lowshot.io.readers.typed_tables import as_arrow, open_arrow
from lowshot.io.text_files import label_lines, read_text

Reader = Callable[[Path, Request], ImageSet | Dataset]

_READERS: dict[str, Reader] = {
    ".npz": read_npz,
    ".npy": read_npy,
    ".safetensors": read_safetensors,
    ".json": read_json_list,
    **dict.fromkeys((".pt", ".pth"), read_torch),
    **dict.fromkeys((".hdf5", ".h5"), read_hdf5),
    **dict.fromkeys((".plk", ".pkl", ".pickle"), read_pickle),
}
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_LABEL_ARRAY_LOADERS = {".npy": load_npy, ".pt": load_torch, ".pth": load_torch}


def is_path(source: object) -> bool:
    """Whether a source is the name of a file or folder."""
    return isinstance(source, (str, os.PathLike))


def _choose_reader(path: Path) -> Reader:
    name = path.name.lower()
    if name.endswith(IMAGE_SUFFIXES):
        return read_image_file
    for ending, reader in _READERS.items():
        if name.endswith(ending):
            return reader
    if name.endswith(_ARCHIVES):
        raise InputError("is an archive; unpack it, and give the folder")
    endings = [ending for ending in (*TABLE_ENDINGS, *_READERS) if ending.count(".") == 1]
    raise InputError(f"is not an image, and its name ends in none of {', '.join(endings)}")


def _with_note_of_unused_options(data: ImageSet | Dataset, request: Request) -> ImageSet | Dataset:
    """For a source that is no table. A model's own options, which come with its feature columns, need no note."""
    options = request.table
    is_stated = options.label_column is not None or options.ignore_columns is not None
    if not (is_stated and request.need_labels and options.feature_columns is None):
        return data
    return replace(data, notes=[*data.notes, "Not a table, so the options for columns were not used"])


def _read(source: Any, request: Request) -> ImageSet | Dataset:
    if isinstance(source, (Dataset, ImageSet)):
        return source
    if (arrow := as_arrow(source)) is not None:
        data = read_table(open_arrow(arrow, request.labels), request)
        # pandas numbers the columns of a frame that was given no names.
        pandas_names = source.columns if hasattr(source, "iloc") else ()
        numbered = {str(name) for name in pandas_names if not isinstance(name, str)}
        return replace(data, columns=None) if isinstance(data, Dataset) and numbered & {*(data.columns or ())} else data
    if not is_path(source):
        return _with_note_of_unused_options(read_in_memory(source, request), request)
    path = Path(source)
    path.stat()  # A missing file gets the system's message.
    if path.is_dir():
        data = read_folder(path, request)
    elif path.name.lower().endswith(TABLE_ENDINGS):
        data = read_table(open_table(path, request.table), request)
    else:
        data = _with_note_of_unused_options(_choose_reader(path)(path, request), request)
    return replace(data, files=[*data.files, path])


def _with_labels(data: ImageSet | Dataset, labels: Any, encoding: str | None) -> ImageSet | Dataset:
    """The data with labels that were given separately, in place of its own."""
    rows = len(data.items)
    files = list(data.files)
    is_text = isinstance(labels, str)
    if isinstance(labels, str):
        labels = as_labels([labels], 1).repeat(rows)
    elif isinstance(labels, os.PathLike):
        path = Path(labels)
        files.append(path)
        load = _LABEL_ARRAY_LOADERS.get(path.suffix.lower())
        is_text = load is None
        with about(path), explaining_damage(path):
            if load is None:
                text = read_text(path, encoding)
                data = replace(data, notes=[*data.notes, *(f"{path}: {note}" for note in text.notes)])
            labels = as_labels(load(path) if load else label_lines(text), rows)
    return replace(data, labels=as_labels(labels, rows), labels_are_text=is_text, label_column=None, files=files)


def _only_labelled(data: ImageSet | Dataset, is_file: bool) -> ImageSet | Dataset:
    if isinstance(data, ImageSet):
        return data.labelled()
    if data.labels is None and is_file:
        raise InputError("has no array or column called 'labels' or 'label'; add one, or give --labels")
    data = replace(data, labels=as_labels(data.labels, len(data.items)))
    came_from_images = data.images is not None or not isinstance(data.items, range)
    return data.without_unlabelled() if came_from_images else data


def open_data(
    source: Any, labels: Any = None, need_labels: bool = False, table: TableOptions | None = None
) -> ImageSet | Dataset:
    """Read features, or find images, in any form that lowshot takes.

    Args:
        source: the path of a folder, an image, a list of images or a file of features; features [rows, dimensions]
            as an array or tensor; a table from pandas, Polars, Arrow or Hugging Face; or images, as paths, bytes,
            PIL images or arrays.
        labels: labels [rows] to use in place of the source's own; a `Path` to a file of them; or one string for all.
        need_labels: whether to refuse a source with no labels, and to leave out images that have none.
            Otherwise every row or image is kept, and labels are given only if they can be read.
        table: how to read a table, where the file does not say.

    Returns:
        An `ImageSet` for images, which are not decoded, and a `Dataset` for features.

    Raises:
        InputError: if the source cannot be read, or can be read in two ways. The message says what to do.

    Example:
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"id": [7, 8], "size": [0.5, 2.5], "kind": ["cat", "dog"]})
        >>> data = open_data(frame, need_labels=True, table=TableOptions(label_column="kind"))
        >>> data.columns, data.labels.tolist(), data.ignored_columns
        (['size'], ['cat', 'dog'], ['id'])
    """
    name = source if is_path(source) else None
    table = table or TableOptions()
    with about(name):
        data = _read(source, Request(labels, need_labels, table))
    if labels is not None:
        data = _with_labels(data, labels, table.encoding)
    with about(name):
        return _only_labelled(data, is_path(source)) if need_labels else data


def open_images(
    source: Any, labels: Any = None, need_labels: bool = False, table: TableOptions | None = None
) -> ImageSet:
    """Finds images and their labels, without decoding them. Features are refused.

    Args:
        source: a folder, a list of images or one image; or images in memory.
        labels: labels [images] to use in place of the source's own; a `Path` to a file of them; or one string for all.
        need_labels: whether to refuse a source with no labels, and to leave out images that have none.
        table: how to read a list, where the file does not say.

    Returns:
        The images, with their names in `items` and their `labels`. `embed` and `train_backbone` take it.
    """
    data = open_data(source, labels, need_labels, table)
    if not isinstance(data, ImageSet):
        raise InputError(f"{source if is_path(source) else 'images'}: holds features, not images")
    return data
