"""What an evaluation found."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowshot.evaluation.intervals import Estimate, estimate


@dataclass
class Results:
    """`per_class[method][shots][metric]` is each class's accuracy. The first method is the reference."""

    protocol: dict[str, Any]
    per_class: dict[str, dict[int, dict[str, np.ndarray]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def reference(self) -> str:
        return next(iter(self.per_class))

    @property
    def shots(self) -> list[int]:
        return list(self.per_class[self.reference])

    @property
    def metrics(self) -> list[str]:
        return list(self.per_class[self.reference][self.shots[0]])

    @property
    def main_metrics(self) -> list[str]:
        return [metric for metric in self.metrics if metric in ("accuracy", "novel top-1", "all top-1")]

    @property
    def summary(self) -> str:
        protocol = self.protocol
        draws = (
            "{trials} trials" if "trials" in protocol else "{tasks} {ways}-way episodes with {queries} queries a class"
        )
        classes = f"{protocol['base_classes']} base and {len(protocol['novel_classes'])} novel classes"
        return f"{classes}, {draws.format(**protocol)}."

    @property
    def legend(self) -> str:
        return f"Percent, with 95% intervals over classes. Gain is the paired difference from {self.reference}."

    def accuracy(self, method: str, shots: int, metric: str) -> Estimate:
        return estimate(self.per_class[method][shots][metric])

    def gain(self, method: str, shots: int, metric: str, over: str | None = None) -> Estimate:
        """The paired difference from another method, which saw the same shots and queries."""
        return estimate(self.per_class[method][shots][metric] - self.per_class[over or self.reference][shots][metric])

    def to_json(self) -> dict[str, Any]:
        rows = [
            {"method": method, "shots": shots, "metric": metric}
            | dict(zip(("accuracy", "margin"), self.accuracy(method, shots, metric), strict=True))
            | dict(zip(("gain", "gain_margin"), self.gain(method, shots, metric), strict=True))
            for method, by_shots in self.per_class.items()
            for shots, metrics in by_shots.items()
            for metric in metrics
        ]
        return {
            "format": 1,
            "protocol": self.protocol,
            "reference": self.reference,
            "notes": self.notes,
            "results": rows,
        }
