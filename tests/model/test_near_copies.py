import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowshot import LowShotClassifier


def with_copies(x, y, rows, times, noise=0.25, seed=77):
    copied = np.repeat(rows, times)
    copies = x[copied] + noise * np.random.default_rng(seed).normal(size=(len(copied), x.shape[1])).astype(np.float32)
    return np.concatenate([x, copies]), np.concatenate([y, y[copied]])


@pytest.mark.parametrize("method", ["auto", "prototypes", "logistic"])
@pytest.mark.parametrize(
    ("counts", "rows", "times", "noise"),
    [
        ([3] * 8, range(24), 3, 0.25),
        ([3] * 8, [0], 30, 0.25),
        ([1] * 8, [0], 3, 0.25),
        ([1] * 8, range(8), 3, 0.25),
        ([1] * 8, range(8), 20, 0.1),
        ([1] * 8, range(8), 1, 0),
        ([1, 1], [0], 3, 0.25),
    ],
    ids=["all cropped", "one long burst", "one of singles", "all singles", "videos", "saved twice", "two classes"],
)
def test_copies_change_nothing(method, counts, rows, times, noise, embeddings):
    (x, y), (queries, _) = embeddings(counts), embeddings([20] * 10, seed=1)
    plain = LowShotClassifier(method).fit(x, y)
    model = LowShotClassifier(method).fit(*with_copies(x, y, rows, times, noise))
    assert (plain.near_copies_, model.near_copies_) == (0, len(rows) * times)
    assert model.class_counts_.sum() == len(x) + model.near_copies_
    np.testing.assert_allclose(model.predict_proba(queries), plain.predict_proba(queries), atol=1e-3)
    np.testing.assert_allclose(model.novelty(queries), plain.novelty(queries), atol=1e-3)
    assert (model.estimate_ and model.estimate_.accuracy) == (plain.estimate_ and plain.estimate_.accuracy)


def test_copies_that_are_added_later_count_once_and_one_takes_over_from_a_removed_row(embeddings):
    x, y = embeddings([3] * 4)
    more_x, more_y = with_copies(x, y, [0, 4], 3)
    model = LowShotClassifier().fit(x, y).add_classes(more_x[12:], more_y[12:])
    assert model.near_copies_ == 6
    assert model.remove_examples(x[:1]).near_copies_ == 5
    assert model._model.memory.counts.tolist() == [3] * 4


@given(st.integers(1, 64), st.lists(st.integers(8, 150), min_size=2, max_size=4), st.integers(0, 99))
def test_rows_that_are_close_by_chance_are_seldom_taken_for_copies(classes, dimensions, counts, seed):
    x, y = classes(counts, dimensions, seed)
    assert LowShotClassifier("prototypes").fit(x, y).near_copies_ <= 0.02 * len(y)


def test_equal_rows_in_a_table_of_flags_all_count():
    rng = np.random.default_rng(0)
    labels = np.arange(2).repeat(300)
    flags = rng.random((600, 5)) < np.where(labels, 0.8, 0.2)[:, None]
    model = LowShotClassifier().fit(flags, labels)
    assert model.near_copies_ == 0
    assert model.score(flags, labels) > 0.9


def test_one_far_row_does_not_make_copies_of_the_others(embeddings):
    x, y = embeddings([10] * 3)
    x[0] = 1e12
    assert LowShotClassifier().fit(x, y).near_copies_ == 0


@given(st.sampled_from([16, 48, 300]), st.sampled_from([2, 20]), st.integers(0, 999))
def test_the_order_of_the_rows_plays_no_part(classes, dimensions, separation, seed):
    x, y = with_copies(*classes([40, 9, 3, 2, 2, 1], dimensions, seed, separation), [0, 1, 2], 2, noise=0.02)
    order = np.random.default_rng(seed).permutation(len(y))
    first, second = (LowShotClassifier().fit(x[rows], y[rows]) for rows in (order, slice(None)))
    assert first.near_copies_ == second.near_copies_
    np.testing.assert_allclose(first.predict_proba(x), second.predict_proba(x), atol=1e-4)


def test_large_classes_that_lie_far_apart_are_not_bursts_because_small_ones_look_so(classes):
    x, y = classes([40, 40, 2, 2, 3, 3], 48, separation=8)
    assert LowShotClassifier().fit(x, y).near_copies_ == 0
