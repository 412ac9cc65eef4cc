"""Finds rows that are near copies of others in their class, as frames of a burst or crops of a photo are.

All distances here are squared. The constants were chosen on crops of photos, and on photos and sentences without any.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.arrays import ceil_div
from lowshot.data.classes import ClassRows

# Two rows are copies if they are closer than this share of the usual distance within their class.
_CLOSE = 0.08
# So are a row and its j nearest, up to the larger share, if the next is `_GAP ** (1 / j)` times as far or more.
_CLOSE_IF_APART = 0.3
_GAP = 5.0
_MIN_GAP = 1.7
_MAX_NEIGHBOURS = 32
# A class of n rows is one burst if its usual distance is under `0.16 min(1, 4 / n)` of that between classes.
_BURST = 0.16
_USUAL_BURST_ROWS = 4
# Narrower features come from tables and small networks, whose classes can truly be that tight. There 4 / n is raised
# to the fourth power.
_MIN_PRETRAINED_WIDTH = 256
# Where so many of the rows are in bursts, or are copies, looser ones are likely to be there too.
_COMMON_BURSTS = 0.4
_BURST_WHERE_COMMON = 0.33
_COMMON_COPIES = 0.2
_CLOSE_IF_APART_WHERE_COMMON = 0.4
# Rows that vary in fewer directions than this come close by chance, so all those ratios are made stricter.
_ENOUGH_DIRECTIONS = 16
# Rows that differ in fewer columns than this can be equal by chance, as in a table of counts or flags.
_MIN_DIFFERING_COLUMNS = 8

_ROUNDING = 1e-4  # Equal rows come out closer than this share of the usual distance.

_SAMPLE_ROWS_PER_CLASS = 32
_SAMPLE_ROWS = 256
_MAX_PAIRS = 1 << 24
_BLOCK_ROWS = (32, 4096)
_VALUES_AT_ONCE = 1 << 21


def _distances(rows: Tensor) -> Tensor:
    """[..., n, n] for rows [..., n, D], with infinity on the diagonal."""
    # A row is the origin, since one far outlier would take the mean, and with it all the digits, away from the rest.
    middle = rows.norm(dim=-1, keepdim=True).median(-2, keepdim=True).indices
    rows = rows - rows.take_along_dim(middle, -2)
    gram = rows @ rows.mT
    squares = gram.diagonal(dim1=-2, dim2=-1).clone()
    distances = gram.mul_(-2).add_(squares[..., None]).add_(squares[..., None, :]).clamp_(min=0)
    distances.diagonal(dim1=-2, dim2=-1).fill_(torch.inf)
    return distances


def _blocks(data: ClassRows, max_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of two or more rows of one class, in batches: their places [runs, n], and their distances [runs, n, n]."""
    run_sizes = ceil_div(data.counts, ceil_div(data.counts, max_rows).clamp(min=1))[data.labels]
    starts = (data.ranks % run_sizes == 0).nonzero()[:, 0]
    sizes = starts.diff(append=torch.tensor([len(data.order)]))
    for size in sizes[sizes > 1].unique().tolist():
        for batch in starts[sizes == size].split(1 + _VALUES_AT_ONCE // (size * max(size, data.dimensions))):
            places = batch[:, None] + torch.arange(size)
            yield places, _distances(data.rows(places.flatten()).unflatten(0, places.shape))


def _usual_distances(data: ClassRows) -> Tensor:
    """[classes]: the median distance within each, from its first rows. It is NaN for a class of one row."""
    sample = data.first(_SAMPLE_ROWS_PER_CLASS)
    usual = torch.full((len(data),), torch.nan)
    for places, distances in _blocks(sample, _SAMPLE_ROWS_PER_CLASS):
        usual[sample.labels[places[:, 0]]] = distances.flatten(1).median(1).values
    return usual


def _look_across_classes(data: ClassRows) -> tuple[float, float, float]:
    """The usual distance between classes; and in how many directions, and how many columns, rows vary."""
    sample = data.first(max(4, _SAMPLE_ROWS // len(data)))
    sample = sample.where(torch.arange(len(sample.order)) < _SAMPLE_ROWS)
    rows = sample.rows()
    is_across = sample.labels[:, None] != sample.labels
    between = _distances(rows)[is_across].median().item()

    # The step to the next row is within a class where it can be. Unrelated steps in k directions have a squared
    # cosine whose median is 0.455 / k.
    labels = sample.labels
    steps = rows[sample.starts[labels] + (sample.ranks + 1) % sample.counts[labels]] - rows
    steps = steps.where(steps.any(1, keepdim=True), rows - rows.mean(0))
    directions = F.normalize(steps, dim=1, eps=1e-30)
    squared_cosine = (directions @ directions.T)[is_across].square().median().item()
    columns = (rows != rows.roll(len(rows) // 2, 0)).sum(1).median().item()
    return between, 0.455 / max(squared_cosine, 1e-9), columns


def _distinct_distances(data: ClassRows, between: float, strictness: float) -> Tensor:
    """[classes]: the distance to expect between rows that are not copies, even in a class that has no such pair."""
    usual = _usual_distances(data)
    exponent = 1 if data.dimensions >= _MIN_PRETRAINED_WIDTH else 4
    size_factor = (_USUAL_BURST_ROWS / data.counts).clamp(max=1) ** exponent
    is_burst = usual < between * _BURST**strictness * size_factor
    if data.counts[is_burst].sum() >= _COMMON_BURSTS * data.counts[usual.isfinite()].sum():
        is_burst = usual < between * _BURST_WHERE_COMMON**strictness
    else:
        # A class is no burst if the others are about as tight.
        is_burst &= usual < _CLOSE_IF_APART * usual.nanmedian()
    pooled = usual.masked_fill(is_burst, torch.nan).nanmedian()
    # A burst's rows are all copies, as far as a burst can reach.
    reach = between * _BURST_WHERE_COMMON**strictness
    return usual.masked_fill(is_burst, reach / max(_CLOSE**strictness, 1e-6)).fmax(pooled)


def _copy_radii(distances: Tensor, usual: Tensor, max_share: float, strictness: float) -> Tensor:
    """[rows]: how far each one's copies reach, from its distances [rows, n] and its class's usual one [rows]."""
    nearest = distances.topk(min(_MAX_NEIGHBOURS, distances.shape[1] - 1), largest=False).values
    gaps = (_GAP ** (1 / torch.arange(1, nearest.shape[1]))).clamp(min=_MIN_GAP) ** strictness
    inner = nearest[:, :-1]
    is_apart = (nearest[:, 1:] > gaps * inner) & (inner < max_share**strictness * usual[:, None])
    return torch.cat([inner * is_apart, _CLOSE**strictness * usual[:, None]], 1).amax(1)


def _followers(is_linked: np.ndarray, distances: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """bool [n]. The row with the most copies, and the nearest ones, stands for them all; and so on among the rest."""
    is_follower = np.zeros(len(keys), dtype=bool)
    degrees = is_linked.sum(1)
    spreads = np.where(is_linked, distances + distances.T, 0).sum(1)
    for row in np.lexsort((keys, spreads, -degrees))[: np.count_nonzero(degrees)]:
        if not is_follower[row]:
            is_follower |= is_linked[row]
    return is_follower


def _search(data: ClassRows, keys: Tensor, usual: Tensor, max_share: float, strictness: float) -> Tensor:
    """As `find_near_copies`, given each class's usual distance, and the share of it beyond which no row is a copy."""
    is_copy = torch.zeros(len(keys), dtype=torch.bool)
    for places, distances in _blocks(data, int(np.clip(_MAX_PAIRS // len(data.order), *_BLOCK_ROWS))):
        block_usual = usual[data.labels[places]]
        block_keys = keys[data.order[places]]
        is_suspect = distances.amin(2) <= max(max_share**strictness, _ROUNDING) * block_usual
        radii = torch.full(places.shape, -1.0)
        radii[is_suspect] = _copy_radii(distances[is_suspect], block_usual[is_suspect], max_share, strictness)
        for run in is_suspect.any(1).nonzero()[:, 0].tolist():
            suspects = is_suspect[run].numpy().nonzero()[0]
            among = distances[run].numpy()[np.ix_(suspects, suspects)]
            run_keys = block_keys[run].numpy()[suspects]
            is_linked = (among <= radii[run].numpy()[suspects]) | (run_keys[:, None] == run_keys)
            np.fill_diagonal(is_linked, False)
            if is_linked.any():
                is_follower = _followers(is_linked | is_linked.T, among, run_keys)
                is_copy[data.order[places[run, suspects[is_follower]]]] = True
    return is_copy


def find_near_copies(data: ClassRows, keys: Tensor) -> Tensor:
    """Finds the rows to leave out so that each group of near copies counts once.

    Args:
        data: rows of two classes or more, in order of arrival. A very large class is searched in runs of that order.
        keys: [rows of `data.features`], their hashes.

    Returns:
        bool [rows of `data.features`].
    """
    # Samples are taken in the order of the hashes, so that the rows' order of arrival does not change the limits.
    by_key = keys[data.order].argsort(stable=True)
    shuffled = ClassRows.group(data.features, data.labels[by_key], len(data), data.order[by_key])
    between, directions, columns = _look_across_classes(shuffled)
    if columns < _MIN_DIFFERING_COLUMNS:
        return torch.zeros(len(keys), dtype=torch.bool)
    strictness = max(1.0, _ENOUGH_DIRECTIONS / directions)
    usual = _distinct_distances(shuffled, between, strictness)
    is_copy = _search(data, keys, usual, _CLOSE_IF_APART, strictness)
    if is_copy.sum() >= _COMMON_COPIES * len(data.order):
        return _search(data, keys, usual, _CLOSE_IF_APART_WHERE_COMMON, strictness)
    return is_copy
