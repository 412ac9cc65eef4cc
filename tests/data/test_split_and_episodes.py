import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowshot import InputError
from lowshot.data.episodes import draw_episodes
from lowshot.data.split import make_split


@given(st.lists(st.integers(4, 30), min_size=3, max_size=9), st.integers(1, 3), st.integers(1, 4), st.integers(0, 99))
def test_an_episode_repeats_no_class_and_no_row(counts, ways, rows, seed):
    counts = torch.tensor(counts)
    classes, places = draw_episodes(counts, 20, ways, rows, np.random.default_rng(seed))
    assert (torch.repeat_interleave(counts)[places] == classes[..., None]).all()
    assert all(len(episode.unique()) == ways * rows for episode in places)
    assert all(len(episode.unique()) == ways for episode in classes)


def test_every_row_is_equally_likely_in_every_place():
    places = draw_episodes(torch.tensor([6]), 30_000, 1, 4, np.random.default_rng(0))[1][:, 0]
    shares = torch.stack([column.bincount() for column in places.T]) / len(places)
    assert (shares - 1 / 6).abs().max() < 0.01


def numbered_rows(counts, first_class=0, first_row=0):
    """A row's only feature is its number."""
    labels = first_class + np.arange(len(counts)).repeat(counts)
    return first_row + np.arange(len(labels), dtype=np.float32)[:, None], labels


@given(st.lists(st.integers(4, 15), min_size=4, max_size=8), st.integers(0, 4), st.integers(0, 99))
def test_shared_classes_learn_from_the_data_and_are_tested_on_the_test_data(counts, shared, seed):
    data = numbered_rows(counts)
    test = numbered_rows([5] * 7, first_class=len(counts) - shared, first_row=1000)
    split = make_split(data, None, 3, seed, test)

    assert split.names.tolist() == list(range(len(counts) - shared + 7))
    assert split.base_count == len(counts)
    pool, queries = split.pool.rows()[:, 0], split.queries.rows()[:, 0]
    assert sorted([*pool.tolist(), *queries.tolist()]) == [*data[0][:, 0], *test[0][:, 0]]
    for number in range(len(counts) - shared, len(counts)):
        assert (pool[split.pool.labels == number] < 1000).all()
        assert (queries[split.queries.labels == number] >= 1000).all()
    assert split.queries.counts.all()


def test_enough_classes_are_novel_for_the_ways():
    assert make_split(numbered_rows([20] * 10), None, 1, 0).base_count == 7
    assert make_split(numbered_rows([20] * 10), None, 1, 0, ways=5).base_count == 5


def test_small_classes_are_left_out_on_request():
    data = numbered_rows([40, 40, 8, 8, 5, 1])
    with pytest.raises(InputError, match=r"class 4 has 5 rows, but needs 6 .* \(1 more .* --min-rows 6$"):
        make_split(data, None, 5, 0)
    split = make_split(data, None, 5, 0, min_rows=6)
    assert (split.names.tolist(), split.base_count) == ([0, 1, 2, 3], 2)
    with pytest.raises(InputError, match="needs 2 classes with 50 rows or more, but the data has 0"):
        make_split(data, None, 5, 0, min_rows=50)
