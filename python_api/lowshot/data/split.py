"""Divides labelled rows into base and novel classes, and into training rows and queries."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowshot.data.arrays import Features, join_features
from lowshot.data.classes import ClassRows, find_base_classes
from lowshot.data.labels import encode_labels
from lowshot.errors import InputError

LabelledRows = tuple[Features, np.ndarray]  # Features [rows, D], and canonical labels [rows].

_MIN_NOVEL_CLASSES = 2


@dataclass(frozen=True)
class Benchmark:
    """What a published benchmark fixes besides its classes.

    Attributes:
        shots: for each trial, the novel classes' rows. The first K of a class are its K shots.
        training: every base class that methods train on, including those that do not compete with the novel ones.
        split_numbers: for each class of `training`, its number in the split, or -1 if it does not compete.
    """

    shots: tuple[ClassRows, ...]
    training: ClassRows
    split_numbers: Tensor


@dataclass(frozen=True)
class Split:
    """The classes and rows of an evaluation. Base classes come first in every part.

    Attributes:
        names: each class's label.
        base_count: how many of the classes are base classes.
        pool: the rows that base classes train on, and that shots are drawn from.
        queries: the rows that are classified.
        has_test_queries: whether novel classes take their queries from test data, which must never give a shot.
        benchmark: a published benchmark's own shots and training classes, if this is one.
    """

    names: np.ndarray
    base_count: int
    pool: ClassRows
    queries: ClassRows
    has_test_queries: bool = False
    benchmark: Benchmark | None = None

    @property
    def is_base(self) -> Tensor:
        """A mask [classes]."""
        return torch.arange(len(self.names)) < self.base_count

    @property
    def novel_names(self) -> np.ndarray:
        """The labels of the novel classes."""
        return self.names[self.base_count :]

    @property
    def training(self) -> ClassRows:
        """The classes that methods are fitted to before they see a novel one."""
        return self.benchmark.training if self.benchmark else self.pool.classes(self.is_base)

    @property
    def description(self) -> dict[str, Any]:
        """What the results record of the split."""
        return {
            "base_classes": self.base_count,
            "training_classes": len(self.training),
            "novel_classes": self.novel_names.tolist(),
        }

    @property
    def query_offset(self) -> int:
        """What to add to a query's row number, to count the data's rows first and the test data's after them."""
        return 0 if self.queries.features is self.pool.features else len(self.pool.features)

    @cached_property
    def novel_rows(self) -> ClassRows:
        """The novel classes' pool and queries together. N-way episodes draw from these unless `has_test_queries`."""
        pool = self.pool.classes(~self.is_base)
        queries = self.queries.classes(~self.is_base)
        by_class = torch.cat([pool.labels, queries.labels]).argsort(stable=True)
        return ClassRows(pool.features, torch.cat([pool.order, queries.order])[by_class], pool.counts + queries.counts)

    def shots(self, count: int, seed: int, trial: int = 0) -> ClassRows:
        """Draw the novel classes' shots for one trial. A trial's draw of fewer shots is part of its draw of more.

        Args:
            count: the number of rows for each novel class.
            seed: the evaluation's seed.
            trial: the trial's number, from 0.

        Returns:
            All the classes, of which the base ones are empty.
        """
        if self.benchmark:
            return self.benchmark.shots[trial].first(count)
        novel_pool = self.pool.where(self.pool.labels >= self.base_count)
        return novel_pool.shuffled(seed + 1 + trial).first(count)


def rows_of(data: LabelledRows, classes: np.ndarray) -> ClassRows:
    """Select classes without copying their features.

    Args:
        data: features and labels.
        classes: the labels of the classes to select.

    Returns:
        Those classes, numbered in that order. One that the data lacks is empty.
    """
    features, labels = data
    names, numbers = encode_labels(labels)
    number_of = {name: number for number, name in enumerate(names.tolist())}
    empty_class = len(names)
    wanted = torch.tensor([number_of.get(name, empty_class) for name in classes.tolist()])
    return ClassRows.group(features, numbers, len(names) + 1).reordered(wanted)


def check_counts(names: np.ndarray, counts: Tensor, needed: Tensor | int, purpose: str, advice: str = "") -> None:
    """Refuse classes that have too few rows, and name the first.

    Args:
        names: each class's label.
        counts: each class's number of rows.
        needed: how many rows every class needs, or each one.
        purpose: what they are needed for, as the end of "but needs 20 ...".
        advice: what the user can do about it.
    """
    needed = torch.as_tensor(needed).expand_as(counts)
    short = (counts < needed).nonzero()[:, 0].tolist()
    if not short:
        return
    first = short[0]
    message = f"class {names[first].item()!r} has {int(counts[first])} rows, but needs {int(needed[first])} {purpose}"
    if len(short) > 1:
        message += f" ({len(short) - 1} more classes are short too)"
    raise InputError(f"{message}; {advice}" if advice else message)


def small_class_advice(option: str, highest: int, min_rows: int) -> str:
    """What to do about classes that are too small to evaluate.

    Args:
        option: the option that asks for too many rows.
        highest: its highest value that the smallest class allows. Below 1, lowering it cannot help.
        min_rows: the rows that a class needs with the options as they are.

    Returns:
        Advice for `check_counts`.
    """
    leave_out = f"leave the small classes out with --min-rows {min_rows}"
    return f"use --{option} {highest} or less, or {leave_out}" if highest >= 1 else f"add rows, or {leave_out}"


