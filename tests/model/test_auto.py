import numpy as np
import torch

from lowshot import LowShotClassifier


def test_auto_finds_a_transform_that_helps_and_says_so(classes):
    (x, y), (queries, truth) = classes([40] * 24 + [1] * 10), classes([0] * 24 + [50] * 10, seed=1)
    x, queries = (rows * np.random.default_rng(0).lognormal(0, 1, (len(rows), 1)) for rows in (x + 5, queries + 5))
    auto, plain = (LowShotClassifier(method).fit(x, y) for method in ("auto", "covariance-prior"))
    assert "unit_length=true" in auto.specification_
    assert "with the standard settings" in auto.reason_
    assert auto.score(queries, truth) > plain.score(queries, truth) + 0.05


def test_auto_leaves_angles_where_they_mislead():
    labels = np.arange(4).repeat(30)
    x = labels[:, None] * 5 + np.random.default_rng(0).normal(size=(120, 1))
    assert LowShotClassifier().fit(x, labels).score(x, labels) > 0.95


def test_sharpening_helps_base_classes_and_leaves_the_others_alone(classes):
    (x, y), (queries, truth) = (classes([300] * 8 + [2] * 3, seed=seed, separation=0.4) for seed in (0, 1))
    plain, sharp = (LowShotClassifier(f"covariance-prior:sharpened={on}").fit(x, y) for on in (False, True))
    assert sharp.score(queries[truth < 8], truth[truth < 8]) > plain.score(queries[truth < 8], truth[truth < 8]) + 0.02
    assert torch.equal(sharp._model.method.prototypes[8:], plain._model.method.prototypes[8:])
