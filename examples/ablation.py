"""What Ortho-Shot's penalty and augmentation each add, at equal steps. Prints a Markdown table."""

from pathlib import Path

import numpy as np
import typer

import lowshot
from lowshot.evaluation.intervals import estimate
from lowshot.io.sources import open_images
from lowshot.io.text_files import read_class_list
from lowshot.orthoshot.recipe import RECIPES

PAPER = {name: getattr(RECIPES["paper"], name) for name in ("support", "query", "task")}
PENALTY = {"penalty": RECIPES["paper"].penalty}
STUDIES = {
    "ablation": {"plain": {}, "penalty": PENALTY, "augmentation": PAPER, "both": PAPER | PENALTY},
    "diversity": {
        "everything": {},
        "5 support images": {"support_images": 5},
        "5 query images": {"query_images": 5},
        "10 classes": {"classes": 10},
    },
}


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
    test = data.at(np.flatnonzero(np.isin(data.labels, read_class_list(test_classes, data.labels))))
    print("| Training | 1 shot | Gain | 5 shots | Gain | Each seed |\n|---|---|---|---|---|---|")
    reference = None
    for name, settings in STUDIES[study].items():
        runs = []
        for seed in range(seeds):
            options = {"backbone": backbone, "recipe": "plain", "steps": steps, "seed": seed}
            trained = lowshot.train_backbone(data, train_classes, val_classes, **options, **settings)
            features = lowshot.embed(test, trained.best).labelled
            results = lowshot.evaluate(*features, ["prototypes"], base_classes=[], ways=5, tasks=2000)
            runs.append([results.per_class["prototypes"][shots]["accuracy"] for shots in (1, 5)])
        per_class = np.mean(runs, 0)  # every run gets the same episodes, so differences are paired
        reference = per_class if reference is None else reference
        cells = [
            f"{100 * own.mean():.1f} | {estimate(own - other):+}"
            for own, other in zip(per_class, reference, strict=True)
        ]
        each = ", ".join("{:.1f} / {:.1f}".format(*100 * np.mean(run, 1)) for run in runs)
        print(f"| {name} | {' | '.join(cells)} | {each} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
