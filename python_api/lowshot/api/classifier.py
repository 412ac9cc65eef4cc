"""The classifier. It does not import scikit-learn, which would add a second to every command."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from lowshot.errors import MAX_SEED, InputError, check_integer
from lowshot.images.encoder import Encoder
from lowshot.io.atomic import PathLike, check_writable
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.methods.cpaan.hyperparameters import VARIANTS
from lowshot.methods.interface import Method, Run
from lowshot.methods.registry import Choice, choose_method, spell
from lowshot.model import editing, fitting
from lowshot.model.inputs import read_data
from lowshot.model.model_file import read_model, write_model
from lowshot.model.novelty import DEFAULT_ACCEPT
from lowshot.model.predicting import FitOptions, Model, Predictions
from lowshot.reports import prediction_tables
from lowshot.reports.fit_summary import FitSummary, describe_model
from lowshot.reports.prediction_tables import ClassScores
from lowshot.runtime.devices import choose_device

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone

Columns = str | Sequence[str | int] | None


def _warn_of_problems(source: object, dataset: Dataset) -> Dataset:
    """A `Dataset` that the user passes has already shown them its problems."""
    if dataset.problems and not isinstance(source, Dataset):
        warnings.warn("\n".join(dataset.problems), stacklevel=3)
    return dataset


class Classifier:
    """A classifier for data in which some classes have only a few examples. It can grow, and be corrected.

    Wherever a method takes `X`, it may be features [rows, D] as numpy, pandas or torch; images, as arrays, files or
    PIL images; the result of `embed` or `read`; or the path of an image, a folder, a list of images, or a file of
    features. A thread may predict while another changes the model, and gets the old model's answer or the new one's.

    `LowShotClassifier` is a scikit-learn estimator. `Classifier` is the same without that, and is quicker to import.

    Args:
        method: "auto"; a name from `lowshot.methods.METHODS`, which settings may follow, as in "cpaan:head=linear";
            or a subclass of `lowshot.methods.Method`.
        random_state: the seed. The same seed, data and machine give the same model.
        backbone: for images: "default", "fast", a timm name or a file.
        recipe: CP-AAN's settings, "default" or "paper".
        episodes: how long a method that trains does so, if not its usual number.
        checkpoint: a file that CP-AAN saves its training to, and resumes from if it exists.
        device: "auto", "cpu", "cuda" or "cuda:N".
        verbose: whether to show progress on standard error.
        white_level: for images of more than 8 bits, the value that stands for white, such as 4095. By default it is
            taken from the training images. "per-image" scales each image by its own values.

    Attributes:
        estimate_: how the model did on held-out rows in `fit`, and which are likeliest to be misfiled.
            It is None after `load`, or with one row to a class.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> from lowshot import LowShotClassifier
        >>> features, digits = load_digits(return_X_y=True)
        >>> model = LowShotClassifier().fit(features[digits < 3], digits[digits < 3])
        >>> model.add_classes(features[digits == 7][:5], [7] * 5).classes_.tolist()
        [0, 1, 2, 7]
        >>> model.predict(features[digits == 7][5:8]).tolist()
        [7, 7, 7]
        >>> model.rename_classes({7: 70}).remove_classes([0]).classes_.tolist()
        [1, 2, 70]
    """

    def __init__(
        self,
        method: str | type[Method] | Method = "auto",
        random_state: int | np.random.RandomState | None = 0,
        *,
        backbone: "PathLike | Backbone | None" = None,
        recipe: str = "default",
        episodes: int | None = None,
        checkpoint: PathLike | None = None,
        device: str = "auto",
        verbose: bool = False,
        white_level: float | str | None = None,
    ) -> None:
        self.method = method
        self.random_state = random_state
        self.backbone = backbone
        self.recipe = recipe
        self.episodes = episodes
        self.checkpoint = checkpoint
        self.device = device
        self.verbose = verbose
        self.white_level = white_level

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        label_column: str | int | None = None,
        ignore_columns: Columns = None,
        header: bool | None = None,
        encoding: str | None = None,
    ) -> Self:
        """Learns the classes, which may be of any sizes. Near copies within a class count once.

        Unreadable images are left out, with a warning.

        Args:
            X: the examples.
            y: their labels [rows], as text or whole numbers. It may be left out if `X` has labels.
            label_column: for a table, the column of labels, by name or by number from 0.
            ignore_columns: for a table, the columns to leave out.
            header: for a text table, whether a row names the columns.
            encoding: for a text table, its encoding, such as "cp1250", if the one that is detected is wrong.

        Returns:
            The classifier.
        """
        options = self._fit_options()
        run = Run(options.seed, self.verbose, self.checkpoint)
        dataset = self._read_afresh(X, y, True, TableOptions(label_column, ignore_columns, header, encoding=encoding))
        self._fitted, self.estimate_ = fitting.fit(
            _warn_of_problems(X, dataset), options, run, choose_device(self.device)
        )
        return self

    def read(
        self,
        X: Any,
        y: Any = None,
        need_labels: bool = False,
        *,
        label_column: str | int | None = None,
        ignore_columns: Columns = None,
        header: bool | None = None,
        encoding: str | None = None,
    ) -> Dataset:
        """Reads data once, for use as `X` in other calls. Images go through this model's backbone, even before `fit`.

        Args:
            X: the data.
            y: its labels [rows], if it has none of its own.
            need_labels: whether to refuse data without labels.
            label_column: for a table, the column of labels, by name or by number from 0.
            ignore_columns: for a table, the columns to leave out.
            header: for a text table, whether a row names the columns.
            encoding: for a text table, its encoding, such as "cp1250", if the one that is detected is wrong.

        Returns:
            Its `features` [rows, D], `labels`, `items` (each row's file name or number) and `unreadable` images.
        """
        table = TableOptions(label_column, ignore_columns, header, encoding=encoding)
        if not self.__sklearn_is_fitted__():
            return self._read_afresh(X, y, need_labels, table)
        return self._model.expects.read(X, y, self.device, self.verbose, need_labels, table)

    def summary(self, X: Any, y: Any = None) -> FitSummary:
        """Tells how `fit` went: the data, the method, its accuracy beside simple baselines, and likely mistakes.

        Args:
            X: the data that `fit` was given, which the model does not keep. Pass the result of `read` to save time.
            y: its labels [rows]. It may be left out if `X` has labels.

        Returns:
            A summary to print. Its `write_report(path)` writes an HTML page, with pictures of the mistakes.
        """
        model = self._model
        if self.estimate_ is None and model.memory.counts.max() > 1:
            raise InputError("a loaded model has no estimate to summarise; `describe` gives its method and classes")
        return FitSummary(self.read(X, y, need_labels=True), model, self.estimate_)

    def describe(self) -> dict[str, Any]:
        """Returns the model's method, input and classes, and how many rows it keeps, in types that JSON can hold."""
        return describe_model(self._model)

    def add_classes(self, X: Any, y: Any = None) -> Self:
        """Takes in new classes, or more rows of known ones. The old data is not needed.

        The result is as good as a fit to all the rows. A row or image that its class already has counts once.

        Args:
            X: the new examples. For a table that needs options, pass the result of `read`.
            y: their labels [rows]. It may be left out if `X` has labels.

        Returns:
            The classifier.
        """
        self._model.method_for("grow")
        dataset = _warn_of_problems(X, self.read(X, y, need_labels=True))
        return self._change(lambda model: editing.add(model, dataset, self.verbose))

    def add_unlabelled(self, X: Any) -> Self:
        """Learns from rows whose classes are not known, which helps classes that have few examples.

        The rows may be uneven among the classes, and may include strangers. Guesses about them never count as labels.
        `unlabelled_effect_` says what they changed.

        Args:
            X: the rows. Any labels that they have are not used.

        Returns:
            The classifier.
        """
        dataset = _warn_of_problems(X, self.read(X))
        return self._change(lambda model: editing.add_unlabelled(model, dataset))

    def remove_unlabelled(self) -> Self:
        """Forgets all that `add_unlabelled` has added.

        Returns:
            The classifier.
        """
        return self._change(editing.remove_unlabelled)

    def remove_classes(self, labels: Any, *, from_text: bool = False) -> Self:
        """Removes classes, with all that the model has learned from them.

        A method that trains, such as CP-AAN, trains again if a base class goes.

        Args:
            labels: a list of them, or just one.
            from_text: whether they were typed as text, so that "7" may stand for the label 7.

        Returns:
            The classifier.
        """
        labels = [labels] if np.isscalar(labels) else list(labels)
        return self._change(lambda model: editing.remove_classes(model, labels, from_text, self.verbose))

    def rename_classes(self, names: Mapping[Any, Any], *, from_text: bool = False) -> Self:
        """Renames classes, all at once. Renaming a class onto another merges the two.

        Args:
            names: from old labels to new ones.
            from_text: as for `remove_classes`.

        Returns:
            The classifier.
        """
        return self._change(lambda model: editing.rename_classes(model, names, from_text, self.verbose))

    def remove_examples(self, X: Any) -> Self:
        """Removes single examples, under whatever label the model has them. A class that is left empty goes too.

        Args:
            X: the same rows, or the same images, as were given before.

        Returns:
            The classifier.
        """
        dataset = _warn_of_problems(X, self.read(X))
        return self._change(lambda model: editing.remove_examples(model, dataset, self.verbose))

    def predict(self, X: Any) -> np.ndarray:
        """Classifies rows. No row's result depends on the others, unless a model of 8-bit images is given deep ones.

        Args:
            X: the rows. An unreadable image is an error, since results would not line up.

        Returns:
            Labels [rows].
        """
        return self._model.predict(self._queries(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Gives each class's probability, with all classes taken as equally common.

        Args:
            X: the rows.

        Returns:
            [rows, classes], in the order of `classes_`.
        """
        return self._model.probabilities(self._queries(X))

    def decision_function(self, X: Any) -> np.ndarray:
        """Gives the logits.

        Args:
            X: the rows.

        Returns:
            [rows, classes]. With two classes, as scikit-learn has it, [rows]: the second's less the first's.
        """
        logits = self._model.logits(self._queries(X))
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict_top(self, X: Any, k: int = 1) -> Predictions:
        """Gives the likeliest classes, without holding rows x classes.

        Args:
            X: the rows.
            k: how many classes to give for each.

        Returns:
            `labels` and `probabilities`, each [rows, k], the likeliest first.
        """
        return self._model.predict_top(self._queries(X), k)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Measures accuracy. Unreadable images are left out, with a warning.

        Args:
            X: the rows.
            y: their labels [rows]. It may be left out if `X` has labels.
            sample_weight: [rows], what each counts for.

        Returns:
            The share of rows that are predicted rightly, from 0 to 1.
        """
        model = self._model
        dataset = _warn_of_problems(X, self.read(X, y, need_labels=True))
        return float(np.average(model.predict(dataset) == model.labels_of(dataset), weights=sample_weight))

    def score_by_class(self, X: Any, y: Any = None) -> ClassScores:
        """Measures each class's accuracy. Unreadable images are left out, with a warning.

        Args:
            X: the rows.
            y: their labels [rows]. It may be left out if `X` has labels.

        Returns:
            `labels`, `right` and `counts`, each [classes], `accuracy` and `balanced_accuracy`. It prints as a table.
        """
        return prediction_tables.score_by_class(self._model, _warn_of_problems(X, self.read(X, y, need_labels=True)))

    def write_predictions(
        self, X: Any, path: PathLike | None = None, top: int = 1, accept: float | None = None
    ) -> None:
        """Writes a CSV of each item's label and probability. An unreadable image gets a row with no label.

        Args:
            X: the rows.
            path: the file, or None to print it.
            top: how many labels to give for each item.
            accept: if given, as for `is_known`. A stranger's label is then "unknown", and a last column has novelty.
        """
        model = self._model
        if accept is not None:
            prediction_tables.check_can_say_unknown(model, accept)
        prediction_tables.write_predictions(model, self._read_for_output(X, path), path, top, accept)

    def write_suggestions(self, X: Any, path: PathLike | None = None, count: int = 10) -> int:
        """Writes what `suggest` chooses as a CSV. Once its empty column of labels is filled in, `add_classes` takes it.

        Args:
            X: unlabelled rows. Only images can go back in by their names.
            path: the file, or None to print it.
            count: how many to choose, up to 5000.

        Returns:
            How many were chosen.
        """
        return prediction_tables.write_suggestions(self._model, self._read_for_output(X, path), path, count)

    def novelty(self, X: Any) -> np.ndarray:
        """Scores how unlike every class each row is.

        Args:
            X: the rows.

        Returns:
            [rows], from 0 to 1: the share of known classes' rows that are expected to look more familiar.
        """
        return self._model.novelty(self._queries(X))

    def is_known(self, X: Any, accept: float = DEFAULT_ACCEPT) -> np.ndarray:
        """Tells rows of the model's classes from strangers. It is `novelty(X) <= accept`.

        Args:
            X: the rows.
            accept: the share of known classes' rows to let through. A higher one lets more strangers through too.

        Returns:
            bool [rows].
        """
        return self._model.is_known(self._queries(X), accept)

    def suggest(self, X: Any, count: int = 10) -> np.ndarray:
        """Chooses the rows that are most worth labelling: typical ones, of which the model knows little.

        Args:
            X: unlabelled rows.
            count: how many to choose, up to 5000.

        Returns:
            Row numbers of `X`, the most useful first. Rows that the model has already, and repeats, are not among them.
        """
        return self._model.suggest(self._queries(X), count)

    def generate(self, label: Any, count: int) -> np.ndarray:
        """Makes synthetic features, with a method that generates, such as CP-AAN.

        Args:
            label: their class.
            count: how many rows to make.

        Returns:
            [count, D].
        """
        return self._model.generate(label, count)

    def save(self, path: PathLike, prediction_only: bool = False) -> None:
        """Writes one safetensors file. An existing file is replaced only once the new one is complete.

        Args:
            path: the file.
            prediction_only: whether to write an export, which holds at most three vectors for each class and cannot
                be changed. A method that needs more than that in order to predict is refused.
        """
        write_model(path, editing.export(self._model) if prediction_only else self._model)

    @classmethod
    def load(cls, path: PathLike, device: str = "auto", verbose: bool = False) -> Self:
        """Reads a file that `save` or a command wrote. Nothing in it is executed.

        Args:
            path: the file.
            device: "auto", "cpu", "cuda" or "cuda:N".
            verbose: whether its calls show progress on standard error.

        Returns:
            A fitted classifier.
        """
        model = read_model(path, choose_device(device))
        loaded = cls(**model.options.parameters, backbone=model.expects.backbone, device=device, verbose=verbose)
        loaded._fitted = model
        loaded.estimate_ = None
        return loaded

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted. The columns of scores follow them."""
        return self._model.classes

    @property
    def class_counts_(self) -> np.ndarray:
        """The number of labelled rows of each class."""
        return self._model.class_counts

    @property
    def base_classes_(self) -> np.ndarray:
        """The labels of the classes that had many rows when the method was last fitted."""
        model = self._model
        return model.classes[model.is_base]

    @property
    def takes_unlabelled(self) -> bool:
        """Whether the method can learn from unlabelled rows. It may be asked before `fit`."""
        choice = self._choice()
        return choice.name == "auto" or choice.method_class.means_suffice

    @property
    def keeps_checkpoints(self) -> bool:
        """Whether the method saves its training to `checkpoint`. It may be asked before `fit`."""
        return self._choice().name in VARIANTS

    @property
    def near_copies_(self) -> int:
        """How many labelled rows are near copies of others in their class, and so do not count."""
        return self._model.near_copy_count

    @property
    def unlabelled_effect_(self) -> str:
        """What the unlabelled rows changed, in words. It is empty if there are none."""
        return self._model.unlabelled_effect

    @property
    def method_(self) -> str:
        """The name of the method in use."""
        return self._model.chosen.name

    @property
    def specification_(self) -> str:
        """The method with its settings, as it could be given for `method`."""
        return self._model.specification

    @property
    def reason_(self) -> str:
        """Why that method was chosen."""
        return self._model.reason

    @property
    def backbone_(self) -> "Backbone | None":
        """What turns images into this model's features, or None if it takes only features."""
        return self._model.expects.backbone

    @property
    def n_features_in_(self) -> int:
        """The number of features, D."""
        return self._model.expects.width

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features [D]. It exists only if they came from a table with named columns."""
        columns = self._model.expects.columns
        if columns is None:
            raise AttributeError("this classifier was fitted to features without names")
        return np.array(columns, dtype=object)

    @property
    def _model(self) -> Model:
        if not self.__sklearn_is_fitted__():
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("this classifier is not fitted yet; call `fit` or `load` first")
        return self._fitted

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            return int((self.random_state or np.random).randint(2**31))
        check_integer("random_state", self.random_state, 0, MAX_SEED)
        return int(self.random_state)

    def _choice(self) -> Choice:
        return choose_method(self.method, self.recipe, self.episodes)

    def _fit_options(self) -> FitOptions:
        choice = self._choice()
        seed = self._seed()
        parameters = {
            "method": self.method if isinstance(self.method, str) else spell(choice.name, choice.settings),
            "random_state": seed if isinstance(self.random_state, Integral) else None,
            "recipe": self.recipe,
            "episodes": None if self.episodes is None else int(self.episodes),
        }
        return FitOptions(choice, seed, parameters)

    def _read_afresh(self, X: Any, y: Any, need_labels: bool, table: TableOptions) -> Dataset:
        """Reads data for a new model. A mistake in the settings should not wait for the images to be embedded."""
        self._choice()
        choose_device(self.device)
        encoder = Encoder(self.backbone, self.white_level)
        return read_data(X, y, encoder, self.device, self.verbose, need_labels, table)

    def _read_for_output(self, X: Any, path: PathLike | None) -> Dataset:
        dataset = _warn_of_problems(X, self.read(X))
        if path:
            check_writable(path, dataset)
        return dataset

    def _queries(self, X: Any) -> Dataset:
        dataset = self.read(X)
        if dataset.unreadable:
            first_problem = dataset.problems[-len(dataset.unreadable)]
            raise InputError(f"{first_problem} ({len(dataset.unreadable)} in all)")
        if dataset.notes and dataset.images is not None and not isinstance(X, Dataset):
            warnings.warn("\n".join(dataset.notes), stacklevel=3)
        return dataset

    def _change(self, edit: Callable[[Model], Model]) -> Self:
        # Changes from two threads take turns, so that neither is lost.
        with self.__dict__.setdefault("_lock", threading.Lock()):
            self._fitted = edit(self._model)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds its tensors on the CPU, so that it loads on a machine with no GPU."""
        state = {name: value for name, value in vars(self).items() if name != "_lock"}
        if "_fitted" in state:
            state["_fitted"] = state["_fitted"].to(torch.device("cpu"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_fitted" not in state:
            return
        try:
            device = choose_device(self.device)
        except InputError:  # It was fitted on a GPU that this machine lacks.
            self.device = "auto"
            device = choose_device(self.device)
        self._fitted = self._fitted.to(device)
