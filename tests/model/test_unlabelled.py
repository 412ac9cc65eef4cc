import copy

import numpy as np
import pytest

from lowshot import InputError, LowShotClassifier
from lowshot.io.dataset import Dataset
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


@pytest.mark.parametrize("shots", [1, 2])
def test_two_classes_gain_and_never_collapse(shots, embeddings):
    queries, truth = embeddings([200] * 2, seed=99, separation=0.4)
    gains = []
    for seed in range(10):
        model = LowShotClassifier().fit(*embeddings([shots] * 2, seed, separation=0.4))
        before = model.score(queries, truth)
        model.add_unlabelled(embeddings([20, 10 + 3 * seed], 50 + seed, separation=0.4)[0])
        gains.append(model.score(queries, truth) - before)
    assert np.mean(gains) > 0.02
    assert min(gains) > -0.02


def test_the_model_says_what_unlabelled_rows_changed(embeddings, tmp_path):
    model = LowShotClassifier().fit(*embeddings([2] * 3))
    assert model.unlabelled_effect_ == ""
    strangers = embeddings([0] * 3 + [20] * 3, seed=1)[0]
    assert "do not seem to occur" in copy.deepcopy(model).add_unlabelled(strangers).unlabelled_effect_
    assert "at least 6 are needed" in copy.deepcopy(model).add_unlabelled(strangers[:1]).unlabelled_effect_
    model.add_unlabelled(embeddings([20] * 3, seed=1)[0]).save(tmp_path / "model")
    assert "60 unlabelled examples adjusted 3 of the 3" in LowShotClassifier.load(tmp_path / "model").unlabelled_effect_
    assert model.remove_unlabelled().unlabelled_effect_ == ""


@pytest.mark.parametrize("knows_images", [True, False])
def test_an_image_is_removed_even_if_its_features_have_changed_a_little(knows_images, embeddings):
    def images(rows, numbers, labels=None):
        digests = np.repeat(np.uint8(numbers)[:, None] + 1, 32, 1)
        return Dataset(rows, labels, list(numbers), digests=digests)

    (x, y), (unlabelled, _) = embeddings([3] * 2), embeddings([10] * 2, seed=1)
    model = LowShotClassifier().fit(images(x, range(6), y) if knows_images else x, None if knows_images else y)
    model.add_unlabelled(images(unlabelled, range(6, 26)) if knows_images else unlabelled)
    embedded_again = images(np.stack([x[0], unlabelled[0]]) * 1.001, [0, 6])
    model.remove_examples(embedded_again)
    assert (model.class_counts_.tolist(), len(model._model.unlabelled)) == ([2, 3], 19)
    with pytest.raises(InputError, match="none of these"):
        model.remove_examples(embedded_again)
    model.add_unlabelled(images(unlabelled[1:3] * 1.001, [7, 8]))
    assert len(model._model.unlabelled) == 19


def test_a_thousand_classes_gain_where_single_rows_say_little():
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.45, (1000, 192))
    labels = [np.arange(1000).repeat(count) for count in (3, 20, 2)]
    shots, rows, queries = (centres[part] + rng.normal(size=(len(part), 192)) for part in labels)
    model = LowShotClassifier().fit(shots, labels[0])
    before = model.score(queries, labels[2])
    assert model.add_unlabelled(rows).score(queries, labels[2]) > before + 0.05
