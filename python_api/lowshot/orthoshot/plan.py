"""Fills in what the user left open, to suit the images and the device, or as a resumed run had it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lowshot.errors import InputError
from lowshot.images.decoding import content, open_image
from lowshot.images.preprocessing import MIN_SIZE
from lowshot.images.workers import attempt_each
from lowshot.io.image_sets import ImageSet
from lowshot.orthoshot.gpu_trial import GpuTrial
from lowshot.orthoshot.recipe import RECIPES, Recipe, checked_changes, fine_tuning, with_changes

_DEFAULT_MINUTES = {"cpu": 10.0, "cuda": 5.0}
_MAX_PHOTO_SIZES = {"cpu": 48, "cuda": 84}
_MAX_CHARACTER_SIZE = 28
_MIN_BATCH = 8
# With fewer passes over the images, a small network is expected to learn more, and CutMix to slow learning down.
_MIN_PASSES_FOR_RESNET = 10
_MIN_PASSES_FOR_LONG_RECIPE = 30

_IMAGES_SURVEYED = 32
_THUMBNAIL_SIZE = (64, 64)
_NEAREST_FILTER = 0
# A character's ground is within so many levels of black or of white, and covers more than this share of it.
_GROUND_LEVELS = 32
_MIN_GROUND_SHARE = 0.7


class Survey(NamedTuple):
    """The size and kind of the training images, from which the defaults are chosen."""

    side: int  # the median of their shorter sides
    are_characters: bool  # grey strokes on a plain ground

    def default_size(self, device_type: str) -> int:
        """Returns the side to train at on a device of `device_type`: the images' own, within limits."""
        max_size = _MAX_CHARACTER_SIZE if self.are_characters else _MAX_PHOTO_SIZES[device_type]
        return max(MIN_SIZE, min(self.side, max_size))


def survey_images(images: ImageSet) -> Survey:
    """Returns the size and kind of `images`, measured on a few that are evenly spaced."""

    def measure(number: int) -> tuple[int, bool]:
        image = open_image(content(images.sources[number]))
        pixels = np.asarray(image.resize(_THUMBNAIL_SIZE, _NEAREST_FILTER))
        is_grey = (pixels == pixels[..., :1]).all()
        ground_share = max((pixels < _GROUND_LEVELS).mean(), (pixels > 255 - _GROUND_LEVELS).mean())
        return min(image.size), bool(is_grey and ground_share > _MIN_GROUND_SHARE)

    results = list(attempt_each(measure, np.linspace(0, len(images) - 1, _IMAGES_SURVEYED).astype(int)))
    readable = [result for result in results if not isinstance(result, InputError)]
    if not readable:
        raise InputError(f"no image could be read; {images.items[0]}: {results[0]}")
    side, is_character = np.median(readable, 0)
    return Survey(int(side), bool(is_character > 0.5))


@dataclass(frozen=True)
class TrainingRequest:
    """What the user asked for. "auto" and None leave the choice open."""

    recipe: str
    changes: Mapping[str, Any]  # from `checked_changes`
    backbone: str | None  # a key of NETWORKS, or the name of the backbone to fine-tune
    pretrained_checksum: str | None  # of the backbone to fine-tune
    minutes: float | None
    steps: int | None
    seed: int

    @property
    def is_fine_tuning(self) -> bool:
        """Whether training starts from a pretrained backbone."""
        return self.pretrained_checksum is not None


@dataclass(frozen=True)
class Plan:
    """A request with every choice made. A checkpoint holds it, so a run keeps its own when the defaults change."""

    recipe: Recipe
    backbone: str
    minutes: float | None  # None if only the steps are counted

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Plan":
        """Returns the plan of which `saved` is the `asdict`, after its way through JSON."""
        return cls(Recipe(**checked_changes(saved["recipe"])), saved["backbone"], saved["minutes"])


def _default_recipe(request: TrainingRequest, survey: Survey, device_type: str) -> str:
    if survey.are_characters:
        return "characters"
    # Only a GPU makes enough passes over the images for stronger augmentation to pay.
    return "photos-long" if device_type == "cuda" and not request.is_fine_tuning else "photos"


def _default_network(recipe_name: str, survey: Survey, device_type: str) -> str:
    if device_type == "cuda" and not survey.are_characters:
        return "resnet12"
    return "conv4-tapered" if recipe_name in ("photos", "photos-long") else "conv4"


def make_plan(request: TrainingRequest, survey: Survey, device_type: str) -> Plan:
    """Makes the choices for a new run.

    Args:
        request: the user's part.
        survey: the training images.
        device_type: "cpu" or "cuda".

    Returns:
        The plan.
    """
    name = _default_recipe(request, survey, device_type) if request.recipe == "auto" else request.recipe
    backbone = request.backbone or _default_network(name, survey, device_type)
    recipe = fine_tuning(RECIPES[name]) if request.is_fine_tuning else RECIPES[name]
    minutes = request.minutes or (None if request.steps else _DEFAULT_MINUTES[device_type])
    return Plan(with_changes(recipe, request.changes), backbone, minutes)


def _plan_within_memory(request: TrainingRequest, survey: Survey, trial: GpuTrial) -> Plan:
    """The plan for a GPU, with its batch halved until it fits, unless the user chose the batch."""
    plan = make_plan(request, survey, "cuda")
    recipe = plan.recipe
    if not recipe.batch or "batch" in request.changes:
        return plan
    batch = recipe.batch
    max_batch = max(_MIN_BATCH, trial.max_batch(plan.backbone))
    while batch > max_batch:
        batch //= 2
    rate = recipe.learning_rate
    if recipe.optimiser == "sgd" and "learning_rate" not in request.changes:
        rate *= batch / recipe.batch  # Each image then moves the weights as far as before.
    return replace(plan, recipe=replace(recipe, batch=batch, learning_rate=rate))


def plan_for_gpu(request: TrainingRequest, survey: Survey, trial: GpuTrial, images_per_process: float) -> Plan:
    """Makes the choices for a new run, to suit one GPU's memory and speed. What the user chose is kept.

    Args:
        request: the user's part.
        survey: the training images.
        trial: measures the GPU.
        images_per_process: how many images this GPU takes in one pass over the training images.

    Returns:
        The plan.
    """
    plan = _plan_within_memory(request, survey, trial)
    if plan.minutes is None or not plan.recipe.batch or request.is_fine_tuning or survey.are_characters:
        return plan
    seconds = 60 * plan.minutes

    def passes(plan: Plan) -> float:
        return seconds * trial.images_per_second(plan.backbone, plan.recipe.batch) / images_per_process

    if request.backbone is None and passes(plan) < _MIN_PASSES_FOR_RESNET:
        request = replace(request, backbone="conv4-tapered")
        plan = _plan_within_memory(request, survey, trial)
    if request.recipe == "auto" and passes(plan) < _MIN_PASSES_FOR_LONG_RECIPE:
        plan = _plan_within_memory(replace(request, recipe="photos"), survey, trial)
    return plan