def check_same_width(data: LabelledRows, test: LabelledRows) -> None:
    """Refuse test data of another width than the data's.

    Args:
        data: features and labels.
        test: the same for the test data.
    """
    width = data[0].shape[1]
    test_width = test[0].shape[1]
    if width != test_width:
        raise InputError(f"the data has {width} dimensions, but the test data has {test_width}")


def _default_base_mask(counts: np.ndarray, min_novel: int, seed: int) -> np.ndarray:
    """The small classes are novel. If there are too few of them, so is a random third of all classes."""
    is_base = find_base_classes(torch.from_numpy(counts)).numpy()
    if (~is_base).sum() < min_novel:
        shuffled = np.random.default_rng(seed).permutation(len(counts))
        is_base[shuffled[: max(min_novel, len(counts) // 3)]] = False
    return is_base


def _choose_classes(
    labels: np.ndarray, base_classes: np.ndarray | None, min_novel: int, min_rows: int, seed: int
) -> tuple[np.ndarray, int]:
    """The labels of the classes to evaluate, with the base classes first, and how many of those there are."""
    names, numbers = encode_labels(labels)
    counts = np.bincount(numbers)
    if base_classes is not None:
        unknown = set(base_classes.tolist()) - set(names.tolist())
        if unknown:
            raise InputError(f"base class {min(unknown)!r} is not in the data")
    is_kept = counts >= min_rows
    if is_kept.sum() < _MIN_NOVEL_CLASSES:
        which = f" with {min_rows} rows or more" if min_rows > 1 else ""
        raise InputError(f"evaluation needs {_MIN_NOVEL_CLASSES} classes{which}, but the data has {is_kept.sum()}")
    names = names[is_kept]
    if base_classes is None:
        is_base = _default_base_mask(counts[is_kept], min_novel, seed)
    else:
        is_base = np.isin(names, base_classes)
    if (~is_base).sum() < _MIN_NOVEL_CLASSES:
        raise InputError(
            f"evaluation needs {_MIN_NOVEL_CLASSES} novel classes, but {is_base.sum()} of the {len(names)} are "
            "base classes; name fewer with --base-classes, or use --all-novel"
        )
    return np.concatenate([names[is_base], names[~is_base]]), int(is_base.sum())


def _divide_rows(names: np.ndarray, base_count: int, rows: ClassRows, shots: int, is_test: Tensor) -> Split:
    """A class with rows on both sides of the mask `is_test` is divided by it. Any other gives a third as queries."""
    test_counts = rows.where(is_test).counts
    is_in_both = (test_counts > 0) & (test_counts < rows.counts)
    training_counts = (rows.counts * 2 // 3).maximum(_rows_to_learn_from(len(names), base_count, shots))
    is_query = torch.where(is_in_both[rows.labels], is_test, rows.ranks >= training_counts[rows.labels])
    has_test_queries = bool(is_in_both[base_count:].any())
    return Split(names, base_count, rows.where(~is_query), rows.where(is_query), has_test_queries)


def _rows_to_learn_from(classes: int, base_count: int, shots: int) -> Tensor:
    """The fewest rows that each class must have in the pool."""
    return torch.where(torch.arange(classes) < base_count, 1, shots)


def _check_class_sizes(split: Split, shots: int) -> None:
    """For trials, in which every class is learned from and tested on."""
    needed = _rows_to_learn_from(len(split.names), split.base_count, shots)
    if split.has_test_queries:
        advice = small_class_advice("shots", int(split.pool.counts.min()), shots)
        check_counts(split.names, split.pool.counts, needed, "to learn from", advice)
        advice = "add its rows there, or take the class out of the data"
        check_counts(split.names, split.queries.counts, 1, "in the test data", advice)
    else:
        counts = split.pool.counts + split.queries.counts
        advice = small_class_advice("shots", int(counts.min()) - 1, shots + 1)
        check_counts(split.names, counts, needed + 1, "to learn from and to test on", advice)


def make_split(
    data: LabelledRows,
    base_classes: np.ndarray | None,
    shots: int,
    seed: int,
    test: LabelledRows | None = None,
    *,
    ways: int | None = None,
    min_rows: int = 1,
) -> Split:
    """Choose the base and novel classes, and each class's queries.

    Args:
        data: features and labels.
        base_classes: their labels. With None, the classes that only `test` has are novel. If it has none, the small
            classes are, and if there are too few of those, a random third.
        shots: the most rows that a novel class will be given.
        seed: decides the random classes and queries.
        test: the queries of the classes that `data` has too, with labels spelled alike. Any other class gives a third
            of its rows as queries.
        ways: for N-way episodes, N. They need that many novel classes, and check the classes' sizes themselves.
        min_rows: classes with fewer rows are left out.

    Returns:
        The split. Features are copied only if `test` has classes of its own.
    """
    data_rows = len(data[0])
    if test is not None:
        check_same_width(data, test)
        if not np.isin(np.unique(test[1]), np.unique(data[1])).all():
            base_classes = np.unique(data[1]) if base_classes is None else base_classes
            data = (join_features(data[0], test[0]), np.concatenate([data[1], test[1]]))
            test = None
    names, base_count = _choose_classes(data[1], base_classes, ways or _MIN_NOVEL_CLASSES, min_rows, seed)
    rows = rows_of(data, names).shuffled(seed)
    if test is None:
        split = _divide_rows(names, base_count, rows, shots, is_test=rows.order >= data_rows)
    else:
        split = Split(names, base_count, rows, rows_of(test, names), has_test_queries=True)
    if ways is None:
        _check_class_sizes(split, shots)
    return split
