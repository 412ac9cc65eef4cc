"""Accuracy and speed of backbones, with a few images of each class and nothing else.

usage: python -m benchmarks.backbone_choice IMAGES CLASSES.txt BACKBONE...
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

from lowshot import LowShotClassifier, embed
from lowshot.images.backbone import load_backbone
from lowshot.io.sources import open_images
from lowshot.io.text_files import read_class_list

IMAGES_EACH, SHOTS, DRAWS = 25, 5, 20


def accuracy(features: np.ndarray, method: str) -> float:
    """Of features [classes, IMAGES_EACH, D]."""
    rng, scores = np.random.default_rng(0), []
    for _ in range(DRAWS):
        parts = np.split(features[:, rng.permutation(IMAGES_EACH)], [SHOTS], 1)
        support, queries = ((np.concatenate(part), np.arange(len(part)).repeat(part.shape[1])) for part in parts)
        scores.append(LowShotClassifier(method).fit(*support).score(*queries))
    return 100 * np.mean(scores)


def main(source: str, classes: str, *backbones: str) -> None:
    os.environ["LOWSHOT_CACHE"] = "off"
    images = open_images(source, need_labels=True)
    names = read_class_list(Path(classes), images.labels)
    images = images.at(np.concatenate([np.flatnonzero(images.labels == name)[:IMAGES_EACH] for name in names]))
    print("| Backbone | auto | prototypes | Images for each CPU second |\n|---|---|---|---|")
    for name in backbones:
        backbone, start = load_backbone(name), time.process_time()
        features = embed(images, backbone).features.reshape(len(names), IMAGES_EACH, -1)
        speed = len(images) / (time.process_time() - start)
        print(f"| `{name}` | {accuracy(features, 'auto'):.1f} | {accuracy(features, 'prototypes'):.1f} | {speed:.0f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
