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
_PROBES_PER_CLASS = 5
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


def _closeness(to_unlabelled: Tensor, unlabelled: Tensor) -> Tensor:
    """[probes]: how much nearer each one's unlabelled neighbours are than those rows' own are, in deviations.

    It is about 0 for a row whose class occurs among them, and lower beside clusters of strangers.
    """
    cosines = (unlabelled[:_MAX_PROBES] @ unlabelled.T).fill_diagonal_(0)
    return (_likeness_to_neighbours(to_unlabelled) - _likeness_to_neighbours(cosines).mean()) / cosines.std()


def _excess(to_unlabelled: Tensor, to_other_classes: Tensor) -> Tensor:
    """[probes]: how much nearer each one's best unlabelled row is than the best of as many rows of other classes.

    It is in deviations, and about 0 where the unlabelled rows are scattered over many unknown classes. Both arguments
    are cosines to rows in random order, and the second has -1 for a probe's own class.
    """
    block = min(to_unlabelled.shape[1], to_other_classes.shape[1])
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
    asked = counts.argsort(stable=True)[:_MAX_PROBES]
    probes = labelled.reordered(asked).first(min(_PROBES_PER_CLASS, _MAX_PROBES // len(asked)))
    probe_points = method.points(probes.rows())
    centre = (probe_points.sum(0) + points.sum(0)) / (len(probe_points) + len(points))
    probe_points, points = (F.normalize(rows - centre, dim=1) for rows in (probe_points, points))
    to_unlabelled = probe_points @ points.T
    is_own_class = (probes.labels[:, None] == probes.labels).to(points.device)
    to_other_classes = (probe_points @ probe_points.T).masked_fill(is_own_class, -1)
    to_other_classes = to_other_classes[:, np.random.default_rng(0).permutation(len(probe_points))]

    weights = F.normalize(1 / (counts[asked] * probes.counts)[probes.labels], p=1, dim=0)
    closeness = _closeness(to_unlabelled, points).cpu()
    # Few probes cannot show that there is no excess, so it gets the benefit of its standard error.
    excess = _excess(to_unlabelled, to_other_classes).cpu() @ weights + weights.norm()
    presence = (_ramp(closeness @ weights, _CLOSENESS_RANGE) * _ramp(excess, _EXCESS_RANGE)).repeat(len(counts))
    by_class = torch.zeros(len(probes)).index_add_(0, probes.labels, closeness) / probes.counts
    presence[asked] *= _ramp(by_class, _CLASS_CLOSENESS_RANGE)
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
