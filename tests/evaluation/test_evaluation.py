import json
from html.parser import HTMLParser

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score
from sklearn.neighbors import NearestCentroid

from lowshot import InputError, LowShotClassifier, evaluate
from lowshot.cli import run
from lowshot.data.episodes import draw_episodes
from lowshot.data.split import make_split
from lowshot.evaluation import n_way
from lowshot.evaluation.compare import choose_methods, fit_to_base
from lowshot.methods.interface import Run
from lowshot.methods.registry import METHOD_NAMES

QUICK = [f"{name}:episodes=5" if "episodes" in choose_methods([name])[name].settings else name for name in METHOD_NAMES]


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


def test_low_shot_figures_are_those_of_the_classifier(classes):
    x, y = classes([30] * 7 + [12, 18, 30, 21, 30, 30, 15], separation=0.7)
    results = evaluate(x, y, ["covariance-prior"], base_classes=range(7), shots=[2], trials=1)
    split = make_split((x, y), np.arange(7), 2, 0)
    base, shots, truth = split.pool.classes(split.is_base), split.shots(2, 0), split.queries.labels.numpy()
    model = LowShotClassifier("covariance-prior").fit(base.rows(), base.labels).add_classes(shots.rows(), shots.labels)
    scores, novel = model.decision_function(split.queries.rows()), truth >= 7
    expected = {
        "all top-1": balanced_accuracy_score(truth, scores.argmax(1)),
        "novel top-1": balanced_accuracy_score(truth[novel], scores[novel, 7:].argmax(1) + 7),
        "all top-5": top_k_accuracy_score(truth, scores, k=5, sample_weight=1 / np.bincount(truth)[truth]),
        "base among all top-1": (scores.argmax(1) == truth)[~novel].mean(),
    }
    for metric, value in expected.items():
        assert results.accuracy("covariance-prior", 2, metric).mean == pytest.approx(100 * value)
    assert not set(split.queries.order.tolist()) & set(split.pool.order.tolist())


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
def test_episodes_match_a_loop_over_scikit_learn(classes):
    x, y = classes([20, 25, 30, 20, 22, 40], separation=0.7)
    results = evaluate(x, y, ["prototypes"], base_classes=[], shots=[3], ways=4, queries=5, tasks=40)
    rows = make_split((x, y), y[:0], 3, 0).novel_rows
    hits = []
    for places in draw_episodes(rows.counts, 40, 4, 8, np.random.default_rng([0, 3]))[1]:
        support, queries = rows.order[places[:, :3].flatten()], rows.order[places[:, 3:].flatten()]
        hits.append(NearestCentroid().fit(x[support], y[support]).score(x[queries], y[queries]))
    assert results.accuracy("prototypes", 3, "accuracy").mean == pytest.approx(100 * np.mean(hits))


@pytest.mark.parametrize("method", QUICK)
def test_an_episode_depends_on_no_other_query_or_episode(method, classes):
    split = make_split(classes([24] * 12, separation=2), np.arange(7), 2, 0)
    model = fit_to_base(split, choose_methods([method]), Run(), torch.device("cpu"))[method]
    rows = split.novel_rows
    places = draw_episodes(rows.counts, 6, 3, 8, np.random.default_rng(0))[1]
    support, queries = places[..., :2], places[..., 2:]
    together = n_way.predict_episodes(model, rows, support, queries)
    assert (together == torch.arange(3)[:, None]).double().mean() > 0.7
    alone = n_way._one_by_one(model, model.method.prepared(rows), support[4:5], queries[4:5, :, [3, 1]])
    assert torch.equal(alone, together[4:5, :, [3, 1]])


@pytest.mark.parametrize("ways", [None, 5])
def test_noise_gets_chance_accuracy(ways):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1800, 24)), rng.permutation(np.arange(30).repeat(60))
    methods = ["prototypes", "auto", "logistic", "cpaan:episodes=20", "distribution-calibration"]
    results = evaluate(x, y, methods, base_classes=range(10), shots=[5], trials=2, ways=ways, tasks=40)
    for method in methods:
        found = results.accuracy(method, 5, "accuracy" if ways else "novel top-1").mean
        assert found == pytest.approx(20 if ways else 5, abs=3)


@pytest.mark.parametrize("ways", [None, 5])
def test_intervals_cover_what_unlimited_rows_would_give(ways, classes):
    def accuracy(rows, seed, **draws):
        x, y = classes([rows] * 20, seed=seed, separation=0.6)
        results = evaluate(x, y, ["prototypes"], base_classes=[], shots=[5], ways=ways, seed=seed, **draws)
        return results.accuracy("prototypes", 5, results.main_metrics[0])

    truth = accuracy(1500, 999, tasks=5000, trials=40).mean
    found = [accuracy(20, seed, tasks=600) for seed in range(80)]
    assert np.mean([abs(mean - truth) <= margin for mean, margin in found]) >= 0.9
    assert np.mean([margin for _, margin in found]) < 4 * np.std([mean for mean, _ in found])


