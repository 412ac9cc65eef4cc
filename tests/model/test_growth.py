import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowshot import InputError, LowShotClassifier
from lowshot.model import examples, fitting


def assert_same(model, other, queries, tolerance=1e-5):
    assert model.classes_.tolist() == other.classes_.tolist()
    assert model.class_counts_.tolist() == other.class_counts_.tolist()
    np.testing.assert_allclose(model.predict_proba(queries), other.predict_proba(queries), atol=tolerance)
    np.testing.assert_allclose(model.novelty(queries), other.novelty(queries), atol=100 * tolerance)


def holds(path, row):
    return row.astype("<f4").tobytes() in path.read_bytes()


@pytest.mark.parametrize(("ways", "shots"), [(2, 1), (3, 2), (5, 5)])
def test_growing_a_small_model_equals_refitting(ways, shots, classes, tmp_path):
    (x, y), (queries, _) = classes([5] * 12, 40), classes([5] * 14, 40, seed=1)
    order = np.argsort(y, stable=True)
    x, y, rank = x[order], 20 - y[order], np.arange(60) % 5
    is_first = (y > 20 - ways) & (rank < shots)
    LowShotClassifier().fit(x[is_first], y[is_first]).save(tmp_path / "model")
    model = LowShotClassifier.load(tmp_path / "model")
    for part in (~is_first & (y > 12), y <= 12):
        model.add_classes(x[part], y[part])
    assert_same(model, LowShotClassifier().fit(x, y), queries)


@pytest.fixture
def large(monkeypatch):
    """Makes a few hundred rows count as too many to keep."""
    monkeypatch.setattr(examples, "MAX_KEPT_VALUES", 16 * 300)


@pytest.mark.usefixtures("large")
def test_a_large_model_keeps_bounded_rows_and_exact_means(classes, monkeypatch):
    (x, y), (queries, truth) = classes([100] * 12 + [3] * 2), classes([100] * 14, seed=1)
    model = (
        LowShotClassifier("prototypes")
        .fit(x[y < 4], y[y < 4])
        .add_classes(x[(y >= 4) & (y < 12)], y[(y >= 4) & (y < 12)])
    )
    assert len(model.base_classes_) == 12
    monkeypatch.setattr(fitting, "build_method", None)  # A small change needs no fit.
    model.add_classes(x[y >= 12], y[y >= 12])
    assert len(model._model.examples.rows) <= 300
    monkeypatch.undo()
    refit = LowShotClassifier("prototypes").fit(x, y)
    np.testing.assert_array_equal(model.predict(queries), refit.predict(queries))
    assert model.predict_proba(queries).max(1).mean() == pytest.approx(model.score(queries, truth), abs=0.08)


@pytest.mark.usefixtures("large")
def test_a_row_that_was_not_kept_can_be_removed(classes):
    (x, y), (queries, _) = classes([100] * 8), classes([30] * 8, seed=1)
    model = LowShotClassifier("prototypes").fit(x, y).remove_examples(x[:200])
    refit = LowShotClassifier("prototypes").fit(x[200:], y[200:])
    np.testing.assert_allclose(model._model.memory.means, refit._model.memory.means, atol=1e-5)
    np.testing.assert_array_equal(model.predict(queries), refit.predict(queries))


def test_a_row_added_twice_counts_once(data):
    model = LowShotClassifier().fit(data.x, data.y)
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="Counted once.*: row 0, row 1"):
        model.add_classes(data.x[:2].astype(np.float64), data.y[:2])
    assert_same(model, before, data.queries)
    with pytest.warns(UserWarning, match="under another label too: row 0"):
        assert model.add_classes(data.x[:1], [77]).classes_[-1] == 77


@pytest.mark.parametrize("method", ["auto", "logistic", "matching", "attentive", "cpaan"])
@pytest.mark.parametrize("label", [2, 8], ids=["base", "few-shot"])
def test_a_removed_class_is_gone(method, label, data, tmp_path):
    names = np.array([f"class-{number}" for number in range(10)])
    model = LowShotClassifier(method, episodes=3).fit(data.x, names[data.y])
    model.save(tmp_path / "before")
    model.remove_classes(names[label]).save(tmp_path / "after")
    row = data.x[data.y == label][0]
    assert holds(tmp_path / "before", row)
    assert not holds(tmp_path / "after", row)
    assert names[label].encode() not in (tmp_path / "after").read_bytes()
    refit = LowShotClassifier(method, episodes=3).fit(data.x[data.y != label], names[data.y[data.y != label]])
    loaded = LowShotClassifier.load(tmp_path / "after")
    if label == 2:
        assert_same(loaded, refit, data.queries)
    assert (loaded.predict(data.queries) == refit.predict(data.queries)).mean() > 0.9


