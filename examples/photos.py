"""From a folder of class folders to predictions.

usage: python examples/photos.py PHOTOS NEW_PHOTOS [BACKBONE]
"""

import sys

from lowshot import LowShotClassifier


def main(photos: str, new_photos: str, backbone: str = "default") -> None:
    model = LowShotClassifier(backbone=backbone).fit(photos)
    new = model.read(new_photos)
    labels, probabilities = model.predict_top(new)
    for item, label, probability, is_known in zip(new.items, labels, probabilities, model.is_known(new), strict=True):
        print(f"{item}: {label[0]} ({probability[0]:.0%})" if is_known else f"{item}: none of these")


if __name__ == "__main__":
    main(*sys.argv[1:])