def test_methods_get_the_same_draws_whatever_else_is_run(classes):
    x, y = classes([30] * 12)
    alone = evaluate(x, y, ["prototypes"], shots=[5])
    among = evaluate(x, y, ["simpleshot", "cpaan:episodes=0", "ccov-gan:episodes=0", "prototypes"], shots=[1, 5])
    assert alone.accuracy("prototypes", 5, "all top-1") == among.accuracy("prototypes", 5, "all top-1")
    assert among.gain("ccov-gan:episodes=0", 1, "novel top-1", over="cpaan:episodes=0") == (0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ways": 3, "base_classes": range(6)}, "class 8 has 12 rows, but needs 20 for 5 shots and 15 queries"),
        ({"ways": 5, "base_classes": range(6)}, "5-way episodes need that many novel classes, but there are 3"),
        ({"base_classes": [77]}, "base class 77"),
        ({"base_classes": []}, "only prototypes and logistic"),
        ({"shots": [0]}, "shots must be"),
        ({"test": (np.ones((2, 3)), [0, 1])}, "16 dimensions, but the test data has 3"),
        ({"test": (np.ones((2, 16)), [0, 1])}, "has 0 rows, but needs 1 in the test data"),
    ],
)
def test_what_cannot_work_is_named_before_training(options, message, classes):
    with pytest.raises(InputError, match=message):
        evaluate(*classes([30] * 8 + [12]), ["cpaan:episodes=1000000"], **options)


def test_test_data_with_other_classes_gives_the_novel_ones(classes):
    x, y = classes([20] * 9)
    apart = evaluate(x[y < 6], y[y < 6], ["prototypes"], test=(x[y >= 6], y[y >= 6]))
    assert apart.protocol["novel_classes"] == [6, 7, 8]


@pytest.mark.parametrize("named", [False, True])
def test_the_imagenet_benchmarks_own_shots_are_used(named, classes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (x, y), (queries, truth) = classes([25] * 10), classes([8] * 10, seed=1)
    names = np.array([f"n{9 - i}" for i in range(10)])
    for name, rows, labels in (("train", x, y), ("val", queries, truth)):
        with h5py.File(f"{name}.hdf5", "w") as file:
            file["all_feats"], file["count"] = np.pad(rows, ((0, 7), (0, 0))), [len(rows)]
            file["all_labels"] = np.pad(names[labels].astype("S") if named else labels, (0, 7))
    lists = {
        "base_classes_1": [0, 1],
        "novel_classes_1": [2, 3],
        "base_classes_2": [9, 4, 6],
        "novel_classes_2": [8, 5, 7],
    }
    (tmp_path / "label_idx.json").write_text(json.dumps(lists | {"label_names": names.tolist()}))
    table = np.stack([np.flatnonzero(y == label)[:20] for label in range(10)])
    (tmp_path / "splitfile_1.json").write_text(json.dumps(table.tolist()))
    line = "evaluate train.hdf5 --test-data val.hdf5 --imagenet-splits . --methods prototypes --shots 1 --json r.json"
    assert run(line.split()) == 0

    novel = np.array([8, 5, 7])
    asked = np.isin(truth, novel)
    nearest = np.linalg.norm(queries[asked, None] - x[table[novel, 0]], axis=-1).argmin(1)
    found = {row["metric"]: row["accuracy"] for row in json.loads((tmp_path / "r.json").read_text())["results"]}
    assert found["novel top-1"] == pytest.approx(100 * (novel[nearest] == truth[asked]).mean())

    (tmp_path / "splitfile_2.json").write_text(json.dumps(table[::-1].tolist()))
    assert run(line.split()) == 1
    assert "splitfile_2.json: lists a row" in capsys.readouterr().err


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_the_report_is_whole_and_keeps_names_as_text(classes, tmp_path):
    x, y = classes([21] * 9)
    names = np.array([*"abcdef", "<script>", "$\\x$ 猫", "_=1+1"])
    np.savez(tmp_path / "<script>.npz", features=x, labels=names[y])
    (tmp_path / "base.txt").write_text("\n".join("abcdef"))
    options = f"--base-classes {tmp_path}/base.txt --methods prototypes,cpaan --episodes 4 --trials 2"
    assert run(f"evaluate {tmp_path}/<script>.npz {options} --report {tmp_path}/r.html".split()) == 0
    text = (tmp_path / "r.html").read_text()
    tags = Tags(text).found
    assert "script" not in {tag for tag, _ in tags}
    assert [attributes["src"][:15] for tag, attributes in tags if tag == "img"] == ["data:image/png;"] * 5
    assert "cpaan:sampling=hard" in text
    assert "cpaan:sampling=uniform" in text
