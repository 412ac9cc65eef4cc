"""What `fit` tells its user about the data and the model."""

import base64
import io
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lowshot.data.labels import encode_labels
from lowshot.errors import InputError
from lowshot.io.atomic import PathLike
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import item_name, listing
from lowshot.model.estimate import Estimate
from lowshot.model.examples import Examples, row_keys
from lowshot.model.held_out_rows import row_folds
from lowshot.model.novelty import DEFAULT_ACCEPT
from lowshot.model.predicting import Model
from lowshot.reports.simple_baselines import simple_baselines
from lowshot.runtime.torch_state import standard_torch_state

if TYPE_CHECKING:
    from lowshot.reports.page import Page

_MAX_LISTED = 30
_MAX_SUSPECTS = 10
_MAX_CONFUSIONS = 10
_MAX_THUMBNAILS = 6
_THUMBNAIL_SIZE = 112


def conflicting_rows(features: np.ndarray, labels: np.ndarray) -> list[list[int]]:
    """Groups of equal rows that have more than one label."""
    _, places, counts = np.unique(row_keys(features).numpy(), return_inverse=True, return_counts=True)
    groups = defaultdict(list)
    for row in np.flatnonzero(counts[places] > 1).tolist():
        groups[places[row]].append(row)
    return [rows for rows in groups.values() if len(set(labels[rows].tolist())) > 1]


def describe_classes(model: Model) -> str:
    """How many classes a model has, and the examples of the smallest."""
    counts = model.class_counts
    smallest_first = [f"{model.classes[place]} {counts[place]}" for place in np.argsort(counts, stable=True)]
    return f"{len(model.classes)} classes. Examples: {listing(smallest_first, _MAX_LISTED)}."


def describe_near_copies(model: Model) -> str:
    """How many of a model's examples are near copies."""
    count = model.near_copy_count
    found = f"{count} near {'copy' if count == 1 else 'copies'} of other examples in the same class"
    return f"Found {found}. Each group counts once, which leaves {model.memory.counts.sum()} examples."


def describe_model(model: Model) -> dict[str, Any]:
    """A model's method, input and classes, in types that JSON can hold."""
    origin = model.expects.origin
    classes = zip(model.classes.tolist(), model.class_counts.tolist(), model.is_base.tolist(), strict=True)
    return {
        "method": model.specification,
        "features": model.expects.width,
        "columns": model.expects.columns,
        "backbone": origin and origin["name"],
        "image_size": origin and origin["preprocessing"]["size"],
        "white_level": origin and origin.get("white_level"),
        "revision": origin and origin.get("revision"),
        "prediction_only": model.prediction_only,
        "kept_rows": len(model.memory.example_rows if model.examples is None else model.examples.rows),
        "near_copies": model.near_copy_count,
        "unlabelled_rows": len(model.unlabelled),
        "classes": [{"label": label, "examples": count, "base": is_base} for label, count, is_base in classes],
    }


def describe_unknown(model: Model) -> str:
    """The rates that `predict --unknown` is expected to have."""
    thresholds = model.thresholds
    if not thresholds.strangers_accepted:
        return "The rates of --unknown cannot be measured on this model's examples, so its threshold is a rough guess."
    strangers = np.interp(DEFAULT_ACCEPT, thresholds.levels, thresholds.strangers_accepted)
    return (
        f"--unknown should accept {DEFAULT_ACCEPT:.0%} of these classes' examples, "
        f"and {strangers:.0%} of strangers that are as like them as they are like each other."
    )


