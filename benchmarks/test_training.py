"""One CP-AAN training step at the paper's size: 20 novel classes, 1000 rows, 512-wide networks."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch

from benchmarks import baselines
from benchmarks.cases import Case, Plain, each_way
from lowshot.data.classes import ClassRows
from lowshot.methods.cpaan import gan, neighbour_sampling, objective
from lowshot.methods.registry import choose_method

DIMENSIONS = 512


def trainer_and_covariances(loss, classes, rows, setting):
    """On white noise, whose flat spectrum is the eigensolver's slowest case."""
    rng = np.random.default_rng(0)
    labels = np.arange(classes).repeat(rows)
    features = rng.normal(size=(classes, DIMENSIONS))[labels] + rng.normal(size=(len(labels), DIMENSIONS))
    base = ClassRows.group(features.astype(np.float32), labels, classes)
    method = choose_method(f"cpaan:recipe=paper:covariance_loss={loss}").build(DIMENSIONS).to(setting.device)
    method.space.fit(base)
    covariances = baselines.covariance(method.points(base.rows()).unflatten(0, (classes, rows)))
    return [method.trainer(base, seed=0), covariances]


def step(trainer, covariances, backend=None):
    trainer.prepare(0)
    trainer.step()


@contextmanager
def plain_logits():
    def logits(queries, prototypes, scale=1.0):
        return scale * baselines.logits_gemm(queries, prototypes)

    with (
        mock.patch.object(gan, "prototype_logits", logits),
        mock.patch.object(neighbour_sampling, "prototype_logits", logits),
    ):
        yield


def eager_step(trainer):
    """A captured step would replay lowshot's kernels, and torch's solvers cannot be captured."""
    trainer.prepare(0)
    trainer._step()


def pooled_step(distance, trainer, covariances):
    with plain_logits(), mock.patch.object(objective, "covariance_distance", distance):
        eager_step(trainer)


def eigvalsh_step(trainer, covariances):
    """The same step but for the distance. Its class covariances are computed beforehand too."""

    def distances(base_classes, generated, rank):
        differences = covariances[base_classes] - baselines.covariance(generated)[:, None]
        return torch.linalg.eigvalsh(differences).abs().topk(rank).values.sum(-1)

    with mock.patch.object(trainer.objective.covariances, "distances", distances):
        eager_step(trainer)


POOLED = {
    "textbook SVD": Plain(partial(pooled_step, baselines.distance_svd)),
    "QR form": Plain(partial(pooled_step, baselines.distance_qr)),
}
PER_PAIR = {"eigvalsh": Plain(eigvalsh_step)}


def case(work, loss, classes, rows, others):
    return Case("CP-AAN step", work, partial(trainer_and_covariances, loss, classes, rows), Plain(step), others)


@each_way(
    [
        case("the paper's size", "pooled", 200, 100, POOLED),
        case("per pair, classes of 100 rows", "per-pair", 200, 100, PER_PAIR),
        case("per pair, classes of 1000 rows", "per-pair", 64, 1000, PER_PAIR),
    ]
)
def test_step(measure):
    measure(tolerance=0)
