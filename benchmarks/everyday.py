"""Measures the default classifier on what most users bring: a few classes, a few rows of each, and no large class.

usage: python -m benchmarks.everyday {sizes,near_copies,unlabelled,speed} FEATURES.npz...

Each table sets lowshot beside the short classifiers that a user could write. Figures are means over the files.
"""

import argparse
import copy
import timeit
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from lowshot import LowShotClassifier

Sizes = Callable[[np.random.Generator], list[int]]
Trials = Iterator[tuple[str, dict[str, float]]]

SIZES: dict[str, Sizes] = {
    "2 x 1": lambda _: [1] * 2,
    "2 x 10": lambda _: [10] * 2,
    "5 x 3": lambda _: [3] * 5,
    "30 x 1": lambda _: [1] * 30,
    "30 x 3": lambda _: [3] * 30,
    "30 x 8": lambda _: [8] * 30,
    "30 x 12": lambda _: [12] * 30,
    "30, uneven": lambda rng: rng.geometric(0.15, 30).tolist(),
    "2 x 12 and 28 x 4": lambda _: [12] * 2 + [4] * 28,
    "1 and 12": lambda _: [1, 12],
}
# Classes, shots, how many of those classes occur among the unlabelled rows, and classes of strangers.
UNLABELLED = {
    "2 x 1": (2, 1, 2, 0),
    "2 x 2, strangers too": (2, 2, 2, 1),
    "5 x 1, strangers too": (5, 1, 5, 1),
    "5 x 3, strangers too": (5, 3, 5, 1),
    "20 x 1, strangers too": (20, 1, 20, 6),
    "5 x 2, strangers only": (5, 2, 0, 6),
    "2 x 2, one class only": (2, 2, 1, 0),
}
MAX_QUERIES = 15
ROWS_OF_A_STRANGE_CLASS = 20
MAX_GUESSED_WEIGHT = 3