@pytest.mark.parametrize("method", ["auto", "logistic"])
def test_removing_examples_undoes_adding_them(method, data, tmp_path):
    model = LowShotClassifier(method).fit(data.x, data.y).add_classes(data.queries[:1], [9])
    before = copy.deepcopy(model)
    model.add_classes(data.queries[1:4], [8, 9, 55])
    with (
        pytest.warns(UserWarning, match="Not in the model: row 3"),
        pytest.warns(UserWarning, match="lack of examples: 55"),
    ):
        model.remove_examples(data.queries[1:5]).save(tmp_path / "model")
    assert_same(model, before, data.queries, 1e-3)
    assert not any(holds(tmp_path / "model", row) for row in data.queries[1:4])


@given(st.dictionaries(st.integers(0, 5), st.integers(-2, 7), max_size=4))
def test_renaming_equals_fitting_to_the_new_names(classes, names):
    (x, y), (queries, _) = classes([12, 12, 4, 3, 1, 1]), classes([5] * 6, seed=1)
    renamed = np.array([names.get(label, label) for label in y.tolist()])
    model = LowShotClassifier("prototypes").fit(x, y).rename_classes(names)
    refit = LowShotClassifier("prototypes").fit(x, renamed)
    assert model.class_counts_.tolist() == refit.class_counts_.tolist()
    np.testing.assert_array_equal(model.predict(queries), refit.predict(queries))


@pytest.mark.parametrize("method", ["covariance-prior:sharpened=true", "attentive"])
def test_renaming_base_classes_changes_no_score(method, data):
    model = LowShotClassifier(method, episodes=20).fit(data.x, data.y)
    expected = model.predict(data.queries)
    model.rename_classes({label: f"{9 - label}" for label in range(10)})
    np.testing.assert_array_equal(9 - model.predict(data.queries).astype(int), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.remove_classes([3, 33]), "label 33 is not one of"),
        (lambda model: model.remove_classes(range(9)), "only one class, 9"),
        (lambda model: model.remove_classes(range(7)), "needs 2 with 10 or more rows"),
        (lambda model: model.rename_classes({33: 1}), "label 33 is not one of"),
        (lambda model: model.rename_classes({1: "one"}), "are like 'one'"),
        (lambda model: model.rename_classes([1, 2]), "must be a dictionary"),
        (lambda model: model.remove_examples(np.ones((1, 16))), "has none of these"),
        (lambda model: model.is_known(np.ones((1, 16)), accept=90), "accept must be a share"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(change, message, data):
    model = LowShotClassifier("attentive", episodes=2).fit(data.x, data.y)
    before = copy.deepcopy(model)
    with pytest.raises(InputError, match=message):
        change(model)
    assert_same(model, before, data.queries, 0)


def test_growing_equals_refitting_in_any_order_and_for_any_sizes(embeddings):
    (x, y), (queries, _) = embeddings([400, 400, 300, 12, 3, 1, 1]), embeddings([5] * 8, seed=1)
    first, second, third = np.split(np.random.default_rng(0).permutation(len(y)), [1000, 1110])
    model = LowShotClassifier().fit(x[first], y[first])
    model.add_classes(x[third], y[third]).add_classes(x[second], y[second])
    assert_same(model, LowShotClassifier().fit(x, y), queries, 1e-4)


@pytest.mark.parametrize("method", ["auto", "prototypes"])
@pytest.mark.parametrize("kept_rows", [1000, 40])
def test_a_huge_row_leaves_no_trace_once_it_is_removed(method, kept_rows, classes, monkeypatch):
    monkeypatch.setattr(examples, "MAX_KEPT_ROWS", kept_rows)
    x, y = classes([300, 300], separation=2)
    huge = np.full((1, 16), 1e12, np.float32)
    model = LowShotClassifier(method).fit(np.concatenate([x, huge]), [*y, 0]).remove_examples(huge)._model
    prepared = model.method.prepare(torch.from_numpy(x)).double().numpy()
    np.testing.assert_allclose(model.memory.means, [prepared[y == label].mean(0) for label in (0, 1)], atol=1e-5)


def test_rows_under_two_labels_count_once_after_a_merge(data):
    twice = data.x[data.y == 8]
    model = LowShotClassifier().fit(np.concatenate([data.x, twice]), [*data.y, *[55] * 5]).rename_classes({55: 8})
    assert_same(model, LowShotClassifier().fit(data.x, data.y), data.queries)


def test_row_keys_never_change():
    """Saved models hold them."""
    rows = np.array([[0.0, 1.5, -2.0], [-0.0, 1.5, -2.0], [1.5, 0.0, -2.0]])
    bits = rows[0].astype(np.float32).view(np.int32).tolist()
    # These are the first outputs of SplitMix64 from seed 0.
    multipliers = (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F)
    expected = sum(value * (multiplier | 1) for value, multiplier in zip(bits, multipliers, strict=True)) % 2**64
    same, also_same, other = examples.row_keys(rows).numpy().view(np.uint64).tolist()
    assert same == also_same == expected != other
