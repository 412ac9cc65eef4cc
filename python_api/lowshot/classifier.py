"""The scikit-learn estimator."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from lowshot.data.arrays import tensor_of
from lowshot.data.classes import ClassRows, find_base_classes
from lowshot.data.labels import encode_labels
from lowshot.errors import InputError, check_integer
from lowshot.images.features import backbone_named, read_data
from lowshot.io.atomic import PathLike
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import listing
from lowshot.io.text_files import plain_name
from lowshot.methods.interface import Run
from lowshot.methods.registry import choose_method, spell
from lowshot.model.fitted import Model
from lowshot.model.fitting import fit_model
from lowshot.model.held_out_rows import HeldOutRows
from lowshot.model.model_file import Saved, read_model, write_model
from lowshot.runtime.devices import choose_device

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone

_SCORES_AT_ONCE = 1 << 21


def _warned(source: object, dataset: Dataset) -> Dataset:
    if dataset.problems and not isinstance(source, Dataset):
        warnings.warn("\n".join(dataset.problems), stacklevel=3)
    return dataset


class Predictions(NamedTuple):
    labels: np.ndarray  # [rows, k], the likeliest first
    probabilities: np.ndarray  # [rows, k]


class Estimate(NamedTuple):
    """How the model did on training rows that were held out."""

    accuracy: float  # with classes counting equally
    rows: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, held: HeldOutRows, labels: np.ndarray) -> "Estimate":
        weights = 1 / held.labels.bincount()[held.labels].double()
        return cls(
            (held.hits @ weights / weights.sum()).item(), held.rows.numpy(), labels[held.scores.argmax(1).numpy()]
        )


class LowShotClassifier(ClassifierMixin, BaseEstimator):
    """A classifier for data in which some classes have only a few examples.

    `X` is features [rows, D] as numpy, pandas or torch; uint8 images; a list of image files; or the path of
    an image, a folder of class folders, a list of images, or a file of features. `y` may be left out
    if `X` has labels.

    Args:
        method: "auto", or a name from `lowshot.methods.METHODS`. Settings may follow it: "cpaan:head=linear".
        random_state: the seed. The same seed, data and machine give the same model.
        backbone: for images: "default", "fast", a timm name or a file.
        recipe: CP-AAN's settings, "default" or "paper".
        episodes: how long a method that trains does so, if not its usual number.
        checkpoint: a file that CP-AAN saves its training to, and resumes from if it exists.
        device: "auto", "cpu", "cuda" or "cuda:N".
        verbose: show progress on standard error.

    Attributes:
        classes_: the labels, sorted. Score columns follow them.
        base_classes_: the labels that had many rows in `fit`.
        class_counts_: the rows seen of each class.
        method_: the method in use, `specification_` the same with its settings, and `reason_` why.
        estimate_: accuracy on held-out rows in `fit`; None after `load`, or with one row to a class.
        backbone_: what turns images into this model's features; None if it was fitted to features.
    """

    def __init__(
        self,
        method: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
        *,
        backbone: "PathLike | Backbone | None" = None,
        recipe: str = "default",
        episodes: int | None = None,
        checkpoint: PathLike | None = None,
        device: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.random_state = random_state
        self.backbone = backbone
        self.recipe = recipe
        self.episodes = episodes
        self.checkpoint = checkpoint
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:
        """Classes with many rows become the base classes. Unreadable images are left out, with a warning."""
        choice, device = choose_method(self.method, self.recipe, self.episodes), choose_device(self.device)
        run = Run(self._seed(), self.verbose, self.checkpoint)
        dataset = _warned(
            X, read_data(X, y, backbone_named(self.backbone), self.device, self.verbose, need_labels=True)
        )
        labels, numbers = encode_labels(dataset.labelled[1])
        if len(labels) < 2:
            raise InputError(f"labels name only one class, {labels[0].item()!r}; a classifier needs two")
        data = ClassRows.group(dataset.features, numbers, len(labels))
        model, held = fit_model(choice, data, find_base_classes(data.counts), run, device)
        self._feature_names, self.backbone_ = dataset.columns, dataset.backbone
        self.estimate_ = Estimate.of(held, labels) if held else None
        return self._adopt(model, labels)

    def read(self, X: Any, y: Any = None, need_labels: bool = False) -> Dataset:
        """`X` as features, through this model's backbone if it is images."""
        check_is_fitted(self)

        def backbone() -> "Backbone":
            if self.backbone_ is None:
                raise InputError("this model was fitted to features, so it cannot take images; embed them first")
            return self.backbone_

        return read_data(X, y, backbone, self.device, self.verbose, need_labels)

    def add_classes(self, X: Any, y: Any = None) -> Self:
        """Take in new classes, or more rows of known ones, without the old data and without training."""
        dataset = _warned(X, self.read(X, y, need_labels=True))
        features, given = self._features(dataset), dataset.labelled[1]
        if (given.dtype.kind == "U") != (self._labels.dtype.kind == "U"):
            raise InputError(
                f"the model's labels are like {self._labels[0].item()!r}, but these are like {given[0].item()!r}"
            )
        labels = np.concatenate([self._labels, np.setdiff1d(given, self._labels)])
        numbers = np.argsort(labels)[np.searchsorted(encode_labels(labels)[0], given)]
        return self._adopt(self._model.grown(ClassRows.group(features, numbers, len(labels))), labels)

    def decision_function(self, X: Any) -> np.ndarray:
        """Logits [rows, classes]. With two classes, as scikit-learn has it: the second's less the first's, [rows]."""
        logits = self._map(X, lambda rows: [self._logits(rows)])[0]
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities [rows, classes], with all classes taken as equally common."""
        return self._map(X, lambda rows: [self._logits(rows).double().softmax(1)])[0]

    def predict(self, X: Any) -> np.ndarray:
        def best(rows: Tensor) -> list[Tensor]:
            scores = self._model.ranking(rows)[:, self._columns]
            # numpy's argmax is several times quicker than torch's.
            return [torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)]

        (places,) = self._map(X, best)
        return self.classes_[places]

    def predict_top(self, X: Any, k: int = 1) -> Predictions:
        """The k likeliest labels and their probabilities, without holding rows x classes."""
        check_integer("k", k, 1)

        def top(rows: Tensor) -> list[Tensor]:
            logits = self._logits(rows)
            _, places = logits.topk(min(k, logits.shape[1])) if k > 1 else logits.max(1, keepdim=True)
            return [places, logits.softmax(1).gather(1, places)]

        places, probabilities = self._map(X, top)
        return Predictions(self.classes_[places], probabilities)

    def is_known(self, X: Any) -> np.ndarray:
        """False for each row that is far from every class."""
        return self._map(X, lambda rows: [self._model.is_known(rows)])[0]

    def generate(self, label: Any, count: int) -> np.ndarray:
        """`count` synthetic feature rows of a known class, from a method that generates, such as CP-AAN."""
        check_is_fitted(self)
        check_integer("count", count, 1)
        which = torch.tensor([label == known for known in self._labels.tolist()])
        if not which.any():
            raise InputError(f"label {label!r} is not one of the model's classes")
        return self._model.generate(which, count)[0].numpy()

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is complete."""
        check_is_fitted(self)
        kept = {name: getattr(self, name) for name in ("method", "random_state", "recipe", "episodes")}
        plain = {k: v if isinstance(v, str) else int(v) if isinstance(v, Integral) else None for k, v in kept.items()}
        write_model(path, Saved(self._model, self._labels, plain, self._feature_names, self.backbone_))

    @classmethod
    def load(cls, path: PathLike, device: str = "auto") -> Self:
        target = choose_device(device)
        saved = read_model(path)
        loaded = cls(**saved.parameters, backbone=saved.backbone, device=device)
        loaded._feature_names, loaded.backbone_, loaded.estimate_ = saved.columns, saved.backbone, None
        model = replace(saved.model, method=saved.model.method.to(target))
        return loaded._adopt(model, saved.labels)

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            return int(check_random_state(self.random_state).randint(2**31))
        check_integer("random_state", self.random_state, 0, 2**32 - 1)
        return int(self.random_state)

    def _adopt(self, model: Model, labels: np.ndarray) -> Self:
        order = np.argsort(labels)
        self._model, self._labels = model, labels
        self._columns: Any = slice(None) if (np.diff(order) > 0).all() else torch.from_numpy(order)
        self.classes_, self.class_counts_ = labels[order], model.memory.counts.numpy()[order]
        self.base_classes_ = np.sort(labels[model.memory.is_base.numpy()])
        self.method_, self.reason_, self.n_features_in_ = model.name, model.reason, model.memory.means.shape[1]
        self.specification_ = spell(model.name, model.method.settings)
        return self

    def _features(self, dataset: Dataset) -> np.ndarray:
        features, width = dataset.features, self.n_features_in_
        if features.shape[1] != width:
            raise InputError(
                f"X has {features.shape[1]} features, but LowShotClassifier is expecting {width} features as input"
            )
        if dataset.backbone and self.backbone_ and dataset.backbone.identity != self.backbone_.identity:
            raise InputError("these features come from another backbone, or another image size, than the model's")
        if not (dataset.columns and self._feature_names):
            return features
        given, wanted = (list(map(plain_name, names)) for names in (dataset.columns, self._feature_names))
        if given == wanted:
            return features
        places = {name: place for place, name in enumerate(given)}
        if len(places) < width or places.keys() != set(wanted):
            raise InputError(f"the table's columns are not the model's: {listing(wanted, 5)}")
        return features[:, [places[name] for name in wanted]]

    def _logits(self, rows: Tensor) -> Tensor:
        return self._model.logits(rows)[:, self._columns]

    def _map(self, X: Any, function: Callable[[Tensor], list[Tensor]]) -> list[np.ndarray]:
        """`function`'s results for all rows, a few megabytes at a time."""
        dataset = self.read(X)
        if dataset.unreadable:  # results would no longer line up with the input
            raise InputError(f"{dataset.problems[-len(dataset.unreadable)]} ({len(dataset.unreadable)} in all)")
        features, results = self._features(dataset), list[np.ndarray]()
        step = 1 + _SCORES_AT_ONCE // max(len(self.classes_), self.n_features_in_)
        for first in range(0, len(features), step):
            parts = [part.numpy(force=True) for part in function(tensor_of(features[first : first + step]))]
            results = results or [np.empty((len(features), *part.shape[1:]), part.dtype) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[first : first + step] = part
        return results
