import csv
import io
import json

import numpy as np
import pytest
from scipy import stats

from lowshot import InputError, evaluate

ODD_NAME = "=[b]a_b|c & 50% $x$ <i>\\"


@pytest.fixture
def rows(classes):
    x, y = classes([24] * 12, separation=0.7)
    return x, np.array([f"class {label}" for label in y])


@pytest.fixture
def episodic(rows):
    return evaluate(*rows, {"first": "prototypes", ODD_NAME: "simpleshot"}, ways=4, tasks=30, keep_draws=True)


def nearest_mean_percent(x, draw):
    """The mean over a draw's classes that have shots."""
    novel = [(support, queries) for support, queries in zip(draw.support, draw.queries, strict=True) if support]
    means = np.stack([x[support].mean(0) for support, _ in novel])
    predicted = [np.linalg.norm(x[queries][:, None] - means, axis=-1).argmin(1) for _, queries in novel]
    return 100 * np.mean([(ways == way).mean() for way, ways in enumerate(predicted)])


@pytest.mark.parametrize("protocol", [{"trials": 3}, {"ways": 4, "tasks": 10}])
def test_kept_draws_give_each_episodes_accuracy_again(protocol, rows):
    x, y = rows
    results = evaluate(x, y, "prototypes", shots=2, keep_draws=True, **protocol)
    draws = results.draws(2)
    assert results.episodes("prototypes", 2) == pytest.approx([nearest_mean_percent(x, draw) for draw in draws])
    for draw in draws:
        for label, support, queries in zip(*draw, strict=True):
            assert set(y[support + queries]) == {label}
    assert results.episodes("prototypes", 2).mean() == pytest.approx(results.accuracy("prototypes", 2).mean)


def test_the_interval_over_episodes_is_the_conventional_one(episodic):
    percents = episodic.episodes(ODD_NAME, 5)
    gains = percents - episodic.episodes("first", 5)
    accuracy = episodic.accuracy(ODD_NAME, 5, interval="episodes")
    assert accuracy == pytest.approx((percents.mean(), 1.96 * stats.sem(percents)))
    assert episodic.gain(ODD_NAME, 5, interval="episodes") == pytest.approx((gains.mean(), 1.96 * stats.sem(gains)))


def test_the_interval_over_trials_is_students(rows):
    results = evaluate(*rows, "prototypes", shots=1, trials=4)
    percents = results.episodes("prototypes", 1, "all top-5")
    margin = results.accuracy("prototypes", 1, "all top-5", interval="trials").margin
    assert margin == pytest.approx(3.1824 * stats.sem(percents), rel=1e-4)
    with pytest.raises(InputError, match="interval must be one of classes, trials"):
        results.accuracy("prototypes", 1, interval="episodes")
    with pytest.raises(InputError, match="keep_draws=True"):
        results.draws(1)


def test_printing_names_both_intervals(episodic):
    summary, _, header, *lines = str(episodic).splitlines()
    assert summary == "8 base and 4 novel classes, 30 4-way episodes with 15 queries a class."
    assert " ".join(header.split()) == "method shots accuracy ± episodes ± classes gain ± episodes ± classes"
    over_episodes = episodic.accuracy(ODD_NAME, 1, interval="episodes")
    over_classes = episodic.accuracy(ODD_NAME, 1)
    assert " ".join(lines[1].split()).startswith(f"{ODD_NAME} 1 {over_episodes} ± {over_classes.margin:.1f} ")


def test_json_keeps_the_meaning_of_version_1(episodic):
    saved = json.loads(json.dumps(episodic.to_json(), allow_nan=False))
    assert (saved["format"], saved["reference"]) == (2, "first")
    row = saved["results"][-1]
    assert (row["method"], row["shots"], row["metric"]) == (ODD_NAME, 5, "accuracy")
    assert (row["accuracy"], row["margin"]) == episodic.accuracy(ODD_NAME, 5)
    assert (row["gain"], row["gain_margin"]) == episodic.gain(ODD_NAME, 5)
    assert row["episode_margin"] == episodic.accuracy(ODD_NAME, 5, interval="episodes").margin
    assert row["episodes"] == episodic.episodes(ODD_NAME, 5).tolist()
    assert saved["draws"][30] == {"shots": 5, **episodic.draws(5)[0]._asdict()}


def test_exported_tables_keep_names_as_text(episodic):
    mean, margin = episodic.accuracy(ODD_NAME, 1, interval="episodes")
    markdown = episodic.to_markdown().splitlines()
    assert markdown[3].startswith(rf"| =\[b\]a\_b\|c \& 50% \$x\$ \<i\>\\ | {mean:.2f} ± {margin:.2f} | ± ")
    latex = episodic.to_latex()
    name = r"={[}b{]}a\_b\textbar{}c \& 50\% \$x\$ \textless{}i\textgreater{}\textbackslash{}"
    assert rf"{name} & {mean:.2f} $\pm$ {margin:.2f} & " in latex
    assert r"\begin{tabular}{lrrrr}" in latex
    assert r"95\% intervals" in latex
    row = list(csv.DictReader(io.StringIO(episodic.to_csv())))[2]
    assert row["method"] == "'" + ODD_NAME
    assert (float(row["accuracy"]), float(row["episode_margin"])) == pytest.approx((mean, margin))
