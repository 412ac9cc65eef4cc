"""The model file."""

from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory
from lowshot.errors import InputError
from lowshot.io.atomic import PathLike
from lowshot.io.tensor_file import TensorFormat, assembling, under
from lowshot.methods.registry import METHODS, build_method
from lowshot.model.calibration import Calibration
from lowshot.model.fitted import Model

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone

MODEL_FILE = TensorFormat("model", 1)


@dataclass(frozen=True)
class Saved:
    model: Model
    labels: np.ndarray  # in the model's order
    parameters: dict[str, Any]  # the classifier's
    columns: list[str] | None
    backbone: "Backbone | None"


def write_model(path: PathLike, saved: Saved) -> None:
    model, labels, backbone = saved.model, saved.labels, saved.backbone
    description = {
        "method": model.name,
        "reason": model.reason,
        "settings": model.method.settings,
        "calibration": asdict(model.calibration),
        "labels": labels.tolist(),
        "label_type": "str" if labels.dtype.kind == "U" else labels.dtype.name,
        "parameters": saved.parameters,
        "columns": saved.columns,
        "backbone": backbone and backbone.description,
    }
    tensors = {f"memory.{field.name}": getattr(model.memory, field.name) for field in fields(ClassMemory)}
    tensors |= {f"backbone.{name}": value for name, value in (backbone.weights if backbone else {}).items()}
    MODEL_FILE.write(path, description, tensors | model.method.state_dict(prefix="method."))


def _model(description: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    memory = ClassMemory(*(tensors[f"memory.{field.name}"] for field in fields(ClassMemory)))
    # On the meta device, settings that promise huge networks cost nothing before they are found out.
    with torch.device("meta"):
        method = build_method(description["method"], memory.means.shape[1], description["settings"])
    for name, _ in list(method.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(method.get_submodule(owner), attribute, tensors[f"method.{name}"])
    method.load_state_dict(under("method.", tensors), assign=True)
    return Model(
        description["method"], description["reason"], method, memory, Calibration(**description["calibration"])
    )


def _backbone(description: dict[str, Any] | None, tensors: dict[str, Tensor]) -> "Backbone | None":
    if description is None:
        return None
    from lowshot.images.backbone import Backbone

    return Backbone.restore(description, under("backbone.", tensors))


def read_model(path: PathLike) -> Saved:
    description, tensors = MODEL_FILE.read(path)
    if description.get("method") not in METHODS:
        raise InputError(
            f"{path}: uses method {description.get('method')!r}, which this lowshot lacks; upgrade lowshot"
        )
    with assembling(path):
        model, labels = _model(description, tensors), np.array(description["labels"], dtype=description["label_type"])
        if model.logits(model.memory.means[:1]).shape != (1, len(labels)) or len(model.memory.counts) != len(labels):
            raise ValueError("class counts differ")
        backbone = _backbone(description["backbone"], tensors)
        return Saved(model, labels, dict(description["parameters"]), description["columns"], backbone)
