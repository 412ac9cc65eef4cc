"""What `fit` tells its user about the data and the model."""

import base64
import io
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from lowshot.classifier import LowShotClassifier
from lowshot.errors import InputError
from lowshot.io.atomic import PathLike
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import listing

_LISTED, _CONFUSIONS, _THUMBNAILS = 30, 10, 6


def conflicting_rows(features: np.ndarray, labels: np.ndarray) -> list[list[int]]:
    """Groups of equal rows that have more than one label."""
    hashes = np.fromiter((hash(row.tobytes()) for row in features), np.int64, len(features))
    _, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    groups = defaultdict(list)
    for row in np.flatnonzero(counts[places] > 1).tolist():
        groups[features[row].tobytes()].append(row)
    return [rows for rows in groups.values() if len(set(labels[rows].tolist())) > 1]


@dataclass
class Summary:
    data: Dataset
    model: LowShotClassifier
    baseline: LowShotClassifier  # plain prototypes on the same rows

    def lines(self) -> list[str]:
        model, (features, labels) = self.model, self.data.labelled
        base, classes = len(model.base_classes_), len(model.classes_)
        smallest_first = np.argsort(model.class_counts_, stable=True)
        counts = [f"{model.classes_[i]} {model.class_counts_[i]}" for i in smallest_first]
        lines = [f"{classes} classes, {base} base and {classes - base} few-shot. Examples: {listing(counts, _LISTED)}."]
        if self.data.backbone:
            backbone, cached = self.data.backbone, len(features) - self.data.computed
            counted = f"{self.data.computed} images embedded, {cached} reused"
            lines.append(f"Backbone {backbone.name} at {backbone.preprocessing.size} pixels: {counted}.")
        if conflicts := conflicting_rows(features, labels):
            groups = [" = ".join(f"{self.data.items[row]} ({labels[row]})" for row in rows[:4]) for rows in conflicts]
            lines.append(f"Duplicates under different labels: {listing(groups)}")
        lines.append(f"Method {model.specification_}" + (f": {model.reason_}." if model.method == "auto" else "."))
        found, usual = model.estimate_, self.baseline.estimate_
        if found is None or usual is None:
            return [*lines, "Accuracy cannot be estimated from one example of each class."]
        accuracy = f"Estimated accuracy {found.accuracy:.1%}, against {usual.accuracy:.1%} for plain prototypes"
        return [*lines, f"{accuracy}, on {len(found.rows)} held-out examples with classes counting equally."]

    def _thumbnails(self, rows: list[int]) -> list[tuple[str, str | None]]:
        """Each row's name, and its image as base64 JPEG if it has one."""
        images = self.data.images
        if images is None:
            return [(f"row {row}", None) for row in rows]
        from lowshot.images.decoding import Image, Preprocessing, content, decode

        def thumbnail(place: int) -> str | None:
            try:
                Image.fromarray(decode(content(images.sources[place]), Preprocessing(112))).save(
                    jpeg := io.BytesIO(), "JPEG"
                )
            except InputError:  # changed since it was embedded
                return None
            return base64.b64encode(jpeg.getvalue()).decode()

        places = images.places_except(self.data.unreadable)[rows]
        return [(str(images.items[place]), thumbnail(place)) for place in places]

    def write_report(self, path: PathLike, title: str) -> None:
        from lowshot.reports.page import Page

        page, found, labels = Page(title), self.model.estimate_, self.data.labelled[1]
        for line in (*self.lines(), *self.data.problems[:_LISTED]):
            page.text(line)
        tested, mistakes = Counter[object](), defaultdict(list)
        if found is not None:
            for row, truth, guess in zip(
                found.rows.tolist(), labels[found.rows].tolist(), found.predicted.tolist(), strict=True
            ):
                tested[truth] += 1
                if guess != truth:
                    mistakes[truth, guess].append(row)
            page.section(
                "Most confused classes", "Held-out examples that were taken for another class." if mistakes else "None."
            )
        for (truth, guess), rows in sorted(mistakes.items(), key=lambda pair: -len(pair[1]))[:_CONFUSIONS]:
            examples = np.flatnonzero(labels == guess)[:3].tolist()
            sets = {
                f"{truth}, taken for {guess}: {len(rows)} of {tested[truth]}": rows[:_THUMBNAILS],
                f"Examples of {guess}": examples,
            }
            page.gallery({caption: self._thumbnails(shown) for caption, shown in sets.items()})
        wrong = Counter(truth for (truth, _), rows in mistakes.items() for _ in rows)
        table = (
            [str(name), str(count), f"{tested[name] - wrong[name]} of {tested[name]}" if tested[name] else ""]
            for name, count in zip(self.model.classes_.tolist(), self.model.class_counts_, strict=True)
        )
        page.table("Classes", ["class", "examples", "recognised when held out"], table)
        page.write(path)
