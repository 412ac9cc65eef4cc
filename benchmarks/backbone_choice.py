"""Accuracy and speed of backbones, with a few images of each class and nothing else."""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowshot import LowShotClassifier, embed
from lowshot.images.backbone import load_backbone
from lowshot.io.sources import open_images
from lowshot.io.text_files import read_class_list

IMAGES_PER_CLASS = 25
SHOTS = 5
DRAWS = 20


def rows_and_labels(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Features [classes, n, D] as rows [classes * n, D], with their class numbers."""
    classes, per_class, _ = features.shape
    return np.concatenate(features), np.arange(classes).repeat(per_class)


def accuracy(features: np.ndarray, method: str) -> float:
    """The mean percentage of right answers over the draws, for features [classes, IMAGES_PER_CLASS, D]."""
    rng = np.random.default_rng(0)
    scores = []
    for _ in range(DRAWS):
        shuffled = features[:, rng.permutation(IMAGES_PER_CLASS)]
        model = LowShotClassifier(method).fit(*rows_and_labels(shuffled[:, :SHOTS]))
        scores.append(model.score(*rows_and_labels(shuffled[:, SHOTS:])))
    return 100 * np.mean(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="labelled images, in any layout")
    parser.add_argument("classes", type=Path, help="a text file of the classes to use")
    parser.add_argument("backbones", nargs="+")
    parser.add_argument("--mirror", action="store_true", help="average each image's features with its mirror image's")
    arguments = parser.parse_args()

    os.environ["LOWSHOT_CACHE"] = "off"
    images = open_images(arguments.images, need_labels=True)
    classes = read_class_list(arguments.classes, images.labels)
    images = images.at(np.concatenate([np.flatnonzero(images.labels == name)[:IMAGES_PER_CLASS] for name in classes]))
    print("| Backbone | auto | prototypes | Images for each CPU second |\n|---|---|---|---|")
    for name in arguments.backbones:
        backbone = load_backbone(name)
        if arguments.mirror:
            backbone.preprocessing = replace(backbone.preprocessing, mirror=True)
        start = time.process_time()
        features = embed(images, backbone).features.reshape(len(classes), IMAGES_PER_CLASS, -1)
        speed = len(images) / (time.process_time() - start)
        print(f"| `{name}` | {accuracy(features, 'auto'):.1f} | {accuracy(features, 'prototypes'):.1f} | {speed:.0f} |")


if __name__ == "__main__":
    main()
