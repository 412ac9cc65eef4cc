"""Writes a model to a file, and reads it back."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory
from lowshot.errors import about
from lowshot.images.backbone import Backbone
from lowshot.io.atomic import PathLike
from lowshot.io.tensor_file import TensorFormat, assembling, under
from lowshot.methods.interface import Method
from lowshot.methods.registry import Choice, choose_method, find_method
from lowshot.model import old_formats
from lowshot.model.calibration import Calibration
from lowshot.model.examples import Examples
from lowshot.model.head import Head
from lowshot.model.inputs import ExpectedInput
from lowshot.model.novelty import Thresholds
from lowshot.model.predicting import FitOptions, Model
from lowshot.runtime.torch_state import standard_torch_state

MODEL_FILE = TensorFormat("model", 3)

Description = dict[str, Any]
Tensors = dict[str, Tensor]


@standard_torch_state()
def write_model(path: PathLike, model: Model) -> None:
    """Writes a model to one file. An existing file is replaced only once the new one is complete."""
    backbone = model.expects.backbone
    description = {
        "method": model.chosen.name,
        "settings": model.chosen.settings,
        "reason": model.reason,
        "head": model.head and model.head.settings,
        "calibration": asdict(model.calibration),
        "thresholds": asdict(model.thresholds),
        "labels": model.labels.tolist(),
        "label_type": "str" if model.labels.dtype.kind == "U" else model.labels.dtype.name,
        "parameters": model.options.parameters,
        "is_auto": model.options.choice.name == "auto",
        "seed": model.options.seed,
        "columns": model.expects.columns,
        "origin": model.expects.origin,
        "backbone": backbone and backbone.description,
        "unlabelled_effect": model.unlabelled_effect,
        "prediction_only": model.prediction_only,
    }
    tensors = {"counts": model.counts, "fitted_counts": model.fitted_counts}
    for name in ("memory", "examples", "unlabelled"):
        if (record := getattr(model, name)) is not None:
            tensors |= {f"{name}.{field.name}": getattr(record, field.name) for field in fields(record)}
    for name in ("method", "head"):
        if (module := getattr(model, name)) is not None:
            tensors |= module.state_dict(prefix=f"{name}.")
    if backbone:
        tensors |= {f"backbone.{name}": weight for name, weight in backbone.weights.items()}
    MODEL_FILE.write(path, description, tensors)


def _restore_method(choice: Choice, dimensions: int, tensors: Tensors) -> Method:
    # Building on the meta device takes no memory, so a damaged file cannot ask for a huge network.
    with torch.device("meta"):
        method = choice.build(dimensions)
    for name, _ in list(method.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(method.get_submodule(owner), attribute, tensors[name])
    method.load_state_dict(tensors, assign=True)
    return method


def _restore_head(settings: Description | None, dimensions: int, tensors: Tensors) -> Head | None:
    head = None if settings is None else _restore_method(Choice("head", settings, source=Head), dimensions, tensors)
    assert head is None or isinstance(head, Head)
    return head


def _check_parts(model: Model) -> None:
    """Raises ValueError if the parts of a loaded model disagree about its classes."""
    for predictor in filter(None, (model.method, model.head)):
        if predictor(model.memory.means[:1]).shape != (1, len(model.labels)):
            raise ValueError("the scores are not those of the classes")
    if not len(model.labels) == len(model.counts) == len(model.fitted_counts) == len(model.memory.counts):
        raise ValueError("class counts differ")
    if model.examples is not None and not torch.equal(model.examples.classes.bincount(), model.counts):
        raise ValueError("the examples are not those of the classes")


@standard_torch_state()
def read_model(path: PathLike, device: torch.device) -> Model:
    """Reads a model of any version, and puts it on a device."""
    description, tensors = MODEL_FILE.read(path)
    with assembling(path):
        has_method = not (description.get("head") and description["prediction_only"])
        if has_method:
            with about(path):
                find_method(description["method"])
        old_formats.convert(description, tensors)
        chosen = Choice(description["method"], description["settings"])
        asked = choose_method("auto") if description["is_auto"] else chosen
        memory = ClassMemory(**under("memory.", tensors))
        dimensions = memory.means.shape[1]
        backbone = description["backbone"] and Backbone.restore(description["backbone"], under("backbone.", tensors))
        origin = description["origin"] or (backbone.origin if backbone else None)
        model = Model(
            labels=np.array(description["labels"], dtype=description["label_type"]),
            counts=tensors["counts"],
            expects=ExpectedInput(dimensions, description["columns"], origin, backbone),
            options=FitOptions(asked, int(description["seed"]), dict(description["parameters"])),
            chosen=chosen,
            reason=description["reason"],
            method=_restore_method(chosen, dimensions, under("method.", tensors)) if has_method else None,
            head=_restore_head(description["head"], dimensions, under("head.", tensors)),
            memory=memory,
            calibration=Calibration(**description["calibration"]),
            thresholds=Thresholds(**description["thresholds"]),
            examples=Examples(**under("examples.", tensors)) if "examples.rows" in tensors else None,
            unlabelled=Examples(**under("unlabelled.", tensors)),
            unlabelled_effect=str(description["unlabelled_effect"]),
            fitted_counts=tensors["fitted_counts"],
            prediction_only=bool(description["prediction_only"]),
        )
        _check_parts(model)
    return model.to(device)
