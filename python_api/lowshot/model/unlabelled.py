"""Moves the prototypes of small classes towards the unlabelled rows that are likely to be theirs.

The constants were chosen on CIFAR-100, CLINC150 and Cars.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.io.image_sets import listing
from lowshot.methods.interface import Method

# A model keeps about 32 MB of unlabelled rows, or more for many classes, up to the second limit.
_USUAL_VALUES = 1 << 23
_MAX_VALUES = 1 << 25
_ROWS_PER_CLASS = 32
_MAX_GUESSES = 1 << 25

_ROUNDS = 4
_MAX_WEIGHT = 4.0  # All the unlabelled rows together count for no more than so many labelled rows of a class.
_SHARPNESS = 2.0  # Guesses are firmer than the model's probabilities, so that they do not blur the classes together.

_NEIGHBOURS = 3
_MIN_ROWS = 2 * _NEIGHBOURS
_ROWS_PER_CLASS_TO_ASK = 5
_MAX_PROBES = 500
_NEAR_COPY_COSINE = 0.9
# The unlabelled rows are ignored below the first value of a range, and used in full above the second.
_CLOSENESS_RANGE = (-0.7, -0.35)
_EXCESS_RANGE = (0.38, 0.55)
# One class's few rows say little, so only a far lower closeness rules it out.
_CLASS_CLOSENESS_RANGE = (-2.5, -1.5)
_MIN_SHARE_TO_MENTION = 0.01


def max_unlabelled_rows(class_count: int, dimensions: int) -> int:
    """How many unlabelled rows a model keeps."""
    wanted = max(_USUAL_VALUES // dimensions, _ROWS_PER_CLASS * class_count)
    return min(wanted, _MAX_VALUES // dimensions, _MAX_GUESSES // class_count)


def _ramp(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    low, high = bounds
    return ((values - low) / (high - low)).nan_to_num(0).clamp(0, 1)


def _likeness_to_neighbours(cosines: Tensor) -> Tensor:
    """[rows]: the mean of the highest cosines. A row's near copies, and the row itself, say nothing of its class."""
    is_copy = cosines > _NEAR_COPY_COSINE
    # Where most cosines of a class are that high, they are its true ones.
    is_copy &= is_copy.sum(1, keepdim=True) <= 2 * _NEIGHBOURS
    return cosines.masked_fill(is_copy, -1).topk(_NEIGHBOURS).values.clamp(min=0).mean(1)


def _closeness(probes: Tensor, unlabelled: Tensor) -> Tensor:
    """[probes]: how much nearer each one's unlabelled neighbours are than those rows' own are, in deviations.

    It is about 0 for a row whose class occurs among them, and lower beside clusters of strangers.
    """
    cosines = (unlabelled[:_MAX_PROBES] @ unlabelled.T).fill_diagonal_(0)
    return (_likeness_to_neighbours(probes @ unlabelled.T) - _likeness_to_neighbours(cosines).mean()) / cosines.std()


def _excess(means: Tensor, unlabelled: Tensor, labelled: Tensor, labels: Tensor) -> Tensor:
    """[means]: how much nearer each class's best unlabelled row is than the best of as many rows of other classes.

    It is in deviations, and about 0 where the unlabelled rows are scattered over many unknown classes. Rows must come
    in random order.
    """
    to_unlabelled = means @ unlabelled.T
    is_own_class = torch.arange(len(means))[:, None] == labels
    to_other_classes = (means @ labelled.T).masked_fill_(is_own_class.to(means.device), -1)
    block = min(len(unlabelled), len(labelled))
    best = [cosines.unfold(1, block, block).amax(2).mean(1) for cosines in (to_unlabelled, to_other_classes)]
    return (best[0] - best[1]) / to_unlabelled.std()


