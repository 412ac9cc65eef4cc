import copy

import numpy as np
import pytest

from lowshot import InputError, LowShotClassifier
from lowshot.model import unlabelled

BASE, ADDED, STRANGERS = range(12), range(12, 22), range(22, 30)


@pytest.fixture(scope="module")
def world(classes):
    def rows(which, counts, seed):
        sizes = np.zeros(30, int)
        sizes[which] = counts
        return classes(sizes, 48, seed, separation=0.35)

    return rows


@pytest.fixture(scope="module")
def one_shot(world):
    return LowShotClassifier().fit(*world(BASE, 40, 0)).add_classes(*world(ADDED, 1, 1))


def test_an_uneven_pile_with_strangers_helps_and_is_not_counted(world, one_shot, tmp_path):
    pile = np.concatenate([world(ADDED, [5, 60, 20, 0, 40, 10, 30, 15, 50, 25], 2)[0], world(STRANGERS, 8, 3)[0]])
    queries, truth = world(ADDED, 60, 4)
    model = copy.deepcopy(one_shot).add_unlabelled(pile)
    assert model.score(queries, truth) > one_shot.score(queries, truth) + 0.05
    assert model.class_counts_.tolist() == one_shot.class_counts_.tolist()
    np.testing.assert_allclose(model.predict_proba(queries[:1]), model.predict_proba(queries)[:1], atol=1e-5)

    in_two_parts = copy.deepcopy(one_shot).add_unlabelled(pile[100:]).add_unlabelled(pile[:150])
    in_two_parts.save(tmp_path / "model")
    loaded = LowShotClassifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(queries), model.predict_proba(queries), atol=1e-5)
    # The gain outlives other changes.
    assert loaded.rename_classes({0: -1}).score(queries, truth) > one_shot.score(queries, truth) + 0.05
    np.testing.assert_allclose(
        model.remove_unlabelled().predict_proba(queries), one_shot.predict_proba(queries), atol=1e-5
    )


@pytest.mark.parametrize(("which", "count"), [(STRANGERS, 40), ([*BASE, *STRANGERS], 10), (ADDED[:1], 1)])
def test_a_pile_without_the_classes_does_no_harm(which, count, world, one_shot):
    queries, truth = world(ADDED, 60, 4)
    model = copy.deepcopy(one_shot).add_unlabelled(world(list(which), count, 5)[0])
    assert model.score(queries, truth) > one_shot.score(queries, truth) - 0.005


def test_the_pile_is_bounded_and_a_row_that_is_labelled_or_removed_leaves_it(world, one_shot, monkeypatch):
    monkeypatch.setattr(unlabelled, "_MAX_VALUES", 48 * 100)
    model = copy.deepcopy(one_shot).add_unlabelled(world(ADDED, 30, 2)[0])
    pile = model._model.unlabelled.rows.numpy()
    assert len(pile) == 100
    model.add_classes(pile[:2], [12, 13]).remove_examples(pile[2:5])
    np.testing.assert_array_equal(model._model.unlabelled.rows, pile[5:])


def test_a_method_that_cannot_use_a_pile_says_so(data):
    with pytest.raises(InputError, match="'logistic' cannot learn from unlabelled"):
        LowShotClassifier("logistic").fit(data.x, data.y).add_unlabelled(data.queries)


def test_suggestions_go_to_the_classes_that_need_labels(world, one_shot):
    rows, labels = world(range(22), 15, 6)
    chosen = one_shot.suggest(np.concatenate([rows, rows, world(ADDED, 1, 1)[0]]), 10)
    assert chosen.max() < len(rows)
    assert len(set(labels[chosen].tolist()) & set(ADDED)) >= 7
    assert sorted(one_shot.suggest(rows[:3], 10)) == [0, 1, 2]
