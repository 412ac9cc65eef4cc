import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from lowshot import InputError, LowShotClassifier
from lowshot.methods.registry import method_names
from lowshot.model.predicting import Model

METHOD_NAMES = method_names()

every_method = pytest.mark.parametrize("method", METHOD_NAMES)


def quick(method="auto", **options):
    return LowShotClassifier(method, episodes=10, **options)


@every_method
def test_fits_predicts_and_saves(method, data, tmp_path):
    random_state, before = torch.get_rng_state(), data.x.copy()
    model = quick(method).fit(data.x, data.y)
    assert torch.equal(torch.get_rng_state(), random_state)
    np.testing.assert_array_equal(data.x, before)
    assert model.base_classes_.tolist() == list(range(8))
    assert model.score(data.queries, data.truth) > 0.6

    scores, probabilities = model.decision_function(data.queries), model.predict_proba(data.queries)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_array_equal(model.classes_[scores.argmax(1)], model.predict(data.queries))
    np.testing.assert_allclose(
        model.predict_top(data.queries, 3).probabilities, -np.sort(-probabilities)[:, :3], atol=1e-6
    )
    np.testing.assert_allclose(model.decision_function(data.queries[7:8]), scores[7:8], rtol=1e-4, atol=1e-4)

    model.save(tmp_path / "model")
    for twin in (
        LowShotClassifier.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
        quick(method).fit(data.x, data.y),
    ):
        np.testing.assert_array_equal(twin.decision_function(data.queries), scores)


@every_method
def test_a_loaded_model_grows_like_the_original(method, data, tmp_path):
    base = data.y < 8
    model = quick(method).fit(data.x[base], data.y[base])
    model.save(tmp_path / "model")
    untouched, loaded = copy.deepcopy(model), LowShotClassifier.load(tmp_path / "model")
    assert model.add_classes(data.x[~base], data.y[~base]) is model
    loaded.add_classes(data.x[~base], data.y[~base])
    np.testing.assert_array_equal(loaded.decision_function(data.queries), model.decision_function(data.queries))
    assert (model.predict(data.queries[data.truth == 8]) == 8).mean() > 0.3
    assert len(untouched.classes_) == 8


@pytest.mark.parametrize("method", ["prototypes", "covariance-prior", "cpaan"])
def test_rows_may_be_added_in_any_order(method, data):
    base, rest = data.y < 8, np.flatnonzero(data.y >= 8)
    at_once = quick(method).fit(data.x[base], -data.y[base])
    one_by_one = copy.deepcopy(at_once)
    at_once.add_classes(data.x[rest], -data.y[rest])
    for row in rest:
        one_by_one.add_classes(data.x[[row]], -data.y[[row]])
    assert one_by_one.classes_.tolist() == list(range(-9, 1))
    assert one_by_one.class_counts_.tolist() == [1, 5] + [40] * 8
    np.testing.assert_allclose(one_by_one.predict_proba(data.queries), at_once.predict_proba(data.queries), atol=1e-4)


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
def test_prototypes_are_the_nearest_class_mean(data):
    expected = NearestCentroid().fit(data.x, data.y).predict(data.queries)
    np.testing.assert_array_equal(quick("prototypes").fit(data.x, data.y).predict(data.queries), expected)


@pytest.mark.parametrize("method", ["auto", "covariance-prior", "cpaan"])
def test_base_covariance_helps_novel_classes(method, classes):
    (x, y), (queries, truth) = classes([40] * 20 + [1] * 10), classes([0] * 20 + [50] * 10, seed=1)
    accuracy = {
        m: (quick(m).fit(x, y).decision_function(queries)[:, 20:].argmax(1) + 20 == truth).mean()
        for m in (method, "prototypes")
    }
    assert accuracy[method] > accuracy["prototypes"] + 0.1


@pytest.mark.parametrize("method", ["auto", "prototypes"])
def test_probabilities_are_calibrated(method, classes):
    (x, y), (queries, truth) = (classes([200] * 8, seed=seed, separation=0.4) for seed in (0, 1))
    if method == "prototypes":  # its model is round classes, and one temperature cannot mend another shape
        whiten = np.linalg.inv(np.linalg.cholesky(np.cov(x[y == 0].T))).T
        x, queries = x @ whiten, queries @ whiten
    probabilities = quick(method).fit(x, y).predict_proba(queries)
    assert probabilities.max(1).mean() == pytest.approx((probabilities.argmax(1) == truth).mean(), abs=0.06)
    assert log_loss(truth, probabilities) < np.log(8)