class FitSummary:
    """The data that a model was fitted to, and the outcome. It prints as `lowshot fit` does.

    Args:
        data: the labelled data, which must be just what the model has.
        model: the model.
        estimate: how it did on held-out rows, or None if there were none.
    """

    def __init__(self, data: Dataset, model: Model, estimate: Estimate | None) -> None:
        self.data = data
        self.model = model
        self.estimate = estimate
        given = Examples.of(data.features, encode_labels(self._labels)[1], data.digests)
        if (is_repeat := given.repeated_images()).any():
            given = given.where(~is_repeat)
        known = model.examples
        if known is None or not torch.equal(given.identities + given.classes, known.identities + known.classes):
            raise InputError("a summary needs the very data that `fit` was given, and no change to the classes since")
        self._examples = replace(given, is_copy=known.is_copy)

    @cached_property
    def _labels(self) -> np.ndarray:
        return self.data.labelled[1]

    def _name(self, row: int) -> str:
        return item_name(self.data.items[row])

    def _data_lines(self) -> list[str]:
        data = self.data
        lines = []
        if data.columns:
            lines.append(f"Features: {len(data.columns)} columns, {listing(data.columns, _MAX_LISTED)}.")
        if data.label_column is not None:
            lines.append(f"Labels: column {data.label_column}.")
        if data.ignored_columns:
            lines.append(f"Columns left out: {listing(data.ignored_columns, _MAX_LISTED)}.")
        if data.backbone:
            counts = f"{data.computed} images embedded, {len(data.features) - data.computed} reused"
            lines.append(f"Backbone {data.backbone.name} at {data.backbone.preprocessing.size} pixels: {counts}.")
        if data.origin and isinstance(level := data.origin.get("white_level"), float):
            lines.append(f"White level: {level:.10g}.")
        if conflicts := conflicting_rows(data.features, self._labels):
            groups = [" = ".join(f"{self._name(row)} ({self._labels[row]})" for row in rows[:4]) for rows in conflicts]
            lines.append(f"Duplicates under different labels: {listing(groups)}")
        return lines

    @cached_property
    def _suspects(self) -> list[tuple[int, str]]:
        """The rows likeliest to be misfiled, each with what is wrong. A row that was recognised is not suspected."""
        estimate = self.estimate
        if estimate is None:
            return []
        doubted_first = estimate.own_probability.argsort(stable=True)
        is_mistake = estimate.predicted != self._labels[estimate.rows]
        suspects = []
        for place in doubted_first[is_mistake[doubted_first]][:_MAX_SUSPECTS]:
            row = int(estimate.rows[place])
            doubt = f"{estimate.own_probability[place]:.1%} {self._labels[row]}, looks like {estimate.predicted[place]}"
            suspects.append((row, doubt))
        return suspects

    @cached_property
    @standard_torch_state()
    def _overview(self) -> list[str]:
        """The classes, the data, the method and how well it does."""
        model = self.model
        estimate = self.estimate
        reason = f": {model.reason}" if model.options.choice.name == "auto" else ""
        lines = [describe_classes(model), *self._data_lines()]
        if model.near_copy_count:
            lines.append(describe_near_copies(model))
        lines.append(f"Method {model.specification}{reason}.")
        if estimate is None:
            lines.append("Accuracy cannot be estimated from one distinct example of each class.")
        else:
            baselines = simple_baselines(row_folds(self._examples.counted(len(model.labels), model.options.seed)))
            best = max(baselines, key=baselines.__getitem__)
            lines.append(
                f"Estimated accuracy {estimate.accuracy:.1%}, on {len(estimate.rows)} held-out examples with classes "
                f"counting equally. The best simple baseline, {best}, gets {baselines[best]:.1%}."
            )
        lines.append(describe_unknown(model))
        if model.unlabelled_effect:
            lines.append(f"{model.unlabelled_effect} The estimates above leave them out.")
        return lines

    def __str__(self) -> str:
        suspects = [f"  {self._name(row)}: {doubt}" for row, doubt in self._suspects]
        return "\n".join([*self._overview, "Likeliest to be misfiled:", *suspects] if suspects else self._overview)

    def _thumbnails(self, rows: list[int]) -> list[tuple[str, str | None]]:
        """Each row's name, and its image as base64 JPEG if it has one."""
        images = self.data.images
        if images is None:
            return [(self._name(row), None) for row in rows]
        from PIL import Image

        from lowshot.images.decoding import content, decode
        from lowshot.images.preprocessing import Preprocessing

        level = (self.data.origin or {}).get("white_level")
        level = level if isinstance(level, float) else None

        def thumbnail(place: int) -> str | None:
            try:
                pixels = decode(content(images.sources[place], level), Preprocessing(_THUMBNAIL_SIZE), level)
            except InputError:  # It has changed since it was embedded.
                return None
            jpeg = io.BytesIO()
            Image.fromarray(pixels).save(jpeg, "JPEG")
            return base64.b64encode(jpeg.getvalue()).decode()

        places = images.places_except(self.data.unreadable)[rows]
        return [(self._name(row), thumbnail(place)) for row, place in zip(rows, places, strict=True)]

    def _add_confusions(self, page: "Page", tested: Counter[Any], mistakes: dict[tuple[Any, Any], list[int]]) -> None:
        text = "Held-out examples that were taken for another class." if mistakes else "None."
        page.section("Most confused classes", text)
        commonest_first = sorted(mistakes.items(), key=lambda pair: -len(pair[1]))
        for (truth, guess), rows in commonest_first[:_MAX_CONFUSIONS]:
            examples = np.flatnonzero(self._labels == guess)[: _MAX_THUMBNAILS // 2].tolist()
            caption = f"{truth}, taken for {guess}: {len(rows)} of {tested[truth]}"
            mistaken = self._thumbnails(rows[:_MAX_THUMBNAILS])
            page.gallery({caption: mistaken, f"Examples of {guess}": self._thumbnails(examples)})

    def write_report(self, path: PathLike, title: str = "Classifier") -> None:
        """Writes the summary as an HTML page, with pictures of the mistakes.

        Args:
            path: the file.
            title: the page's.
        """
        from lowshot.reports.page import Page

        page = Page(title)
        for line in (*self._overview, *self.data.problems[:_MAX_LISTED]):
            page.text(line)
        if self._suspects:
            page.section("Likeliest to be misfiled", "Each has the probability of its own label when it was held out.")
            ranked = enumerate(self._suspects, 1)
            page.gallery({f"{rank}. {doubt}": self._thumbnails([row]) for rank, (row, doubt) in ranked})

        model = self.model
        estimate = self.estimate
        tested: Counter[Any] = Counter()
        recognised: Counter[Any] = Counter()
        if estimate is not None:
            mistakes = defaultdict(list)
            truths = self._labels[estimate.rows].tolist()
            for row, truth, guess in zip(estimate.rows.tolist(), truths, estimate.predicted.tolist(), strict=True):
                tested[truth] += 1
                recognised[truth] += guess == truth
                if guess != truth:
                    mistakes[truth, guess].append(row)
            self._add_confusions(page, tested, mistakes)
        table = [
            [str(label), str(count), f"{recognised[label]} of {tested[label]}" if tested[label] else ""]
            for label, count in zip(model.classes.tolist(), model.class_counts, strict=True)
        ]
        page.table("Classes", ["class", "examples", "recognised when held out"], table)
        page.write(path)
