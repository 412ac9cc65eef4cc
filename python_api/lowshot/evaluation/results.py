"""The accuracies that an evaluation measured, with their intervals and exports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lowshot.errors import InputError, check_choice
from lowshot.evaluation import result_tables
from lowshot.evaluation.intervals import Interval, conventional_estimate, estimate

JSON_VERSION = 2

Accuracies = dict[str, dict[int, dict[str, np.ndarray]]]  # By method, shots and metric; from 0 to 1.


class Draw(NamedTuple):
    """The classes, shots and queries of one episode or trial. An item is a file's name, or a row's number from 0.

    Attributes:
        classes: the labels.
        support: for each class, the items given as its shots. A trial's base classes have none.
        queries: for each class, the items that were classified.
    """

    classes: list[Any]
    support: list[list[Any]]
    queries: list[list[Any]]


def _json_number(value: float) -> float | None:
    """The value, or None for NaN, which JSON lacks."""
    return None if math.isnan(value) else value


@dataclass(repr=False)
class Results:
    """The accuracy of each method at each number of shots. `print(results)` shows it as `lowshot evaluate` does.

    Attributes:
        protocol: how the evaluation was run: its name, classes, seed, and numbers of trials or episodes.
        per_class: `per_class[method][shots][metric]` is each class's accuracy, from 0 to 1.
        per_episode: the same for each episode or trial.
        notes: sentences on what was chosen or left out.
        kept_draws: what `draws` gives, by shots.
        top5: whether tables show top-5 accuracy by default, in place of top-1.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> from lowshot import evaluate
        >>> x, y = load_digits(return_X_y=True)
        >>> results = evaluate(x, y, ["prototypes"], base_classes=[], ways=5, tasks=200)
        >>> results.episodes("prototypes", 5).shape
        (200,)
        >>> over_episodes = results.accuracy("prototypes", 5, interval="episodes")
        >>> over_episodes.mean > 85, over_episodes.margin < results.accuracy("prototypes", 5).margin
        (True, True)
        >>> results.to_markdown().splitlines()[0]
        '| method | 1-shot ± episodes | ± classes | 5-shot ± episodes | ± classes |'
    """

    protocol: dict[str, Any]
    per_class: Accuracies = field(default_factory=dict)
    per_episode: Accuracies = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kept_draws: dict[int, list[Draw]] = field(default_factory=dict)
    top5: bool = False

    def record(
        self, method: str, shots: int, per_class: dict[str, np.ndarray], per_episode: dict[str, np.ndarray]
    ) -> None:
        """Add one method's accuracy at one number of shots.

        Args:
            method: its name.
            shots: the number of shots.
            per_class: for each metric, each class's accuracy from 0 to 1.
            per_episode: the same for each episode or trial.
        """
        self.per_class.setdefault(method, {})[shots] = per_class
        self.per_episode.setdefault(method, {})[shots] = per_episode

    @property
    def methods(self) -> list[str]:
        """The methods' names, in the order given."""
        return list(self.per_class)

    @property
    def reference(self) -> str:
        """The first method, from which gains are measured."""
        return self.methods[0]

    @property
    def shots(self) -> list[int]:
        """The numbers of shots, in rising order."""
        return list(self.per_class[self.reference])

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that were measured."""
        return list(self.per_class[self.reference][self.shots[0]])

    @property
    def is_episodic(self) -> bool:
        """Whether the protocol is N-way episodes, and not trials of all novel classes at once."""
        return self.protocol["name"] == "episodes"

    @property
    def main_metrics(self) -> list[str]:
        """The metrics that tables show by default. The first is the default of `accuracy`, `gain` and `episodes`."""
        if self.is_episodic:
            return ["accuracy"]
        return ["novel top-5", "all top-5"] if self.top5 else ["novel top-1", "all top-1"]

    @property
    def draw_name(self) -> str:
        """What the protocol repeats: "episodes" or "trials"."""
        return "episodes" if self.is_episodic else "trials"

    @property
    def summary(self) -> str:
        """A sentence on the classes and the protocol."""
        protocol = self.protocol
        text = f"{protocol['base_classes']} base and {len(protocol['novel_classes'])} novel classes, "
        if self.is_episodic:
            text += f"{protocol['tasks']} {protocol['ways']}-way episodes with {protocol['queries']} queries a class."
        else:
            text += "1 trial." if protocol["trials"] == 1 else f"{protocol['trials']} trials."
        if protocol["training_classes"] != protocol["base_classes"]:
            text += f" Methods trained on {protocol['training_classes']} base classes."
        return text

    @property
    def legend(self) -> str:
        """A sentence that names the tables' intervals."""
        if self.is_episodic:
            return "Percent, with 95% intervals over episodes, as papers give them, and over classes."
        return "Percent, with 95% intervals over classes."

    def _accuracies(self, method: str, shots: int, metric: str | None, interval: str) -> np.ndarray:
        """The accuracy, from 0 to 1, of each class, episode or trial, whichever `interval` names."""
        check_choice("method", method, self.methods)
        if shots not in self.shots:
            raise InputError(f"shots must be one of {', '.join(map(str, self.shots))}; got {shots!r}")
        metric = metric or self.main_metrics[0]
        check_choice("metric", metric, self.metrics)
        check_choice("interval", interval, ["classes", self.draw_name])
        return (self.per_class if interval == "classes" else self.per_episode)[method][shots][metric]

    def accuracy(self, method: str, shots: int, metric: str | None = None, *, interval: str = "classes") -> Interval:
        """A method's accuracy.

        Args:
            method: one of `methods`.
            shots: one of `shots`.
            metric: one of `metrics`; by default, the first of `main_metrics`.
            interval: what the 95% interval is over: "classes", or the protocol's "episodes" or "trials".

        Returns:
            The `mean` and its `margin`, in percent.
        """
        values = self._accuracies(method, shots, metric, interval)
        return conventional_estimate(values) if interval == "episodes" else estimate(values)

    def gain(
        self, method: str, shots: int, metric: str | None = None, over: str | None = None, *, interval: str = "classes"
    ) -> Interval:
        """The paired difference from another method, which saw the same shots and queries.

        Args:
            method: one of `methods`.
            shots: one of `shots`.
            metric: one of `metrics`; by default, the first of `main_metrics`.
            over: the other method; by default, `reference`.
            interval: what the 95% interval is over: "classes", or the protocol's "episodes" or "trials".

        Returns:
            The `mean` and its `margin`, in percentage points.
        """
        others = self._accuracies(over or self.reference, shots, metric, interval)
        gains = self._accuracies(method, shots, metric, interval) - others
        return conventional_estimate(gains) if interval == "episodes" else estimate(gains)

    def episodes(self, method: str, shots: int, metric: str | None = None) -> np.ndarray:
        """Each episode's accuracy, or each trial's. All methods have the same ones, in the same order.

        Args:
            method: one of `methods`.
            shots: one of `shots`.
            metric: one of `metrics`; by default, the first of `main_metrics`.

        Returns:
            Percent, [episodes] or [trials].
        """
        return 100 * self._accuracies(method, shots, metric, self.draw_name)

    def draws(self, shots: int) -> list[Draw]:
        """Each episode's or trial's classes and items, if `evaluate` was given `keep_draws=True`.

        Args:
            shots: one of `shots`.

        Returns:
            A `Draw` for each, in the order of `episodes`.
        """
        if shots not in self.kept_draws:
            raise InputError(f"no {shots}-shot {self.draw_name} were kept; evaluate those shots with keep_draws=True")
        return self.kept_draws[shots]

    def records(self) -> list[dict[str, Any]]:
        """Every figure, in a form that `pandas.DataFrame` takes.

        Returns:
            A dict for each method, number of shots and metric. `margin` and `gain_margin` are over classes, and
            `episode_margin` and `episode_gain_margin` over episodes or trials. A missing figure is None.
        """
        return [
            self._record_of(method, shots, metric)
            for method in self.methods
            for shots in self.shots
            for metric in self.metrics
        ]

    def _record_of(self, method: str, shots: int, metric: str) -> dict[str, Any]:
        accuracy = self.accuracy(method, shots, metric)
        gain = self.gain(method, shots, metric)
        return {
            "method": method,
            "shots": shots,
            "metric": metric,
            "accuracy": _json_number(accuracy.mean),
            "margin": accuracy.margin,
            "episode_margin": self.accuracy(method, shots, metric, interval=self.draw_name).margin,
            "gain": _json_number(gain.mean),
            "gain_margin": gain.margin,
            "episode_gain_margin": self.gain(method, shots, metric, interval=self.draw_name).margin,
        }

    def to_json(self) -> dict[str, Any]:
        """What `--json` writes.

        Returns:
            A dict of `format`, `protocol`, `reference`, `notes` and `results`. The last is `records`, each with its
            `episodes`. `draws` has each kept `Draw`, with its shots.
        """
        records = self.records()
        for record in records:
            percents = self.episodes(record["method"], record["shots"], record["metric"])
            record["episodes"] = [_json_number(percent) for percent in percents.tolist()]
        return {
            "format": JSON_VERSION,
            "protocol": self.protocol,
            "reference": self.reference,
            "notes": self.notes,
            "results": records,
            "draws": [{"shots": shots, **draw._asdict()} for shots, draws in self.kept_draws.items() for draw in draws],
        }

    def to_markdown(self, metrics: Sequence[str] | None = None) -> str:
        """A table with a row for each method, and a column for each metric and number of shots.

        Args:
            metrics: some of `metrics`; by default, `main_metrics`.

        Returns:
            The table, and a paragraph that names the protocol and the intervals.
        """
        return result_tables.markdown(self, metrics or self.main_metrics)

    def to_latex(self, metrics: Sequence[str] | None = None) -> str:
        """The table of `to_markdown`, for LaTeX.

        Args:
            metrics: some of `metrics`; by default, `main_metrics`.

        Returns:
            A `table` environment with its caption. It needs no package.
        """
        return result_tables.latex(self, metrics or self.main_metrics)

    def to_csv(self) -> str:
        """`records` as CSV text, unrounded."""
        return result_tables.comma_separated(self)

    def __repr__(self) -> str:
        return result_tables.plain_text(self)
