"""The ImageNet low-shot benchmark's own classes and shots (Hariharan and Girshick, 2017), from the user's copy."""

from pathlib import Path

import numpy as np
import torch

from lowshot.data.classes import ClassRows
from lowshot.data.split import Labelled, Split, check_counts, check_same_width, rows_of
from lowshot.errors import InputError, about
from lowshot.io.text_files import read_json


def _fixed_shots(
    path: Path, data: Labelled, indices: np.ndarray, names: np.ndarray, base: int, shots: int
) -> ClassRows:
    table = read_json(path)
    try:
        rows = np.array(table, dtype=np.int64)[indices[base:], :shots]
        matches = (data[1][rows] == names[base:, None]) & (rows >= 0)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError("must be a table with a line of training row numbers for each class") from error
    if rows.shape[1] < shots:
        raise InputError(f"lists {rows.shape[1]} shots of each class, not {shots}")
    if not matches.all():
        name = names[base:][~matches.all(1)][0].item()
        raise InputError(f"lists a row for class {name!r} that has another label; keep the benchmark's row order")
    return ClassRows(data[0], torch.from_numpy(rows.ravel()), shots * (torch.arange(len(names)) >= base))


def imagenet_split(folder: Path, part: int, data: Labelled, test: Labelled, shots: int) -> Split:
    """Part 1 is for validation, and part 2 for test. Labels are indices into `label_names`, or those names."""
    check_same_width(data, test)
    with about(folder / "label_idx.json"):
        lists = read_json(folder / "label_idx.json")
        try:
            base, novel = (np.array(lists[f"{kind}_classes_{part}"], dtype=np.int64) for kind in ("base", "novel"))
            indices = np.concatenate([base, novel])
            names = np.array(lists["label_names"])[indices] if data[1].dtype.kind == "U" else indices
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"needs label_names, and base_classes_{part} and novel_classes_{part} that index it"
            ) from error
    pool, queries = rows_of(data, names), rows_of(test, names)
    check_counts(names, pool.counts, 1, "in the training data")
    check_counts(names, queries.counts, 1, "in the test data")
    trials = []
    for path in sorted(folder.glob("splitfile_*.json")):
        with about(path):
            trials.append(_fixed_shots(path, data, indices, names, len(base), shots))
    if not trials:
        raise InputError(f"{folder}: holds no splitfile_1.json")
    return Split(names, len(base), pool, queries, tuple(trials))
