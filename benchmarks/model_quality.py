"""Measures how well a model grows, knows its limits, and learns from unlabelled rows.

usage: python -m benchmarks.model_quality STUDY [FEATURES.npz --classes CLASSES.txt --base-classes BASE.txt]
"""

import argparse
import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from lowshot import LowShotClassifier

MAX_QUERIES = 100
GROWTH_STARTS = ((2, 1), (3, 2), (5, 5))


@dataclass
class Draw:
    """Classes in random order, each with shuffled rows."""

    features: np.ndarray
    labels: np.ndarray
    rows: list[np.ndarray]

    def take(self, classes: slice, ranks: slice) -> tuple[np.ndarray, np.ndarray]:
        chosen = np.concatenate([rows[ranks] for rows in self.rows[classes]])
        return self.features[chosen], self.labels[chosen]

    def queries(self, classes: slice) -> tuple[np.ndarray, np.ndarray]:
        """The last half of each class, at most."""
        return self.take(classes, slice(-min(MAX_QUERIES, min(map(len, self.rows)) // 2), None))

    def uneven_pile(self, classes: slice, first: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """About 24 rows of each class, from rank `first` on, and none of them a query."""
        sizes = np.random.default_rng(seed).gamma(2, 12, len(self.rows[classes])).astype(int)
        parts = [rows[first : len(rows) // 2][:size] for rows, size in zip(self.rows[classes], sizes, strict=True)]
        return self.features[np.concatenate(parts)], self.labels[np.concatenate(parts)]


@dataclass
class Study:
    features: np.ndarray
    labels: np.ndarray
    classes: np.ndarray
    base_classes: np.ndarray
    trials: int

    def draws(self) -> Iterator[Draw]:
        for seed in range(self.trials):
            rng = np.random.default_rng(seed)
            rows = [rng.permutation(np.flatnonzero(self.labels == name)) for name in rng.permutation(self.classes)]
            yield Draw(self.features, self.labels, rows)

    def base_model(self) -> LowShotClassifier:
        is_base = np.isin(self.labels, self.base_classes)
        return LowShotClassifier().fit(self.features[is_base], self.labels[is_base])


def show(title: str, trials: list) -> None:
    print(f"{title:34}", *(f"{100 * value:7.1f}" for value in np.mean(trials, 0)), flush=True)


def judge(model: LowShotClassifier, draw: Draw, ways: int) -> list[float]:
    queries, truth = draw.queries(slice(ways))
    strangers, _ = draw.queries(slice(ways, None))
    confidence = model.predict_proba(queries).max(1).mean()
    return [model.score(queries, truth), confidence, model.is_known(queries).mean(), model.is_known(strangers).mean()]


def growth(study: Study) -> None:
    print("accuracy, mean confidence, known rows accepted, strangers accepted")
    for ways, shots in GROWTH_STARTS:
        trials = []
        for draw in study.draws():
            model = LowShotClassifier().fit(*draw.take(slice(ways), slice(shots)))
            if shots < 5:
                model.add_classes(*draw.take(slice(ways), slice(shots, 5)))
            for first in range(ways, 30, 9):
                model.add_classes(*draw.take(slice(first, min(first + 9, 30)), slice(5)))
            trials.append(judge(model, draw, 30))
        show(f"grown from {ways} x {shots} to 30 x 5", trials)
    sizes(study, [(30, 5), (30, 1)])


def sizes(study: Study, shapes: list[tuple[int, int]] | None = None) -> None:
    for ways, shots in shapes or [(ways, shots) for ways in (2, 3, 5, 10, 30) for shots in (1, 2, 5, 10)]:
        fits = ((LowShotClassifier().fit(*draw.take(slice(ways), slice(shots))), draw) for draw in study.draws())
        show(f"fitted to {ways} x {shots}", [judge(model, draw, ways) for model, draw in fits])


def mixed_sizes(study: Study) -> None:
    print("accepted: classes of 1, 2, 5 and 12 rows or more; strangers")
    trials = []
    for draw in study.draws():
        many = min(map(len, draw.rows)) // 2
        groups = [(slice(7 * group, 7 * group + 7), shots) for group, shots in enumerate((1, 2, 5, many))]
        features, labels = zip(*(draw.take(classes, slice(shots)) for classes, shots in groups), strict=True)
        model = LowShotClassifier().fit(np.concatenate(features), np.concatenate(labels))
        parts = [*(classes for classes, _ in groups), slice(28, None)]
        trials.append([model.is_known(draw.queries(classes)[0]).mean() for classes in parts])
    show("7 classes of each size", trials)


def accuracy_among(model: LowShotClassifier, queries: np.ndarray, truth: np.ndarray) -> float:
    scores = np.where(np.isin(model.classes_, truth), model.decision_function(queries), -np.inf)
    return float((model.classes_[scores.argmax(1)] == truth).mean())


def pile(study: Study) -> None:
    print("accuracy; then the gain from a mixed pile, from strangers only, and from a few rows of every other class")
    added = slice(len(study.classes) * 3 // 4)
    others = slice(added.stop, None)
    for base in (study.base_model(), None) if len(study.base_classes) else (None,):
        for shots in (1, 5):
            trials = []
            for seed, draw in enumerate(study.draws()):
                support = draw.take(added, slice(shots))
                model = copy.deepcopy(base).add_classes(*support) if base else LowShotClassifier().fit(*support)
                mixed = np.concatenate([draw.uneven_pile(added, shots, seed)[0], draw.take(others, slice(20))[0]])
                is_stranger = ~np.isin(study.labels, support[1])
                scattered = np.random.default_rng(seed).permutation(study.features[is_stranger])[:600]
                queries = draw.queries(added)
                before = accuracy_among(model, *queries)
                piles = (mixed, draw.take(others, slice(80))[0], scattered)
                after = [accuracy_among(copy.deepcopy(model).add_unlabelled(rows), *queries) for rows in piles]
                trials.append([before, *(np.array(after) - before)])
            show(f"{shots} shots, {'with' if base else 'no'} base classes", trials)


def suggestions(study: Study) -> None:
    print("accuracy at one shot; then with 40 more labels: random ones, and suggested ones")
    classes = slice(20)
    for base in (study.base_model(), None) if len(study.base_classes) else (None,):
        trials = []
        for seed, draw in enumerate(study.draws()):
            support = draw.take(classes, slice(1))
            model = copy.deepcopy(base).add_classes(*support) if base else LowShotClassifier().fit(*support)
            rows, labels = draw.uneven_pile(classes, 1, seed)
            choices = (np.random.default_rng(seed).permutation(len(rows))[:40], model.suggest(rows, 40))
            models = [model, *(copy.deepcopy(model).add_classes(rows[chosen], labels[chosen]) for chosen in choices)]
            trials.append([accuracy_among(each, *draw.queries(classes)) for each in models])
        show(f"{'with' if base else 'no'} base classes", trials)


def misfiled(study: Study) -> None:
    found = []
    for seed, draw in enumerate(study.draws()):
        features, labels = draw.take(slice(18), slice(20))
        rng = np.random.default_rng(seed)
        wrong = rng.choice(len(labels), 4, replace=False)
        labels[wrong] = [rng.choice(labels[labels != labels[row]]) for row in wrong]
        suspects = LowShotClassifier().fit(features, labels).estimate_.likeliest_misfiled(10)
        found.append(np.isin(wrong, suspects).sum())
    print(f"Of 4 misfiled rows among 360, the first ten listed hold {np.mean(found):.1f}: {np.array(found)}")


def cosine_centroid(features: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    centroids = normalize([normalize(features[labels == name]).mean(0) for name in classes])
    return classes[(queries @ centroids.T).argmax(1)]


def tables(trial_count: int) -> None:
    print("auto, prototypes, cosine centroid, scaled logistic regression")
    for load in (datasets.load_wine, datasets.load_digits, datasets.load_breast_cancer):
        features, labels = load(return_X_y=True)
        for shots in (1, 5, 30):
            trials = []
            for draw in Study(features, labels, np.unique(labels), labels[:0], trial_count).draws():
                support = draw.take(slice(None), slice(shots))
                queries, truth = draw.take(slice(None), slice(shots, None))
                predictions = (
                    LowShotClassifier().fit(*support).predict(queries),
                    LowShotClassifier("prototypes").fit(*support).predict(queries),
                    cosine_centroid(*support, queries),
                    make_pipeline(StandardScaler(), LogisticRegression()).fit(*support).predict(queries),
                )
                trials.append([balanced_accuracy_score(truth, predicted) for predicted in predictions])
            show(f"{load.__name__.removeprefix('load_')}, {shots} shots", trials)


STUDIES: dict[str, Callable[[Study], None]] = {
    study.__name__: study for study in (growth, sizes, mixed_sizes, pile, suggestions, misfiled)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", help=f"any of {', '.join(STUDIES)}, between commas; or tables, which needs no file")
    parser.add_argument("features", nargs="?")
    parser.add_argument("--classes", type=Path, help="those to study; by default, all but the base classes")
    parser.add_argument("--base-classes", type=Path)
    parser.add_argument("--trials", type=int, default=8)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.studies == "tables":
        return tables(options.trials)
    data = np.load(options.features)
    labels = data["labels"]
    base_classes = np.array(options.base_classes.read_text().split() if options.base_classes else [], str)
    classes = np.array(options.classes.read_text().split()) if options.classes else np.setdiff1d(labels, base_classes)
    study = Study(data["features"].astype(np.float32), labels, classes, base_classes, options.trials)
    for name in options.studies.split(","):
        STUDIES[name](study)


if __name__ == "__main__":
    main()
