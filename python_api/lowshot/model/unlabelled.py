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
# The unlabelled rows are ignored below the first closeness, and used in full above the second.
_CLOSENESS_RANGE = (-0.7, -0.3)
# So it is for each class alone. Its few rows say little, so only a far lower closeness rules it out.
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


def _presence(labelled: ClassRows, counts: Tensor, unlabelled: Tensor, unit: Tensor) -> Tensor:
    """[classes], from 0 to 1: how sure it is that each class occurs among the unlabelled rows.

    Guesses cannot tell, since every row goes to some class. But if the classes occur, a labelled row has neighbours
    among the unlabelled ones that are as near as those rows' own. The closeness is the difference between the two, in
    deviations of all cosines.

    Args:
        labelled: prepared rows.
        counts: [classes], how many each class has had, kept or not.
        unlabelled: prepared rows [rows, D], in random order.
        unit: what to divide the columns by.
    """
    # Small classes have the most to gain or lose, so they are asked first, and count for most.
    smallest_first = counts.argsort(stable=True)[:_MAX_PROBES]
    probes = labelled.reordered(smallest_first).first(min(_PROBES_PER_CLASS, _MAX_PROBES // len(smallest_first)))
    probe_rows = probes.rows().to(unlabelled)
    centre = (probe_rows.sum(0) + unlabelled.sum(0)) / (len(probe_rows) + len(unlabelled))
    probe_rows, unlabelled = (F.normalize((rows - centre) / unit, dim=1) for rows in (probe_rows, unlabelled))

    among_unlabelled = (unlabelled[:_MAX_PROBES] @ unlabelled.T).fill_diagonal_(0)
    usual = _likeness_to_neighbours(among_unlabelled).mean()
    closeness = ((_likeness_to_neighbours(probe_rows @ unlabelled.T) - usual) / among_unlabelled.std()).cpu()
    by_class = torch.zeros(len(probes)).index_add_(0, probes.labels, closeness) / probes.counts
    weights = 1 / counts[smallest_first]
    presence = _ramp(by_class @ weights / weights.sum(), _CLOSENESS_RANGE).repeat(len(counts))
    presence[smallest_first] *= _ramp(by_class, _CLASS_CLOSENESS_RANGE)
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
    presence = _presence(labelled, memory.counts, prepared, method.space.unit)
    if not presence.any():
        return method, f"{subject} changed nothing, since the classes do not seem to occur among them."

    points = method.points(prepared)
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
