"""From a folder of class folders to predictions.

usage: python examples/photos.py PHOTOS NEW_PHOTOS [BACKBONE]
"""

import sys

from lowshot import LowShotClassifier


def main(photos: str, new_photos: str, backbone: str = "default") -> None:
    model = LowShotClassifier(backbone=backbone).fit(photos)
    new = model.read(new_photos).reported()  # This names any photo that cannot be read.
    labels, probabilities = model.predict_top(new)
    known = model.is_known(new)
    for row, item in enumerate(new.items):
        answer = f"{labels[row][0]} ({probabilities[row][0]:.0%})" if known[row] else "none of these"
        print(f"{item}: {answer}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
