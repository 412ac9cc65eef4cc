import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score

from lowshot import InputError, LowShotClassifier, evaluate
from lowshot.data.split import make_split
from lowshot.evaluation import all_classes, n_way
from lowshot.evaluation.compare import episode_accuracy
from lowshot.evaluation.contenders import choose_methods, fit_to_base
from lowshot.evaluation.fitted_method import FittedMethod
from lowshot.evaluation.n_way import EpisodeRows, Episodes
from lowshot.methods.interface import Run

CPU = torch.device("cpu")


def test_low_shot_figures_are_those_of_the_classifier(classes):
    x, y = classes([30] * 7 + [12, 18, 30, 21, 30, 30, 15], separation=0.7)
    results = evaluate(x, y, ["prototypes"], base_classes=range(7), shots=[2], trials=1)
    split = make_split((x, y), np.arange(7), 2, 0)
    base, shots, truth = split.training, split.shots(2, 0), split.queries.labels.numpy()
    model = LowShotClassifier("prototypes").fit(base.rows(), base.labels).add_classes(shots.rows(), shots.labels)
    scores, novel = model.decision_function(split.queries.rows()), truth >= 7
    expected = {
        "all top-1": balanced_accuracy_score(truth, scores.argmax(1)),
        "novel top-1": balanced_accuracy_score(truth[novel], scores[novel, 7:].argmax(1) + 7),
        "all top-5": top_k_accuracy_score(truth, scores, k=5, sample_weight=1 / np.bincount(truth)[truth]),
        "base among all top-1": (scores.argmax(1) == truth)[~novel].mean(),
    }
    for metric, value in expected.items():
        assert results.accuracy("prototypes", 2, metric).mean == pytest.approx(100 * value)
    assert not set(split.queries.order.tolist()) & set(split.pool.order.tolist())


@given(st.integers(0, 999), st.integers(2, 9), st.integers(1, 12))
def test_ranks_are_those_of_a_stable_sort(seed, classes, queries):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(3, (queries, classes), generator=generator).float()
    labels = torch.randint(classes, (queries,), generator=generator).sort().values
    expected = (scores.argsort(dim=1, descending=True, stable=True) == labels[:, None]).nonzero()[:, 1]
    assert all_classes.mark_classes_ahead(scores, labels).sum(1).tolist() == expected.tolist()


def test_scores_are_computed_in_small_batches_with_the_same_result(classes, monkeypatch):
    x, y = classes([10] * 60)
    whole = evaluate(x, y, "prototypes", shots=2, trials=1)
    sizes = []
    logits = FittedMethod.scores
    monkeypatch.setattr(all_classes, "_VALUES_AT_ONCE", 600)
    monkeypatch.setattr(FittedMethod, "scores", lambda model, rows: sizes.append(len(rows)) or logits(model, rows))
    assert evaluate(x, y, "prototypes", shots=2, trials=1).records() == whole.records()
    assert max(sizes) == 11


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (80.787, 18.2553)),
        ({"ways": 5, "tasks": 50}, (82.16, 9.427)),
        ({"ways": 5, "tasks": 50, "base_classes": []}, (78.1067, 3.209)),
    ],
)
def test_a_seed_draws_what_it_did_in_the_first_release(options, expected, classes):
    results = evaluate(*classes([24, 30, 27] * 6), "prototypes", seed=3, trials=2, **options)
    assert results.accuracy("prototypes", 5) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", choose_methods("all"))
def test_an_episode_depends_on_no_other_query_or_episode(name, classes):
    split = make_split(classes([24] * 12, separation=2), np.arange(7), 2, 0)
    model = fit_to_base(split, choose_methods(name, episodes=2), Run(), CPU)[name]
    _, support, queries = Episodes(ways=3, queries=6, count=5).draw(split, 2, 0)
    together = n_way.predict_episodes(model, support, queries)
    assert (together == torch.arange(3)[:, None]).double().mean() > 0.7
    last_support = EpisodeRows(support.features, support.numbers[4:])
    two_queries = EpisodeRows(queries.features, queries.numbers[4:, :, [3, 1]])
    alone = n_way._predict_by_model(model, last_support, two_queries)
    assert alone.flatten().tolist() == together[4:, :, [3, 1]].flatten().tolist()


@pytest.mark.parametrize("ways", [None, 5])
def test_noise_gets_chance_accuracy(ways):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1800, 24)), rng.permutation(np.arange(30).repeat(60))
    methods = ["prototypes", "auto", "logistic", "cpaan:episodes=5", "distribution-calibration"]
    results = evaluate(x, y, methods, base_classes=range(10), shots=[5], trials=2, ways=ways, tasks=20)
    for method in methods:
        assert results.accuracy(method, 5).mean == pytest.approx(20 if ways else 5, abs=3)


