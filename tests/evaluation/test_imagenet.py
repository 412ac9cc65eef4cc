import json
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from lowshot import InputError, evaluate
from lowshot.cli import run
from lowshot.evaluation.contenders import choose_methods
from lowshot.methods.baselines.attentive import Attentive
from lowshot.methods.interface import Method
from lowshot.methods.linear_head import LinearHead

NAMES = np.array([f"n{9 - number}" for number in range(10)])
LISTS = {
    "label_names": NAMES.tolist(),
    "base_classes": [0, 1, 4, 6, 9],
    "base_classes_1": [0, 1],
    "novel_classes_1": [2, 3],
    "base_classes_2": [9, 4, 6],
    "novel_classes_2": [8, 5, 7],
}
ROWS = 300  # More than a method keeps of a class otherwise.


def write_features(name, features, labels):
    with h5py.File(name, "w") as file:
        file["all_feats"] = np.pad(features, ((0, 7), (0, 0)))
        file["all_labels"] = np.pad(labels, (0, 7))
        file["count"] = [len(features)]


@pytest.fixture
def benchmark_files(classes, tmp_path, monkeypatch):
    """In the layout of the benchmark's repository, with two trials."""
    monkeypatch.chdir(tmp_path)
    x, y = classes([ROWS] * 10, separation=2)
    queries, truth = classes([8] * 10, seed=1, separation=2)
    write_features("train.hdf5", x, y)
    write_features("val.hdf5", queries, truth)
    Path("repo/experiment_cfgs").mkdir(parents=True)
    Path("repo/label_idx.json").write_text(json.dumps(LISTS))
    rows = np.stack([np.flatnonzero(y == label) for label in range(10)])
    tables = [rows[:, :20], rows[:, 20:40]]
    for number, table in enumerate(tables, 1):
        Path(f"repo/experiment_cfgs/splitfile_{number}.json").write_text(json.dumps(table.tolist()))
    return SimpleNamespace(x=x, y=y, queries=queries, truth=truth, tables=tables)


def on_benchmark(methods, **options):
    return evaluate("train.hdf5", methods=methods, test="val.hdf5", imagenet_splits="repo", **options)


@pytest.mark.parametrize("part", [1, 2])
def test_the_benchmarks_own_shots_are_used_and_only_the_parts_classes_compete(part, benchmark_files):
    files = benchmark_files
    results = on_benchmark("prototypes", shots=1, imagenet_part=part)
    base, novel = LISTS[f"base_classes_{part}"], LISTS[f"novel_classes_{part}"]
    base_means = [files.x[files.y == label].mean(0) for label in base]
    for trial, table in enumerate(files.tables):
        for metric, labels, means in (
            ("novel top-1", novel, files.x[table[novel, 0]]),
            ("all top-1", base + novel, [*base_means, *files.x[table[novel, 0]]]),
        ):
            asked = np.isin(files.truth, labels)
            nearest = np.linalg.norm(files.queries[asked, None] - np.array(means), axis=-1).argmin(1)
            expected = 100 * (np.array(labels)[nearest] == files.truth[asked]).mean()
            assert results.episodes("prototypes", 1, metric)[trial] == pytest.approx(expected)


def test_labels_may_be_names_and_the_files_may_lie_together(benchmark_files):
    files = benchmark_files
    expected = on_benchmark("prototypes").records()
    write_features("train.hdf5", files.x, NAMES[files.y].astype("S"))
    write_features("val.hdf5", files.queries, NAMES[files.truth].astype("S"))
    for path in list(Path("repo/experiment_cfgs").iterdir()):
        path.rename(Path("repo", path.name))
    assert on_benchmark("prototypes").records() == expected


def test_methods_train_on_every_base_class_and_heads_get_every_row(benchmark_files, monkeypatch):
    trained_on = []
    head_rows = []

    class Watched(Method):
        def fit(self, base, run):
            trained_on.append(np.bincount(benchmark_files.y[base.order]).tolist())
            super().fit(base, run)

    class WatchedEstimator(KNeighborsClassifier):
        def fit(self, x, y):
            head_rows.append(np.bincount(y).tolist())
            return super().fit(x, y)

    results = on_benchmark([Watched, WatchedEstimator(1)], shots=2)
    assert trained_on == [[ROWS * (label in LISTS["base_classes"]) for label in range(10)]]
    assert head_rows[-1] == [ROWS] * 3 + [2] * 3
    assert "Methods trained on 5 base classes" in results.summary

    fit = LinearHead.fit
    monkeypatch.setattr(
        LinearHead, "fit", lambda head, x, y: head_rows.append(y.bincount().tolist()) or fit(head, x, y)
    )
    on_benchmark("logistic", shots=2)
    assert head_rows[-1] == [ROWS] * 3 + [2] * 3
    on_benchmark("cpaan:head=linear:episodes=0", shots=2)
    assert head_rows[-1] == [ROWS] * 3 + [ROWS + 2] * 3


def test_a_base_class_keeps_what_was_learned_for_it(benchmark_files):
    kept = []

    class Marked(Attentive):
        def fit(self, base, run):
            super().fit(base, run)
            self.keys[:, 0] = self.keys.new_tensor(benchmark_files.y[base.order[base.starts]])

        def update(self, memory, changed):
            kept.append(self.keys[:, 0].tolist())
            super().update(memory, changed)

    on_benchmark(Marked(16, episodes=0), shots=1)
    assert kept[-1] == LISTS["base_classes_2"]


def test_one_command_fills_the_papers_table(benchmark_files):
    options = "--methods all --episodes 1 --shots 1,20 --top5 --export table.md -q"
    assert run(f"evaluate train.hdf5 --test-data val.hdf5 --imagenet-splits repo {options}".split()) == 0
    header, _, *lines = Path("table.md").read_text("utf-8").splitlines()
    assert header == "| method | novel top-5, 1-shot | novel top-5, 20-shot | all top-5, 1-shot | all top-5, 20-shot |"
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    assert [row[0] for row in rows] == list(choose_methods("all"))
    assert all(float(row[-1].split()[0]) > 90 for row in rows)


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("experiment_cfgs/splitfile_2.json", [[0] * 20] * 10, "splitfile_2.json: lists a row for class"),
        ("experiment_cfgs/splitfile_2.json", {"a": 1}, "splitfile_2.json: must be a table"),
        ("label_idx.json", [], "label_idx.json: has no list called label_names"),
        ("label_idx.json", LISTS | {"novel_classes_2": [10]}, "needs novel_classes_2, a list of indices"),
        ("label_idx.json", LISTS | {"novel_classes_2": [8, 8]}, "lists a class twice"),
        ("label_idx.json", LISTS | {"novel_classes_2": [8, 0]}, "lists class 0 as both base and novel"),
    ],
)
def test_a_wrong_file_is_named(file, contents, message, benchmark_files):
    Path("repo", file).write_text(json.dumps(contents))
    with pytest.raises(InputError, match=message):
        on_benchmark("prototypes")


def test_the_benchmarks_files_are_never_replaced(benchmark_files):
    with pytest.raises(InputError, match="choose another name"):
        on_benchmark("prototypes", json_file="repo/experiment_cfgs/splitfile_1.json")
