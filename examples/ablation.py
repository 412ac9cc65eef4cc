"""What Ortho-Shot's penalty and augmentation each add, at equal steps. Prints a Markdown table.

`--study diversity` caps the distinct support images, queries and classes instead, as the paper does.
"""

from pathlib import Path

import numpy as np
import typer

import lowshot
from lowshot.evaluation.intervals import estimate
from lowshot.io.sources import open_images
from lowshot.io.text_files import read_class_list
from lowshot.orthoshot.recipe import RECIPES

SHOTS = (1, 5)
AUGMENTATION = {name: getattr(RECIPES["paper"], name) for name in ("support", "query", "task")}
PENALTY = {"penalty": RECIPES["paper"].penalty}
# The first row of a study is the one that the others are compared with.
STUDIES = {
    "ablation": {"plain": {}, "penalty": PENALTY, "augmentation": AUGMENTATION, "both": AUGMENTATION | PENALTY},
    "diversity": {
        "everything": {},
        "5 support images": {"support_images": 5},
        "5 query images": {"query_images": 5},
        "10 classes": {"classes": 10},
    },
}


def accuracies(backbone, test_images) -> list[np.ndarray]:
    """Each test class's five-way accuracy, for each of SHOTS. Every backbone gets the same episodes."""
    features, labels = lowshot.embed(test_images, backbone).labelled
    results = lowshot.evaluate(features, labels, ["prototypes"], base_classes=[], ways=5, tasks=2000)
    return [results.per_class["prototypes"][shots]["accuracy"] for shots in SHOTS]


def table_row(name: str, runs: np.ndarray, reference_runs: np.ndarray) -> str:
    """Both sets of runs are [seeds, shots, classes]. Gains are paired, class by class."""
    cells = [name]
    for own, reference in zip(runs.mean(0), reference_runs.mean(0), strict=True):
        cells += [f"{100 * own.mean():.1f}", f"{estimate(own - reference):+}"]
    cells.append(", ".join(f"{one_shot:.1f} / {five_shots:.1f}" for one_shot, five_shots in 100 * runs.mean(2)))
    return f"| {' | '.join(cells)} |"


def main(
    images: Path,
    train_classes: Path,
    val_classes: Path,
    test_classes: Path,
    backbone: str = "conv4",
    study: str = "ablation",
    steps: int = 2500,
    seeds: int = 2,
) -> None:
    data = open_images(images, need_labels=True)
    is_test = np.isin(data.labels, read_class_list(test_classes, data.labels))
    test_images = data.at(np.flatnonzero(is_test))
    print("| Training | 1 shot | Gain | 5 shots | Gain | Each seed |\n|---|---|---|---|---|---|")
    rows = []
    for name, settings in STUDIES[study].items():
        runs = []
        for seed in range(seeds):
            options = {"backbone": backbone, "recipe": "plain", "steps": steps, "seed": seed}
            trained = lowshot.train_backbone(data, train_classes, val_classes, **options, **settings)
            runs.append(accuracies(trained.best, test_images))
        rows.append(np.array(runs))
        print(table_row(name, rows[-1], reference_runs=rows[0]), flush=True)


if __name__ == "__main__":
    typer.run(main)