@pytest.mark.parametrize("method", ["auto", "prototypes", "covariance-prior", "cpaan"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, 1000)])
def test_units_do_not_matter(method, data, scale, offset):
    plain = quick(method).fit(data.x, data.y).predict(data.queries)
    moved = quick(method).fit(data.x * scale + offset, data.y).predict(data.queries * scale + offset)
    assert (plain == moved).mean() > 0.99


@pytest.mark.parametrize(
    "names",
    [
        [7, 1000, -3],
        ["NA", "null", "007"],
        ["čáp", "猫", "=1+1"],
        [1.0, 2.0, 5.0],
        [2**62, 2**62 + 1, 0],
        [True, False],
    ],
)
def test_labels_come_back_as_given(names, classes, tmp_path):
    x, y = classes([12] * len(names), separation=20)
    labels = [names[i] for i in y]
    quick().fit(x, labels).save(tmp_path / "model")
    found = LowShotClassifier.load(tmp_path / "model").predict(x).tolist()
    assert found == labels
    assert type(found[0]) is type(labels[0])


def test_a_longer_name_is_not_cut_short(classes):
    x, y = classes([12, 12, 1], separation=20)
    model = quick().fit(x[y < 2], np.array(["a", "b"])[y[y < 2]]).add_classes(x[y == 2], ["aardvark"])
    assert model.predict(x[y == 2]).tolist() == ["aardvark"]


@every_method
def test_classes_of_40_40_5_and_1(method, classes):
    x, y = classes([40, 40, 5, 1], separation=5)
    assert quick(method).fit(x, y).score(x, y) > 0.9


@pytest.mark.parametrize("counts", [[3, 2], [1, 1, 1], [50, 2]])
def test_auto_needs_no_base_classes_and_says_what_it_chose(counts, classes):
    x, y = classes(counts, separation=5)
    model = quick().fit(x, y)
    assert model.method_ != "auto"
    assert "look of the rows" in model.reason_
    assert model.score(x, y) == 1
    assert model.decision_function(x).shape == ((len(x),) if len(counts) == 2 else (len(x), 3))
    with pytest.raises(InputError, match="'cpaan' learns from base classes and needs 2"):
        quick("cpaan").fit(x, y)


@given(
    st.sampled_from(METHOD_NAMES),
    st.lists(st.integers(1, 25), max_size=4),
    st.integers(1, 40),
    st.sampled_from(["ordinary", "constant", "one row per class", "dead columns"]),
)
def test_odd_data_gives_finite_probabilities(classes, method, counts, dimensions, kind):
    x, y = classes([10, 11, *counts], dimensions)
    x = {
        "ordinary": x,
        "constant": x * 0 + 3,
        "one row per class": x[:6][y],
        "dead columns": x * (np.arange(dimensions) < 1),
    }[kind]
    np.testing.assert_allclose(LowShotClassifier(method, episodes=2).fit(x, y).predict_proba(x).sum(1), 1)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: torch.tensor(x).requires_grad_(),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(int),
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x, x.shape),
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
def test_any_array_gives_the_same_result(convert, data):
    x = np.round(data.x * 8)
    expected = quick("covariance-prior").fit(x, data.y).decision_function(x)
    found = quick("covariance-prior").fit(convert(x), torch.tensor(data.y)[:, None]).decision_function(convert(x))
    np.testing.assert_array_equal(found, expected)


def test_works_in_a_pipeline(data):
    assert make_pipeline(StandardScaler(), quick()).fit(data.x, data.y).score(data.queries, data.truth) > 0.7


def spoiled(x, value):
    x = x.astype(np.float64)
    x[17, 3] = value
    return x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: quick().fit(spoiled(d.x, np.nan), d.y), "row 17 is NaN in column 3"),
        (lambda d: quick().fit(spoiled(d.x, -np.inf), d.y), "row 17 is infinite"),
        (lambda d: quick().fit(spoiled(d.x, 1e200), d.y), "row 17 is beyond"),
        (lambda d: quick().fit(d.x[0], d.y), r"shape \(rows, dimensions\)"),
        (lambda d: quick().fit(d.x[:0], d.y[:0]), "must have 1 to"),
        (lambda d: quick().fit(np.zeros((2, 9000)), [0, 1]), "1 to 8192 dimensions"),
        (lambda d: quick().fit([["a"], ["b"]], [0, 1]), "real numbers"),
        (lambda d: quick().fit(d.x, d.y[1:]), "each of the 326 feature rows"),
        (lambda d: quick().fit(d.x, d.y * 0), "only one class"),
        (lambda d: quick().fit(d.x, d.y + 0.5), "not continuous"),
        (lambda d: quick().fit(d.x[:3], ["a", None, "b"]), "row 1 holds None"),
        (lambda d: quick().fit(d.x[:3], ["1", 1, "b"]), "all text or all numbers"),
        (lambda d: quick("cpann").fit(d.x, d.y), "Did you mean 'cpaan'"),
        (lambda d: quick(recipe="best").fit(d.x, d.y), "recipe must be one of"),
        (lambda d: quick(random_state=-1).fit(d.x, d.y), "random_state must be"),
        (lambda d: quick(device="cuda:99").fit(d.x, d.y), "'cuda:99' is not available"),
        (lambda d: quick().fit(d.x, d.y).predict(d.x[:, :5]), "has 5 features, .* expecting 16"),
        (lambda d: quick().fit(d.x, d.y).add_classes(d.x[:1], ["cat"]), "labels are like 0, but these are like 'cat'"),
        (lambda d: quick().fit(d.x, d.y).generate(8, 5), "does not generate"),
    ],
)
def test_a_mistake_is_named(call, message, data):
    with pytest.raises(InputError, match=message):
        call(data)


