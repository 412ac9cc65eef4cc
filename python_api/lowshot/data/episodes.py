"""Draws N-way episodes."""

import numpy as np
import torch
from torch import Tensor


def distinct_numbers(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """Draw without replacement, by Floyd's method, whose cost does not depend on the sizes.

    Args:
        rng: the source of randomness.
        sizes: [n]. None is below `count`.
        count: how many numbers to draw below each size.

    Returns:
        [n, count]: for each size, different numbers below it, in random order.
    """
    drawn = np.empty((count, len(sizes)), np.int64)
    for step in range(count):
        largest = sizes - count + step
        number = (rng.random(len(sizes)) * (largest + 1)).astype(np.int64)
        is_taken = (drawn[:step] == number).any(0)
        drawn[step] = np.where(is_taken, largest, number)
    return rng.permuted(drawn.T, axis=1)


def draw_rows(counts: Tensor, classes: Tensor, rows: int, rng: np.random.Generator) -> Tensor:
    """Draw different rows from each of the given classes.

    Args:
        counts: each class's number of rows. None is below `rows`.
        classes: [episodes, ways].
        rows: how many to draw from each.
        rng: the source of randomness.

    Returns:
        Places [episodes, ways, rows] among rows that lie class by class.
    """
    starts = counts.cumsum(0) - counts
    ranks = distinct_numbers(rng, counts[classes].numpy().ravel(), rows)
    return starts[classes][..., None] + torch.from_numpy(ranks).reshape(*classes.shape, rows)


def draw_episodes(
    counts: Tensor, episodes: int, ways: int, rows: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Draw each episode's classes, and then their rows.

    Args:
        counts: each class's number of rows. None is below `rows`.
        episodes: how many episodes to draw.
        ways: the number of classes in each.
        rows: how many rows to draw from each class.
        rng: the source of randomness.

    Returns:
        Classes [episodes, ways], and places [episodes, ways, rows] among rows that lie class by class.
    """
    classes = torch.from_numpy(distinct_numbers(rng, np.full(episodes, len(counts)), ways))
    return classes, draw_rows(counts, classes, rows, rng)