class Draw:
    """One trial. A third of each drawn class is its queries, and `spare` has every class's unused row numbers."""

    def __init__(self, features: np.ndarray, classes: np.ndarray, sizes: Sizes, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        counts = sizes(self.rng)[: classes.max() + 1]
        order = self.rng.permutation(classes.max() + 1)
        self.spare = [self.rng.permutation(np.flatnonzero(classes == number)) for number in order]
        queries, support = [], []
        for place, count in enumerate(counts):
            asked = min(MAX_QUERIES, len(self.spare[place]) // 3)
            query_rows, support_rows, self.spare[place] = np.split(self.spare[place], [asked, asked + count])
            queries.append(query_rows)
            support.append(support_rows)
        self.queries = features[np.concatenate(queries)]
        self.truth = np.repeat(range(len(counts)), [len(rows) for rows in queries])
        self.x = features[np.concatenate(support)]
        self.y = np.repeat(range(len(counts)), [len(rows) for rows in support])

    def accuracy(self, scores: np.ndarray) -> float:
        return 100 * np.mean(scores.argmax(1) == self.truth)

    def judge(self, model: LowShotClassifier) -> dict[str, float]:
        probabilities = model.predict_proba(self.queries)
        return {
            "lowshot": self.accuracy(probabilities),
            "confidence": 100 * probabilities.max(1).mean(),
            "known accepted": 100 * model.is_known(self.queries).mean(),
        }


def draws(features: np.ndarray, classes: np.ndarray, sizes: Sizes) -> Iterator[Draw]:
    """Fewer classes get more trials, so that each case's noise is about the same."""
    class_count = min(len(sizes(np.random.default_rng(0))), classes.max() + 1)
    return (Draw(features, classes, sizes, seed) for seed in range(max(4, 60 // class_count)))


def class_means(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.stack([x[y == number].mean(0) for number in range(y.max() + 1)])


def short_discriminant(draw: Draw, unlabelled: np.ndarray | None = None) -> np.ndarray:
    """Whitens by the shrunk covariance within classes, and takes cosines. It self-trains on any unlabelled rows."""
    x = normalize(draw.x)
    means = labelled_means = class_means(x, draw.y)
    freedom, width = len(x) - len(means), x.shape[1]
    _, singular, axes = np.linalg.svd(x - means[draw.y], full_matrices=False)
    ridge = 0.7 * (singular**2).sum() / width * (1 + width / freedom) if freedom else 1
    whitening = np.eye(width) + axes.T * ((1 + singular**2 / ridge) ** -0.5 - 1) @ axes

    def cosines(rows: np.ndarray) -> np.ndarray:
        points, prototypes = (normalize((part - means.mean(0)) @ whitening) for part in (normalize(rows), means))
        return points @ prototypes.T

    counts = np.bincount(draw.y)[:, None]
    for _ in range(0 if unlabelled is None else 4):
        guesses = np.eye(len(means))[cosines(unlabelled).argmax(1)]
        found = guesses.sum(0)[:, None]
        weights = np.minimum(found, MAX_GUESSED_WEIGHT)
        guessed_means = guesses.T @ normalize(unlabelled) / np.maximum(found, 1)
        means = (counts * labelled_means + weights * guessed_means) / (counts + weights)
    return cosines(draw.queries)


def sizes(features: np.ndarray, classes: np.ndarray) -> Trials:
    logistic = LogisticRegression(C=100, max_iter=300, class_weight="balanced")
    for case, case_sizes in SIZES.items():
        for draw in draws(features, classes, case_sizes):
            model = LowShotClassifier().fit(draw.x, draw.y)
            logistic.fit(normalize(draw.x), draw.y)
            figures = {
                "logistic": draw.accuracy(logistic.predict_proba(normalize(draw.queries))),
                "discriminant": draw.accuracy(short_discriminant(draw)),
                **draw.judge(model),
            }
            if strangers := [row for rows in draw.spare[draw.y.max() + 1 :] for row in rows[:3]]:
                novelty = model.novelty(np.concatenate([draw.queries, features[strangers]]))
                figures["strangers accepted"] = 100 * model.is_known(features[strangers]).mean()
                figures["AUROC"] = 100 * roc_auc_score(np.arange(len(novelty)) >= len(draw.queries), novelty)
            yield case, figures


def near_copies(features: np.ndarray, classes: np.ndarray) -> Trials:
    """A copy differs from its row by 0.3 of some row's deviation from its class. A copied row gets three."""
    deviations = features - class_means(features, classes)[classes]
    for case, share in {"no copies": 0, "a third copied": 1 / 3, "all copied": 1}.items():
        for draw in draws(features, classes, lambda _: [3] * 10):
            copied = np.flatnonzero(draw.rng.random(len(draw.y)) < share).repeat(3)
            copies = draw.x[copied] + 0.3 * draw.rng.choice(deviations, len(copied))
            model = LowShotClassifier().fit(np.concatenate([draw.x, copies]), np.concatenate([draw.y, draw.y[copied]]))
            counts = {"made": len(copied), "found": model.near_copies_}
            yield case, counts | {"estimate": 100 * model.estimate_.accuracy} | draw.judge(model)


def unlabelled(features: np.ndarray, classes: np.ndarray) -> Trials:
    """A class that occurs has an uneven number of unlabelled rows, 24 on average."""
    for case, (ways, shots, present, strange) in UNLABELLED.items():
        for draw in draws(features, classes, lambda _, counts=[shots] * ways: counts):
            parts = [rows[: int(draw.rng.gamma(2, 12 * (way < present)))] for way, rows in enumerate(draw.spare[:ways])]
            parts += [rows[:ROWS_OF_A_STRANGE_CLASS] for rows in draw.spare[ways:][:strange]]
            rows = features[draw.rng.permutation(np.concatenate(parts))]
            if len(rows):
                model = LowShotClassifier().fit(draw.x, draw.y)
                before = draw.accuracy(model.predict_proba(draw.queries))
                after = draw.accuracy(model.add_unlabelled(rows).predict_proba(draw.queries))
                peer = draw.accuracy(short_discriminant(draw, rows))
                yield (
                    case,
                    {"before": before, "lowshot": after, "self-trained": peer, "lost 10": 100 * (after < before - 10)},
                )


def speed(features: np.ndarray, classes: np.ndarray) -> Trials:
    """Median milliseconds, on one thread, where scikit-learn is at its quickest. It needs 78 classes."""
    draw = Draw(features, classes, lambda _: [5] * 78, seed=0)
    x, y = draw.x[:-5], draw.y[:-5]
    model = LowShotClassifier().fit(x, y)
    jobs = {
        "logistic": lambda: LogisticRegression(C=100).fit(normalize(x), y),
        "fit": lambda: LowShotClassifier().fit(x, y),
        "add a class": lambda: copy.copy(model).add_classes(draw.x[-5:], draw.y[-5:]),
    }
    with threadpool_limits(1):
        times = {name: 1000 * np.median(timeit.repeat(job, number=1, repeat=15)) for name, job in jobs.items()}
    yield "77 x 5", times


def main() -> None:
    studies = {study.__name__: study for study in (sizes, near_copies, unlabelled, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("files", nargs="+", help="each with the arrays features and labels")
    options = parser.parse_args()
    records = []
    for path in options.files:
        data = np.load(path)
        trials = studies[options.study](
            data["features"].astype("f4"), np.unique(data["labels"], return_inverse=True)[1]
        )
        records += [{"case": case, "file": path, **figures} for case, figures in trials]
    by_file = pd.DataFrame(records).groupby(["case", "file"], sort=False).mean()
    print(by_file.groupby("case", sort=False).mean().to_string(float_format="%.1f"))


if __name__ == "__main__":
    main()
