"""The defaults with which runs in checkpoint format 1 began. They must never change.

That format holds no recipe, only a checksum of the recipe and the data together. So the plan is worked out again
from the user's request, and is right if it gives that checksum.
"""

import math
from dataclasses import asdict
from typing import Any

from lowshot.io.checkpoint import digest
from lowshot.orthoshot.image_store import ImageStore
from lowshot.orthoshot.plan import Plan, Survey, TrainingRequest
from lowshot.orthoshot.processes import Process
from lowshot.orthoshot.recipe import Recipe

# The checksum depends on the order of these.
_PLAIN: dict[str, Any] = {
    "head": "prototypes",
    "ways": 15,
    "shots": 3,
    "queries": 3,
    "support": (),
    "query": (),
    "task": (),
    "task_chance": 0.25,
    "maxup": 1,
    "penalty": 0.0,
    "optimiser": "adamw",
    "learning_rate": 3e-3,
    "weight_decay": 0.05,
    "support_images": 0,
    "query_images": 0,
    "classes": 0,
}
_PREPROCESSING_FIELDS = ("size", "crop", "mean", "std")
_RECIPES: dict[str, dict[str, Any]] = {
    "plain": {},
    "photos": {
        "head": "linear",
        "ways": 32,
        "shots": 2,
        "queries": 2,
        "support": ("crop", "flip"),
        "query": ("crop", "flip"),
        "penalty": 0.1,
    },
    "characters": {
        "ways": 40,
        "shots": 1,
        "queries": 2,
        "support": ("crop",),
        "query": ("crop",),
        "task": ("rotate",),
        "task_chance": 0.75,
    },
    "paper": {
        "head": "r2d2",
        "ways": 5,
        "shots": 15,
        "queries": 6,
        "support": ("crop", "flip", "selfmix"),
        "query": ("crop", "flip", "cutmix"),
        "task": ("rotate",),
        "penalty": 0.1,
        "optimiser": "sgd",
        "learning_rate": 0.1,
        "weight_decay": 2e-5,
    },
}
_FINE_TUNING: dict[str, Any] = {"learning_rate": 5e-5, "penalty": 0.0, "optimiser": "adamw"}
_DEFAULT_MINUTES = {"cpu": 10.0, "cuda": 30.0}
_MIN_MINUTES_FOR_RESNET = 5


def version_1_plans(
    request: TrainingRequest, survey: Survey, process: Process, training: ImageStore, validation: ImageStore
) -> dict[str, dict[str, Any]]:
    """Works out how a run in format 1 would have begun.

    Args:
        request: the user's part.
        survey: the training images.
        process: gives the kind of device and the number of processes.
        training: the training images.
        validation: the validation images.

    Returns:
        The `asdict` of its `Plan`, under its checksum. It is empty if no such run could have been asked for.
    """
    name = request.recipe
    if name == "auto":
        name = "characters" if survey.are_characters else "photos"
    if name not in _RECIPES or not request.changes.keys() <= _PLAIN.keys():
        return {}
    settings = _PLAIN | _RECIPES[name] | (_FINE_TUNING if request.is_fine_tuning else {}) | dict(request.changes)
    minutes = request.minutes or (None if request.steps else _DEFAULT_MINUTES[process.device.type])
    time_limit = minutes or math.inf
    suits_resnet = process.device.type == "cuda" and time_limit >= _MIN_MINUTES_FOR_RESNET and not survey.are_characters
    backbone = request.backbone or ("resnet12" if suits_resnet else "conv4")
    preprocessing = {field: getattr(training.preprocessing, field) for field in _PREPROCESSING_FIELDS}
    facts = [backbone, preprocessing, settings, request.steps, time_limit, request.seed, process.count]
    facts += [training.counts.tolist(), training.fingerprint.hex(), validation.fingerprint.hex()]
    return {digest(facts): asdict(Plan(Recipe(**settings), backbone, minutes))}
