"""One CP-AAN training step at the paper's size: 20 novel classes, 1000 rows, 512-wide networks."""

from dataclasses import asdict
from unittest import mock

import numpy as np

from benchmarks import baselines
from benchmarks.cases import Case, Plain, each_way
from lowshot.data.classes import ClassRows
from lowshot.methods.cpaan import gan as networks
from lowshot.methods.cpaan import neighbour_sampling as episodes
from lowshot.methods.cpaan import objective
from lowshot.methods.cpaan.hyperparameters import RECIPES
from lowshot.methods.registry import build_method


def trainer(setting):
    rng = np.random.default_rng(0)
    labels = np.arange(200).repeat(100)
    base = ClassRows.group(
        (rng.normal(size=(200, 512))[labels] + rng.normal(size=(20_000, 512))).astype("f4"), labels, 200
    )
    method = build_method("cpaan", 512, asdict(RECIPES["paper"])).to(setting.device)
    method.space.fit(base)
    return [method.trainer(base, seed=0)]


def ours(trainer, backend):
    trainer.prepare(0)
    trainer.step()


def plain_torch(distance):
    def logits(queries, prototypes, scale=1.0):
        return scale * baselines.logits_gemm(queries, prototypes)

    def step(trainer):
        with (
            mock.patch.object(objective, "covariance_distance", distance),
            mock.patch.object(networks, "prototype_logits", logits),
            mock.patch.object(episodes, "prototype_logits", logits),
        ):
            trainer.prepare(0)
            trainer.step()

    return Plain(step)


OTHERS = {"textbook SVD": plain_torch(baselines.distance_svd), "QR form": plain_torch(baselines.distance_qr)}


@each_way([Case("CP-AAN step", "the paper's size", trainer, Plain(ours), OTHERS)])
def test_step(measure):
    measure(tolerance=0)
