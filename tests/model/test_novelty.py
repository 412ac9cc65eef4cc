import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from lowshot import LowShotClassifier
from lowshot.model.novelty import DEFAULT_ACCEPT


@pytest.mark.parametrize("method", ["auto", "prototypes"])
@pytest.mark.parametrize("counts", [[40] * 20 + [1] * 20, [40] * 20 + [3] * 20, [5] * 40], ids=["1", "3", "5"])
def test_the_share_accepted_is_as_asked_for_every_size_of_class(method, counts, classes):
    queries, truth = classes([40] * 60, dimensions=48, separation=1.2, seed=99)
    shares, expected_strangers = [], []
    for seed in range(10):
        role = np.random.default_rng(seed).permutation(60)  # Some classes are easier than others.
        sizes = np.array(counts + [0] * 20)[role]
        model = LowShotClassifier(method).fit(*classes(sizes, dimensions=48, separation=1.2, seed=seed))
        np.testing.assert_array_equal(model.is_known(queries), model.novelty(queries) <= 0.9)
        shares.append([np.bincount(role[truth] // 20, model.is_known(queries, accept)) / 800 for accept in (0.5, 0.9)])
        thresholds = model._model.thresholds
        expected_strangers.append(np.interp(DEFAULT_ACCEPT, thresholds.levels, thresholds.strangers_accepted))
    half, usual = np.mean(shares, 0)
    assert half[:2] == pytest.approx(0.5, abs=0.1)
    assert usual[:2] == pytest.approx(0.9, abs=0.05)
    assert usual[2] == pytest.approx(np.mean(expected_strangers), abs=0.1)


@pytest.mark.parametrize("counts", [[40] * 8 + [1] * 4, [5] * 12, [1] * 12])
def test_strangers_are_more_novel(counts, classes):
    x, y = classes(counts + [0] * 8, dimensions=64, separation=2)
    queries, truth = classes([30] * 20, dimensions=64, separation=2, seed=1)
    model = LowShotClassifier().fit(x, y)
    assert roc_auc_score(truth >= 12, model.novelty(queries)) > 0.95
    # With one row to a class, the share of known rows is a guess, made for classes that overlap more than these.
    is_known = model.is_known(queries, accept=0.9 if max(counts) > 1 else 0.4)
    assert is_known[truth < 12].mean() > 0.8
    assert is_known[truth >= 12].mean() < 0.3
    assert model.is_known(queries, accept=1).all()


@pytest.mark.parametrize("counts", [[2] * 10, [10] * 2, [12, 12] + [1] * 8])
def test_most_known_rows_are_accepted_with_no_large_class(counts, embeddings):
    queries, _ = embeddings([40] * len(counts), seed=99, separation=0.45)
    models = [LowShotClassifier().fit(*embeddings(counts, seed, separation=0.45)) for seed in range(8)]
    assert np.mean([model.is_known(queries) for model in models]) > 0.85


def test_one_row_of_each_digit_accepts_about_as_many_as_asked():
    x, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    draws = [[rng.choice(np.flatnonzero(y == digit)) for digit in range(10)] for _ in range(20)]
    assert 0.85 < np.mean([LowShotClassifier().fit(x[rows], y[rows]).is_known(x) for rows in draws]) < 0.95
