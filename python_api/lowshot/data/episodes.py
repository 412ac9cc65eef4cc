"""Draws N-way episodes."""

import numpy as np
import torch
from torch import Tensor


def distinct_numbers(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """For each size, `count` different numbers below it, in random order. Floyd's method, so large sizes are free."""
    drawn = np.empty((count, len(sizes)), np.int64)
    for step in range(count):
        last = sizes - count + step
        number = (rng.random(len(sizes)) * (last + 1)).astype(np.int64)
        drawn[step] = np.where((drawn[:step] == number).any(0), last, number)
    return rng.permuted(drawn.T, axis=1)


def draw_episodes(
    counts: Tensor, episodes: int, ways: int, rows: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Classes [episodes, ways], and places [episodes, ways, rows] among rows that lie class by class.

    `counts` is each class's number of rows, and none is below `rows`.
    """
    sizes = counts.numpy()
    classes = distinct_numbers(rng, np.full(episodes, len(sizes)), ways)
    ranks = distinct_numbers(rng, sizes[classes].ravel(), rows).reshape(episodes, ways, rows)
    return torch.from_numpy(classes), torch.from_numpy((sizes.cumsum() - sizes)[classes][..., None] + ranks)