@pytest.mark.parametrize("ways", [None, 5])
def test_intervals_over_classes_cover_what_unlimited_rows_would_give(ways, classes):
    def accuracy(rows, seed, **draws):
        x, y = classes([rows] * 20, seed=seed, separation=0.6)
        results = evaluate(x, y, ["prototypes"], base_classes=[], shots=[5], ways=ways, seed=seed, **draws)
        return results.accuracy("prototypes", 5)

    truth = accuracy(1500, 999, tasks=5000, trials=40).mean
    found = [accuracy(20, seed, tasks=600) for seed in range(50)]
    assert np.mean([abs(mean - truth) <= margin for mean, margin in found]) >= 0.9
    assert np.mean([margin for _, margin in found]) < 4 * np.std([mean for mean, _ in found])


def test_methods_get_the_same_draws_whatever_else_is_run(classes):
    x, y = classes([30] * 12)
    alone = evaluate(x, y, ["prototypes"], shots=[5], trials=2)
    methods = ["simpleshot", "cpaan:episodes=0", "ccov-gan:episodes=0", "prototypes"]
    among = evaluate(x, y, methods, shots=[1, 5], trials=2)
    assert alone.accuracy("prototypes", 5, "all top-1") == among.accuracy("prototypes", 5, "all top-1")
    assert among.gain("ccov-gan:episodes=0", 1, "novel top-1", over="cpaan:episodes=0") == (0, 0)


@pytest.mark.parametrize("method", ["prototypes", "logistic"])
def test_episodes_take_support_from_the_data_and_queries_from_the_test_data(method, classes):
    x, y = classes([3] * 3, separation=20)
    queries, truth = classes([15] * 3, seed=1, separation=20)
    options = {"base_classes": [], "ways": 3, "shots": 3, "tasks": 4}
    assert evaluate(x, y, method, test=(queries, truth), **options).accuracy(method, 3).mean == 100
    assert evaluate(x, y, method, test=(queries, (truth + 1) % 3), **options).accuracy(method, 3).mean == 0


def test_episodes_need_no_test_rows_of_base_classes(classes):
    x, y = classes([20] * 9)
    results = evaluate(x, y, "simpleshot", base_classes=range(6), test=classes([0] * 6 + [15] * 3, seed=1), ways=3)
    assert results.protocol["novel_classes"] == [6, 7, 8]


def test_test_data_with_other_classes_gives_the_novel_ones(classes):
    x, y = classes([20] * 9)
    apart = evaluate(x[y < 6], y[y < 6], ["prototypes"], test=(x[y >= 6], y[y >= 6]), trials=1)
    assert apart.protocol["novel_classes"] == [6, 7, 8]


def test_with_one_base_class_auto_is_prototypes(classes):
    results = evaluate(*classes([20] * 6), ways=5, tasks=5)
    assert results.gain("auto", 1) == (0, 0)
    assert results.notes == ["auto chose prototypes: one base class is too few to learn from."]


def test_validation_gets_the_figures_of_evaluate(classes):
    x, y = classes([20] * 6)
    results = evaluate(x, y, base_classes=[], ways=5, tasks=30)
    assert results.methods == ["prototypes"]
    expected = [results.accuracy("prototypes", shots).mean for shots in (1, 5)]
    assert episode_accuracy(x, y, (1, 5), Episodes(count=30), CPU) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"ways": 3, "base_classes": range(6)},
            "class 8 has 12 rows, but needs 20 for 5 shots and 15 queries; use --queries 7 or less, .* --min-rows 20",
        ),
        ({"ways": 3, "base_classes": range(6), "shots": 12}, "use --queries 1 and --shots 11 or less"),
        ({"base_classes": range(6), "shots": 12}, "has 12 rows, but needs 13 .* use --shots 11 or less"),
        ({"ways": 5, "base_classes": range(6)}, "5-way episodes need that many novel classes, but there are 3"),
        ({"base_classes": range(8)}, "8 of the 9 are base classes; name fewer"),
        ({"base_classes": [77]}, "base class 77"),
        ({"base_classes": ["cat"]}, "base_classes: .* like 'cat'"),
        ({"base_classes": 6}, "base_classes must be a list"),
        ({"base_classes": []}, "learns from base classes and needs 2, but the split has 0"),
        ({"shots": [0]}, "shots must be"),
        ({"shots": []}, "shots must hold"),
        ({"ways": 1}, "ways must be"),
        ({"ways": 3, "top5": True}, "leave out --ways"),
        ({"test": (np.ones((2, 3)), [0, 1])}, "16 dimensions, but the test data has 3"),
        ({"test": (np.ones((2, 16)), [0, 1])}, "has 0 rows, but needs 1 in the test data"),
        ({"test": (np.ones((9, 16)), range(9)), "ways": 3}, "needs 15 as queries in the test data.*--queries 1 or"),
    ],
)
def test_what_cannot_work_is_named_before_training(options, message, classes):
    with pytest.raises(InputError, match=message):
        evaluate(*classes([30] * 8 + [12]), ["cpaan:episodes=1000000"], **options)
