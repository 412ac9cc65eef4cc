"""The model file.

Version 2 added the training data, the features' origin, and thresholds for any share of known rows.
"""

from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory
from lowshot.errors import about
from lowshot.io.atomic import PathLike
from lowshot.io.tensor_file import TensorFormat, assembling, under
from lowshot.methods.interface import Method
from lowshot.methods.registry import Choice, choose_method, find_method
from lowshot.model.calibration import Calibration
from lowshot.model.examples import Examples
from lowshot.model.fitted import Model
from lowshot.model.growth import TrainingData
from lowshot.model.inputs import ExpectedInput
from lowshot.model.named import NamedModel
from lowshot.model.novelty import DEFAULT_ACCEPT, Thresholds
from lowshot.runtime.torch_state import standard_torch_state

if TYPE_CHECKING:
    from lowshot.images.backbone import Backbone

MODEL_FILE = TensorFormat("model", 2)

Description = dict[str, Any]
Tensors = dict[str, Tensor]


def _fields_of(record: Any, prefix: str) -> Tensors:
    return {prefix + field.name: getattr(record, field.name) for field in fields(record)}


def _for_prediction(named: NamedModel) -> NamedModel:
    memory = named.model.memory
    no_examples = memory.examples.first(0)
    model = replace(named.model, memory=memory.with_examples(no_examples))
    return replace(named, model=model, training=None, prediction_only=True)


@standard_torch_state()
def write_model(path: PathLike, named: NamedModel, prediction_only: bool = False) -> None:
    """Writes a model, with its training data unless it is for prediction only."""
    named = _for_prediction(named) if prediction_only else named
    model = named.model
    training = named.training
    backbone = named.expects.backbone
    description = {
        "method": model.name,
        "reason": model.reason,
        "settings": model.method.settings,
        "calibration": asdict(model.calibration),
        "thresholds": asdict(model.thresholds),
        "labels": named.labels.tolist(),
        "label_type": "str" if named.labels.dtype.kind == "U" else named.labels.dtype.name,
        "parameters": named.parameters,
        "columns": named.expects.columns,
        "origin": named.expects.origin,
        "backbone": backbone and backbone.description,
        "prediction_only": named.prediction_only,
        "training": training and {"is_auto": training.choice.name == "auto", "seed": training.seed},
    }
    tensors = _fields_of(model.memory, "memory.") | model.method.state_dict(prefix="method.")
    if backbone:
        tensors |= {f"backbone.{name}": weight for name, weight in backbone.weights.items()}
    if training:
        tensors |= _fields_of(training.examples, "examples.")
        tensors |= {"training.fitted_counts": training.fitted_counts, "training.pile": training.pile}
    MODEL_FILE.write(path, description, tensors)


def _migrate_version_1(description: Description, tensors: Tensors) -> None:
    """Its one threshold for each size of class becomes that of the default level."""
    calibration = description["calibration"]
    for_typical_class, for_one_row = calibration.pop("thresholds")
    description["thresholds"] = {
        "sizes": [1, calibration.pop("typical_rows")],
        "levels": [DEFAULT_ACCEPT],
        "table": [[for_one_row], [for_typical_class]],
    }
    description |= {"origin": None, "prediction_only": False, "training": None}
    if "method.space.basis" in tensors:
        tensors |= {"method.space.span": torch.empty(0), "method.space.outside_scale": torch.ones(())}


def _method(choice: Choice, dimensions: int, tensors: Tensors) -> Method:
    # On the meta device, settings that promise huge networks cost nothing before they are found out.
    with torch.device("meta"):
        method = choice.build(dimensions)
    for name, _ in list(method.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(method.get_submodule(owner), attribute, tensors[name])
    method.load_state_dict(tensors, assign=True)
    return method


def _training(description: Description, tensors: Tensors, choice: Choice, model: Model) -> TrainingData | None:
    if description["training"] is None:
        return None
    examples = Examples(**under("examples.", tensors))
    counts = model.memory.counts
    if not torch.equal(examples.classes.bincount(minlength=len(counts)), counts):
        raise ValueError("the examples are not those of the classes")
    return TrainingData(
        choice=choose_method("auto") if description["training"]["is_auto"] else choice,
        seed=int(description["training"]["seed"]),
        examples=examples,
        **under("training.", tensors),
    )


def _backbone(description: Description | None, tensors: Tensors) -> "Backbone | None":
    if description is None:
        return None
    from lowshot.images.backbone import Backbone

    return Backbone.restore(description, under("backbone.", tensors))


@standard_torch_state()
def read_model(path: PathLike, device: torch.device) -> NamedModel:
    """Reads a model of any version, and puts it on a device."""
    description, tensors = MODEL_FILE.read(path)
    with assembling(path):
        with about(path):
            find_method(description["method"])
        if "thresholds" not in description:
            _migrate_version_1(description, tensors)
        choice = Choice(description["method"], description["settings"])
        memory = ClassMemory(**under("memory.", tensors))
        dimensions = memory.means.shape[1]
        model = Model(
            name=choice.name,
            reason=description["reason"],
            method=_method(choice, dimensions, under("method.", tensors)),
            memory=memory,
            calibration=Calibration(**description["calibration"]),
            thresholds=Thresholds(**description["thresholds"]),
        )
        labels = np.array(description["labels"], dtype=description["label_type"])
        if model.logits(memory.means[:1]).shape != (1, len(labels)) or len(memory.counts) != len(labels):
            raise ValueError("class counts differ")
        backbone = _backbone(description["backbone"], tensors)
        origin = description["origin"] or (backbone.origin if backbone else None)
        named = NamedModel(
            model=model,
            labels=labels,
            expects=ExpectedInput(dimensions, description["columns"], origin, backbone),
            parameters=dict(description["parameters"]),
            training=_training(description, tensors, choice, model),
            prediction_only=bool(description["prediction_only"]),
        )
    return named.to(device)