def _presence(method: Method, labelled: ClassRows, counts: Tensor, points: Tensor) -> Tensor:
    """[classes], from 0 to 1: how sure it is that each class occurs among the unlabelled rows.

    Guesses cannot tell, since every row goes to some class. So labelled rows are used as probes.

    Args:
        method: the model's.
        labelled: prepared rows.
        counts: [classes], how many each class has had, kept or not.
        points: the unlabelled rows in the method's space, in random order.
    """
    # Small classes have the most to gain or lose, so they are asked first, and count for most.
    smallest_first = counts.argsort(stable=True)
    asked = smallest_first[:_MAX_PROBES]
    sample = labelled.reordered(smallest_first).first(_ROWS_PER_CLASS_TO_ASK)
    sample = sample.where(torch.arange(len(sample.order)) < len(points) + _MAX_PROBES * _ROWS_PER_CLASS_TO_ASK)
    sample_points = method.points(sample.rows())
    centre = (sample_points.sum(0) + points.sum(0)) / (len(sample_points) + len(points))
    means = method.points(sample.means[: len(asked)])
    sample_points, means, points = (F.normalize(rows - centre, dim=1) for rows in (sample_points, means, points))

    is_probe = (sample.labels < len(asked)) & (sample.ranks < _MAX_PROBES // len(asked))
    probe_counts = sample.labels[is_probe].bincount()
    closeness = sample.labels[is_probe].bincount(_closeness(sample_points[is_probe], points).cpu()) / probe_counts
    shuffle = torch.from_numpy(np.random.default_rng(0).permutation(len(sample_points)))
    excess = _excess(means, points, sample_points[shuffle], sample.labels[shuffle]).cpu()

    weights = F.normalize(1 / counts[asked], p=1, dim=0)
    # Few rows cannot show that there is no excess, so it gets the benefit of its standard error.
    doubt = (weights.square() / sample.counts[: len(asked)]).sum().sqrt()
    overall = _ramp(closeness @ weights, _CLOSENESS_RANGE) * _ramp(excess @ weights + doubt, _EXCESS_RANGE)
    presence = overall.repeat(len(counts))
    presence[asked] *= _ramp(closeness, _CLASS_CLOSENESS_RANGE)
    return presence


def _blended(memory: ClassMemory, guessed_means: Tensor, weights: Tensor) -> ClassMemory:
    counts = memory.counts + weights
    return replace(memory, means=memory.means.lerp(guessed_means, (weights / counts)[:, None]), counts=counts)


def adapt_to_unlabelled(
    method: Method, memory: ClassMemory, scale: float, labelled: ClassRows, unlabelled: Tensor, labels: np.ndarray
) -> tuple[Method, str]:
    """Learns from unlabelled rows by a few rounds of self-training.

    The classes' shares of the rows are not estimated, since with few classes that estimate runs away.

    Args:
        method: one whose `means_suffice`, updated to `memory`. It stays as it is.
        memory: the labelled classes. Guesses never enter it.
        scale: what turns the method's scores into logits.
        labelled: prepared rows.
        unlabelled: [rows, D] as the user gave them, in random order.
        labels: the classes' names.

    Returns:
        The method with other prototypes, and what changed in words.
    """
    subject = f"The {len(unlabelled)} unlabelled example{'s' * (len(unlabelled) > 1)}"
    if len(unlabelled) < _MIN_ROWS:
        return method, f"{subject} changed nothing, since at least {_MIN_ROWS} are needed."
    prepared = method.prepare(unlabelled.to(method.device))
    points = method.points(prepared)
    presence = _presence(method, labelled, memory.counts, points)
    if not presence.any():
        return method, f"{subject} changed nothing, since the classes do not seem to occur among them."

    scores = method.scores(points)
    first_guesses = scores.argmax(1)
    for _ in range(_ROUNDS):
        guesses = (_SHARPNESS * scale * scores).softmax(1)
        guessed_counts = guesses.sum(0).cpu()
        guessed_means = (guesses.T @ prepared).cpu() / guessed_counts.clamp(min=1e-20)[:, None]
        weights = guessed_counts / (1 + guessed_counts / _MAX_WEIGHT)
        # This scales the guessed rows' share of each mean by the presence.
        weights = presence * weights / (1 + (1 - presence) * weights / memory.counts)
        method = method.updated(_blended(memory, guessed_means, weights))
        scores = method.scores(points)

    shares = weights / (weights + memory.counts)
    most_moved = shares.argsort(descending=True, stable=True)[: int((shares >= _MIN_SHARE_TO_MENTION).sum())]
    if not len(most_moved):
        return method, f"{subject} changed next to nothing, since the classes have so many labelled ones."
    names = listing(labels[most_moved.numpy()].tolist(), 5)
    changed = int((scores.argmax(1) != first_guesses).sum())
    return method, (
        f"{subject} adjusted {len(most_moved)} of the {len(labels)} classes ({names}), "
        f"which changed the predicted class of {changed} of those examples."
    )
