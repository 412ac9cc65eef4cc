"""A fitted model, how it grows, and its file."""

from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowshot.augmenting import Augmenting
from lowshot.calibration import Calibration
from lowshot.data.atomic import PathLike
from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.data.tensor_file import TensorFormat
from lowshot.errors import InputError
from lowshot.method import Method
from lowshot.methods import METHODS, build_method

MODEL_FILE = TensorFormat("model", 1)


@dataclass(frozen=True)
class Model:
    """Works on class numbers in order of arrival. `LowShotClassifier` adds names and checks."""

    name: str
    reason: str
    method: Method
    memory: ClassMemory
    calibration: Calibration

    @torch.no_grad()
    def grown(self, new: ClassRows) -> "Model":
        """A model that has these rows too. This one is unchanged, even if that fails."""
        self.method.check_class_count(len(new))
        memory = self.memory.grown(self.method.prepared(new), self.method.examples_per_class(self.memory))
        method = self.method.copy()
        method.update(memory, new.counts > 0)
        return replace(self, method=method, memory=memory)

    @cached_property
    def _line(self) -> Tensor:
        return self.calibration.line(self.memory).to(self.method.device)

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        scores = self.method(features.to(self.method.device, torch.float32))
        return torch.addcmul(self._line[1], scores, self._line[0], out=scores)

    @torch.no_grad()
    def generate(self, which: Tensor, count: int) -> Tensor:
        """Synthetic features [classes under the mask, count, D]."""
        if not isinstance(self.method, Augmenting):
            raise InputError(f"method {self.name!r} does not generate features; 'cpaan' does")
        points = torch.stack(list(self.method.generate(self.memory, which, count)))
        return self.method.features(points.flatten(0, 1)).view_as(points).cpu()


def write_model(path: PathLike, model: Model, labels: np.ndarray, parameters: dict[str, Any]) -> None:
    description = {
        "method": model.name,
        "reason": model.reason,
        "settings": model.method.settings,
        "calibration": asdict(model.calibration),
        "labels": labels.tolist(),
        "label_type": "str" if labels.dtype.kind == "U" else labels.dtype.name,
        "parameters": parameters,
    }
    tensors = {f"memory.{field.name}": getattr(model.memory, field.name) for field in fields(ClassMemory)}
    MODEL_FILE.write(path, description, tensors | model.method.state_dict(prefix="method."))


def read_model(path: PathLike) -> tuple[Model, np.ndarray, dict[str, Any]]:
    description, tensors = MODEL_FILE.read(path)
    if description.get("method") not in METHODS:
        raise InputError(
            f"{path}: uses method {description.get('method')!r}, which this lowshot lacks; upgrade lowshot"
        )
    try:
        memory = ClassMemory(*(tensors[f"memory.{field.name}"] for field in fields(ClassMemory)))
        # On the meta device, settings that promise huge networks cost nothing before they are found out.
        with torch.device("meta"):
            method = build_method(description["method"], memory.means.shape[1], description["settings"])
        for name, _ in list(method.named_buffers()):
            owner, _, attribute = name.rpartition(".")
            setattr(method.get_submodule(owner), attribute, tensors[f"method.{name}"])
        method.load_state_dict({name: tensors[f"method.{name}"] for name in method.state_dict()}, assign=True)
        calibration = Calibration(**description["calibration"])
        model = Model(description["method"], description["reason"], method, memory, calibration)
        labels = np.array(description["labels"], dtype=description["label_type"])
        if model.logits(memory.means[:1]).shape != (1, len(labels)) or len(memory.counts) != len(labels):
            raise ValueError("class counts differ")
        return model, labels, dict(description["parameters"])
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path}: is damaged (its parts do not fit together)") from error
