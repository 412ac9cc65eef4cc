"""Times whole jobs by the clock, once each. It uses only public calls, so it can time an earlier version too.

usage: python benchmarks/whole_jobs.py FEATURES.npz [JOB ...]

FEATURES.npz has 300 rows of 512 features for each of 100 classes.
"""

import copy
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lowshot import LowShotClassifier

Rows = tuple[np.ndarray, np.ndarray]


def timed(title: str, work: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{title:52}{seconds:7.2f} s, with a peak so far of {peak:.2f} GB", flush=True)
    return result


def by_rank(data: Rows, classes: int, ranks: slice) -> Rows:
    features, labels = data
    rows = np.concatenate([np.flatnonzero(labels == name)[ranks] for name in np.unique(labels)[:classes]])
    return features[rows], labels[rows]


def large(data: Rows) -> None:
    model = timed("fit, 30,000 x 512", lambda: LowShotClassifier().fit(*data))
    print(f"  {model.specification_}, estimated at {model.estimate_.accuracy:.2%}")
    noise = np.random.default_rng(0).normal(0, 0.01, (300, 512)).astype(np.float32)
    for rows in (5, 300):
        grown = copy.deepcopy(model)
        timed(f"add_classes, {rows} rows", lambda m=grown, n=rows: m.add_classes(data[0][:n] + noise[:n], ["new"] * n))


def wide(data: Rows, width: int, classes: int) -> None:
    """The features go through a random layer with a ReLU, so that they have full rank at any width."""
    layer = np.random.default_rng(0).normal(size=(512, width)).astype(np.float32)
    features, labels = by_rank(data, classes, slice(400 // classes))
    queries, truth = by_rank(data, classes, slice(-50, None))
    features, queries = (np.maximum(rows @ layer, 0) for rows in (features, queries))
    model = timed(f"fit, 400 x {width}, {classes} classes", lambda: LowShotClassifier().fit(features, labels))
    print(f"  {model.specification_}, accuracy {model.score(queries, truth):.2%}")


def pile(_: Rows) -> None:
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.3, (1000, 512)).astype(np.float32)
    labels = [np.arange(1000).repeat(count) for count in (5, 100, 5)]
    shots, rows, queries = (centres[part] + rng.standard_normal((len(part), 512), np.float32) for part in labels)
    model = timed("fit, 5 rows each of 1000 classes", lambda: LowShotClassifier().fit(shots, labels[0]))
    before = model.score(queries, labels[2])
    timed("add_unlabelled, 100,000 x 512", lambda: model.add_unlabelled(rows))
    print(f"  accuracy {before:.1%}, and then {model.score(queries, labels[2]):.1%}")


def commands(data: Rows) -> None:
    def run(*arguments: Any) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, cwd=folder)

    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "all.npz"), features=data[0], labels=data[1])
        np.save(Path(folder, "row.npy"), data[0][:1] + 1)
        np.savetxt(Path(folder, "row.csv"), data[0][:1], delimiter=",")
        lines = ["fit all.npz -o model", "predict model all.npz", "add model row.npy --label new -o grown"]
        for line in (*lines, *["predict model row.npy", "predict model row.csv"] * 2):
            timed(f"lowshot {line}", lambda line=line: run("-m", "lowshot", *line.split()))
        for _ in range(3):
            timed("import torch", lambda: run("-c", "import torch"))


JOBS: dict[str, Callable[[Rows], None]] = {
    "2048": lambda data: wide(data, 2048, 20),
    "8192": lambda data: wide(data, 8192, 20),
    "2048-few-shot": lambda data: wide(data, 2048, 80),
    "8192-few-shot": lambda data: wide(data, 8192, 80),
    "large": large,
    "pile": pile,
    "commands": commands,
}

if __name__ == "__main__":
    loaded = np.load(sys.argv[1])
    cifar = loaded["features"].astype(np.float32), loaded["labels"]
    LowShotClassifier().fit(*by_rank(cifar, 3, slice(5)))  # So that imports are not timed.
    for job in sys.argv[2:] or JOBS:
        JOBS[job](cifar)
