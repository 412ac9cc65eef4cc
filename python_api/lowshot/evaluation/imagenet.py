"""The ImageNet low-shot benchmark's own classes and shots (Hariharan and Girshick, 2017), from the user's copy."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lowshot.data.classes import ClassRows
from lowshot.data.labels import as_labels
from lowshot.data.split import Benchmark, LabelledRows, Split, check_counts, check_same_width, rows_of
from lowshot.errors import InputError, about
from lowshot.io.text_files import read_json

_CLASS_FILE = "label_idx.json"
_SHOT_FOLDER = "experiment_cfgs"
_SHOT_FILES = "splitfile_*.json"


class BenchmarkFiles(NamedTuple):
    """The file that lists the classes, and for each trial the file that lists its shots."""

    classes: Path
    shots: list[Path]


class _ClassLists(NamedTuple):
    """The benchmark's class names, and its training, base and novel classes as indices into them."""

    names: np.ndarray
    training: np.ndarray
    base: np.ndarray
    novel: np.ndarray


def find_benchmark_files(folder: Path) -> BenchmarkFiles:
    """Find the benchmark's files.

    Args:
        folder: holds label_idx.json. The split files are in its experiment_cfgs folder, as distributed, or beside it.

    Returns:
        Their paths.
    """
    if not (folder / _CLASS_FILE).is_file():
        raise InputError(f"{folder}: holds no {_CLASS_FILE}; give the root folder of the benchmark's repository")
    shots = sorted(folder.glob(_SHOT_FILES)) or sorted((folder / _SHOT_FOLDER).glob(_SHOT_FILES))
    if not shots:
        raise InputError(f"{folder}: holds no splitfile_1.json, and neither does its {_SHOT_FOLDER} folder")
    return BenchmarkFiles(folder / _CLASS_FILE, shots)


def _read_class_lists(path: Path, part: int) -> _ClassLists:
    """The classes of the validation part (1) or the test part (2), from label_idx.json."""
    lists = read_json(path)
    if not isinstance(lists, dict) or not isinstance(lists.get("label_names"), list):
        raise InputError("has no list called label_names")
    names = as_labels(lists["label_names"], len(lists["label_names"]))

    def indices(key: str) -> np.ndarray:
        values = lists.get(key)
        if not isinstance(values, list) or not values or not all(value in range(len(names)) for value in values):
            raise InputError(f"needs {key}, a list of indices into label_names")
        if len(set(values)) < len(values):
            raise InputError(f"{key} lists a class twice")
        return np.array(values, dtype=np.int64)

    base = indices(f"base_classes_{part}")
    novel = indices(f"novel_classes_{part}")
    if "base_classes" in lists:
        training = np.union1d(indices("base_classes"), base)
    else:
        training = np.union1d(indices("base_classes_1"), indices("base_classes_2"))
    both = np.intersect1d(training, novel)
    if len(both):
        raise InputError(f"lists class {both[0]} as both base and novel")
    return _ClassLists(names, training, base, novel)


def _read_shots(path: Path, labels: np.ndarray, novel: np.ndarray, novel_names: np.ndarray, shots: int) -> np.ndarray:
    """The row numbers [novel classes, shots] that a split file lists, after checking that their labels agree."""
    table = read_json(path)
    try:
        rows = np.array(table, dtype=np.int64)[novel, :shots]
        matches = (labels[rows] == novel_names[:, None]) & (rows >= 0)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise InputError("must be a table with a line of training row numbers for each class") from error
    if rows.shape[1] < shots:
        raise InputError(f"lists {rows.shape[1]} shots of each class, not {shots}")
    if not matches.all():
        name = novel_names[~matches.all(1)][0].item()
        raise InputError(f"lists a row for class {name!r} that has another label; keep the benchmark's row order")
    return rows


def imagenet_split(files: BenchmarkFiles, part: int, data: LabelledRows, test: LabelledRows, shots: int) -> Split:
    """The benchmark's split. Methods train on all of its base classes, and the part's own compete with the novel ones.

    Args:
        files: from `find_benchmark_files`.
        part: 1 for validation, or 2 for test.
        data: the training images' features, in the benchmark's order. Labels are indices into `label_names`, or
            those names.
        test: the same for the validation images, which are the queries.
        shots: the most rows that a novel class will be given.

    Returns:
        A split with one trial for each split file.
    """
    check_same_width(data, test)
    features, labels = data
    with about(files.classes):
        lists = _read_class_lists(files.classes, part)
    label_of = lists.names if labels.dtype.kind == "U" else np.arange(len(lists.names))
    names = label_of[np.concatenate([lists.base, lists.novel])]

    training = rows_of(data, label_of[lists.training])
    pool = rows_of(data, names)
    queries = rows_of(test, names)
    check_counts(label_of[lists.training], training.counts, 1, "in the training data")
    check_counts(names, pool.counts, 1, "in the training data")
    check_counts(names, queries.counts, 1, "in the test data")

    shot_counts = shots * (torch.arange(len(names)) >= len(lists.base))
    trials = []
    for path in files.shots:
        with about(path):
            rows = _read_shots(path, labels, lists.novel, label_of[lists.novel], shots)
        trials.append(ClassRows(features, torch.from_numpy(rows.ravel()), shot_counts))
    split_numbers = np.full(len(lists.training), -1)
    split_numbers[np.searchsorted(lists.training, lists.base)] = np.arange(len(lists.base))
    benchmark = Benchmark(tuple(trials), training, torch.from_numpy(split_numbers))
    return Split(names, len(lists.base), pool, queries, has_test_queries=True, benchmark=benchmark)
