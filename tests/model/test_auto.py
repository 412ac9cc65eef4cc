import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lowshot import LowShotClassifier
from lowshot.data.classes import ClassRows
from lowshot.methods.spaces import WhitenedSpace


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


def drawn(labels, shots, seed):
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.choice(np.flatnonzero(labels == name), shots, replace=False) for name in set(labels)])


@pytest.mark.parametrize("shots", [1, 5])
def test_auto_sees_columns_in_mixed_units(shots):
    x, y = load_wine(return_X_y=True)
    draws = [drawn(y, shots, 100 + seed) for seed in range(5)]
    auto, logistic = LowShotClassifier(), make_pipeline(StandardScaler(), LogisticRegression())
    ours, theirs = (np.mean([model.fit(x[rows], y[rows]).score(x, y) for rows in draws]) for model in (auto, logistic))
    assert "standardise=true" in auto.specification_
    assert ours > theirs - 0.03


@pytest.mark.parametrize("dimensions", [2, 16, 300])
@pytest.mark.parametrize("shape", [(8, 1), (3, 1), (3, 3)])
def test_auto_tells_apart_one_shot_of_classes_in_a_line_or_a_plane(shape, dimensions):
    rng = np.random.default_rng(0)
    centres = 30 * np.argwhere(np.ones(shape)) @ np.linalg.qr(rng.normal(size=(dimensions, 2)))[0].T
    labels = np.tile(np.arange(len(centres)), 20)
    x = centres[labels] + rng.normal(size=(len(labels), dimensions))
    assert LowShotClassifier().fit(x[: len(centres)], labels[: len(centres)]).score(x, labels) > 0.98


@pytest.mark.parametrize("standardise", [False, True])
def test_working_in_the_rows_span_changes_no_distance(standardise, classes):
    x, y = classes([6] * 5, dimensions=70)
    rows, queries = ClassRows.group(x, y, 5), torch.randn(9, 70)
    spaces = [WhitenedSpace(0.5, standardise=standardise, quick=quick) for quick in (True, False)]
    distances = []
    for space in spaces:
        space.fit(rows)
        prototypes = space.prototypes(space(queries[:4]), torch.tensor([1, 2, 5, 40]))
        distances.append(torch.cdist(space(queries), prototypes))
        torch.testing.assert_close(space.inverse(space(queries)), queries, atol=1e-4, rtol=0)
        folded = (queries - space.centre) / space.unit @ space.pulled_back(prototypes).T
        torch.testing.assert_close(folded, space(queries) @ prototypes.T, atol=1e-3, rtol=1e-4)
    assert spaces[0].basis.shape == (30, 30)
    torch.testing.assert_close(*distances, atol=0, rtol=1e-4)


def test_misfiled_rows_come_first(classes):
    x, y = classes([20] * 6, separation=2)
    y[[3, 50]] = (y[[3, 50]] + 1) % 6
    assert sorted(LowShotClassifier().fit(x, y).estimate_.likeliest_misfiled(2)) == [3, 50]


def test_more_rows_in_two_classes_cost_the_others_nothing(embeddings):
    (x, y), (queries, truth) = embeddings([12] * 30, separation=0.3), embeddings([60] * 30, seed=1, separation=0.3)
    is_first = np.arange(360) % 12 < 4
    scores = [
        LowShotClassifier().fit(x[rows], y[rows]).score(queries, truth) for rows in (is_first, is_first | (y < 2))
    ]
    assert 0.3 < scores[0] < 0.95
    assert scores[1] > scores[0] - 0.005


def test_a_class_of_one_row_keeps_its_share_beside_a_large_one(embeddings):
    queries, truth = embeddings([100] * 2, seed=99, separation=0.6)
    scores = [LowShotClassifier().fit(*embeddings([1, 30], seed, 0.6)).score(queries, truth) for seed in range(5)]
    assert np.mean(scores) > 0.9


@pytest.mark.parametrize("counts", [[1, 1], [3] * 5, [40, 12, 2, 1]])
@pytest.mark.parametrize("kind", ["embedding", "table"])
def test_the_method_that_auto_names_gives_the_same_model(kind, counts, embeddings, classes):
    x, y = embeddings(counts) if kind == "embedding" else classes(counts)
    model = LowShotClassifier().fit(x, y)
    named = LowShotClassifier(model.specification_).fit(x, y)
    np.testing.assert_array_equal(named.predict_proba(x + 0.5), model.predict_proba(x + 0.5))
    np.testing.assert_array_equal(named.novelty(x + 0.5), model.novelty(x + 0.5))