def test_an_unfitted_model_says_so(data):
    with pytest.raises(NotFittedError):
        quick().predict(data.x)


@parametrize_with_checks([LowShotClassifier(), LowShotClassifier("prototypes")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_named_columns_may_come_in_any_order(data, tmp_path):
    names = [f"F{i}" for i in range(16)]
    quick().fit(pd.DataFrame(data.x, columns=names), pd.Series(data.y)).save(tmp_path / "model")
    model, queries = LowShotClassifier.load(tmp_path / "model"), pd.DataFrame(data.queries, columns=names)
    queries[names[::-1]].rename(columns=str.lower).to_csv(tmp_path / "queries.csv")
    expected = model.predict(torch.tensor(data.queries))
    assert model.feature_names_in_.tolist() == names
    assert not hasattr(quick().fit(data.x, data.y), "feature_names_in_")
    np.testing.assert_array_equal(model.predict(queries[names[::-1]]), expected)
    np.testing.assert_array_equal(model.predict(tmp_path / "queries.csv"), expected)
    with pytest.raises(InputError, match="columns are not the model's"):
        model.predict(queries.rename(columns={"F3": "age"}))


def test_the_estimate_is_not_flattered_by_few_rows_in_many_dimensions(classes):
    (x, y), (queries, truth) = (classes([n] * 40, 200, seed=n, separation=0.35) for n in (5, 50))
    model = quick().fit(x, y)
    assert -0.1 < model.estimate_.accuracy - model.score(queries, truth) < 0


def test_score_reads_a_file_and_weighs_rows(data, tmp_path):
    model = quick().fit(data.x, data.y)
    np.savez(tmp_path / "test.npz", features=data.queries, labels=data.truth)
    is_right = model.predict(data.queries) == data.truth
    assert model.score(tmp_path / "test.npz") == pytest.approx(is_right.mean())
    assert model.score(data.queries, data.truth, sample_weight=~is_right) == 0


def everything_from(data, tmp_path):
    model = quick().fit(data.x[data.y < 9], data.y[data.y < 9]).add_classes(data.x[data.y == 9], [9])
    model.add_unlabelled(data.queries).save(tmp_path / "model")
    model = LowShotClassifier.load(tmp_path / "model")
    generated = quick("cpaan").fit(data.x, data.y).generate(9, 3)
    return model.predict_proba(data.queries), model.novelty(data.queries), model.suggest(data.queries, 5), generated


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_callers_torch_state_changes_no_result(data, tmp_path, request):
    expected = everything_from(data, tmp_path)
    request.getfixturevalue("reduced_precision")
    with torch.autocast("cpu"), torch.inference_mode(), default_float64():
        found = everything_from(data, tmp_path)
        assert torch.is_autocast_enabled("cpu")
    np.testing.assert_equal(found, expected)


def test_a_prediction_comes_from_one_whole_model(data, monkeypatch):
    model = quick().fit(data.x, data.y)
    expected, logits = model.predict(data.queries), Model._logits

    def interrupted(self, rows):
        model.add_classes(data.queries[:1] + 100, [-1])  # This label moves every class's column.
        return logits(self, rows)

    monkeypatch.setattr(Model, "_logits", interrupted)
    np.testing.assert_array_equal(model.predict(data.queries), expected)
    assert model.classes_[0] == -1


def test_no_threads_classes_are_lost(data):
    model = quick("prototypes").fit(data.x, data.y)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: model.add_classes(data.queries[[row]], [100 + row]), range(8)))
    assert model.classes_[10:].tolist() == list(range(100, 108))
