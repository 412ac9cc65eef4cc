"""`train_backbone`: checks what is asked, plans the run, and trains."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import nn

from lowshot.data.labels import as_labels
from lowshot.errors import InputError, about, check_choice
from lowshot.images.backbone import Backbone, load_backbone
from lowshot.images.networks import NETWORKS, unit_vector_layer
from lowshot.images.preprocessing import MAX_SIZE, MIN_SIZE, Preprocessing
from lowshot.io.atomic import PathLike, check_writable
from lowshot.io.checkpoint import Checkpoint, RunIdentity, digest
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.sources import is_path, open_images
from lowshot.io.tensor_file import assembling
from lowshot.io.text_files import read_class_list
from lowshot.orthoshot.gpu_trial import GpuTrial
from lowshot.orthoshot.image_sampling import Sampler
from lowshot.orthoshot.image_store import ImageStore
from lowshot.orthoshot.learner import Learner, raw_features
from lowshot.orthoshot.plan import Plan, Survey, TrainingRequest, make_plan, plan_for_gpu, survey_images
from lowshot.orthoshot.processes import Process, join_processes
from lowshot.orthoshot.recipe import RECIPES, Recipe, checked_changes
from lowshot.orthoshot.step import TrainingStep
from lowshot.orthoshot.trainer import Budget, History, Trainer
from lowshot.orthoshot.validation import Validator, validation_store
from lowshot.orthoshot.version_1 import version_1_plans
from lowshot.runtime.progress import note
from lowshot.runtime.settings import Bounds, check_setting
from lowshot.runtime.torch_state import seeded, standard_torch_state

_MAX_SEED = 2**63 - 1
_SECONDS_BETWEEN_CHECKPOINTS = 30.0
# Time is kept back for starting Python and for saving, but a short limit still leaves some for training.
_SECONDS_KEPT_BACK = 20.0
_MAX_SHARE_KEPT_BACK = 0.2
_MIN_SHARE_FOR_TRAINING = 0.1


@dataclass(frozen=True)
class Trained:
    """What `train_backbone` gives.

    Attributes:
        best: the backbone that did best in validation. `best.save(path)` writes it.
        last: the backbone after the last step.
        history: the losses and the validation accuracies.
        recipe: every setting that it was trained with.
        is_first_process: under torchrun, only that process should save.
    """

    best: Backbone
    last: Backbone
    history: History
    recipe: Recipe
    is_first_process: bool


def _class_names(classes: Any, labels: np.ndarray) -> np.ndarray:
    if is_path(classes):
        with about(classes):
            names = read_class_list(Path(classes), labels)
    else:
        listed = list(classes)
        names = as_labels(listed, len(listed)) if listed else labels[:0]
    unknown = set(names.tolist()) - set(np.unique(labels).tolist())
    if unknown:
        raise InputError(f"class {min(unknown)!r} is not in the data")
    if len(np.unique(names)) < 2:
        raise InputError("training and validation each need at least 2 classes")
    return names


def _split_by_class(images: ImageSet, train_classes: Any, val_classes: Any) -> tuple[ImageSet, ImageSet]:
    labels = np.asarray(images.labels)
    is_training = np.isin(labels, _class_names(train_classes, labels))
    is_validation = np.isin(labels, _class_names(val_classes, labels))
    shared = np.unique(labels[is_training & is_validation]).tolist()
    if shared:
        raise InputError(f"validation classes must be new, but these are training classes too: {listing(shared)}")
    return images.at(np.flatnonzero(is_training)), images.at(np.flatnonzero(is_validation))


def _load_pretrained(spec: str, size: int | None) -> Backbone:
    backbone = load_backbone(f"{spec}@{size}" if size and not Path(spec).is_file() else spec)
    if size not in (None, backbone.preprocessing.size):
        raise InputError(f"{spec}: was trained on images of {backbone.preprocessing.size} pixels; leave out --size")
    return backbone


def _make_learner(plan: Plan, pretrained: Backbone | None, training: ImageStore, seed: int) -> Learner:
    with seeded(seed):
        network: nn.Module = pretrained.network if pretrained else NETWORKS[plan.backbone]()
    last_layer = unit_vector_layer(network)
    if last_layer is not None:
        last_layer.centre = None  # A pretrained network's would be stale after one step.
    elif plan.recipe.centre:
        raise InputError(f"backbone {plan.backbone!r} cannot subtract a centre; use --no-centre")
    size = training.preprocessing.size
    dimensions = raw_features(network.eval(), torch.zeros(1, 3, size, size)).shape[1]
    with seeded(seed + 1):
        return Learner(network, plan.recipe, len(training.counts), dimensions)


def _run_identity(
    request: TrainingRequest, plan: Plan, survey: Survey, process: Process, training: ImageStore, validation: ImageStore
) -> RunIdentity:
    images = [training.fingerprint.hex(), training.counts.tolist(), validation.fingerprint.hex()]
    return RunIdentity(
        data=digest([images, request.pretrained_checksum, request.steps, request.seed, process.count]),
        requested=asdict(request),
        recipe=asdict(plan),
        version_1_recipes=lambda: version_1_plans(request, survey, process, training, validation),
    )


def _keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            "the GPU ran out of memory; lower --batch (for episodes, --ways, --shots or --queries) or --size"
        ) from error


def _seconds_for_training(minutes: float | None, seconds_spent: float) -> float:
    if minutes is None:
        return math.inf
    seconds = 60 * minutes
    kept_back = min(_SECONDS_KEPT_BACK, _MAX_SHARE_KEPT_BACK * seconds)
    return max(seconds - seconds_spent - kept_back, _MIN_SHARE_FOR_TRAINING * seconds)


@standard_torch_state()
def train_backbone(
    images: Any,
    train_classes: Any,
    val_classes: Any,
    *,
    labels: Any = None,
    backbone: PathLike | None = None,
    recipe: str = "auto",
    max_minutes: float | None = None,
    steps: int | None = None,
    size: int | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    device: str = "auto",
    verbose: bool = False,
    **settings: Any,
) -> Trained:
    """Train a backbone on some classes, and keep the weights that do best on episodes of others.

    Args:
        images: anything that `embed` takes: class folders, a list of files, an .npz, or uint8 [n, height, width, 3].
        train_classes: the labels of the classes to train on, or a text file with one to a line.
        val_classes: the same for the validation classes. They must be others, with at least 6 images each.
        labels: one for each image, or a file of them, if `images` has none of its own.
        backbone: conv4, conv4-tapered, conv4-wide, resnet10 or resnet12 to start afresh, or a timm name or a backbone
            file to fine-tune. The default is resnet12 for photos on a GPU that is quick enough. Elsewhere it is
            conv4-tapered with the two photo recipes, and conv4 with the others.
        recipe: photos, photos-long, characters, paper or plain. "auto" chooses to suit the images and the device.
        max_minutes: the time for everything, to which the schedule is fitted. Without it or `steps`, the time is
            10 minutes, or 5 on a GPU.
        steps: the number of steps. Given alone, it makes a run on the CPU repeatable.
        size: the side of the images in pixels. By default it is their own, up to 48, or 84 on a GPU, or 28 for
            characters. A pretrained backbone has its own.
        checkpoint: a file to save training to every 30 seconds. If it exists, the run resumes from it, with the recipe
            that it began with.
        seed: decides the first weights, the episodes and the augmentation. torch's random state is left as it was.
        device: auto, cpu, cuda or cuda:N.
        verbose: whether to report progress on standard error.
        **settings: changes to the recipe, by the names of `lowshot.orthoshot.recipe.Recipe`: head, batch, ways, shots,
            queries, support, query, task, task_chance, maxup, penalty, optimiser, nesterov, learning_rate,
            weight_decay, decay_biases, centre, mirror, support_images, query_images and classes.

    Returns:
        The `best` backbone and the `last`, with the `history` and the `recipe`.

    Raises:
        InputError: for a wrong argument, too few images or classes, another run's checkpoint, a loss that diverges,
            or a step that does not fit in the GPU's memory.

    Example:
        >>> import numpy as np
        >>> images = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
        >>> trained = train_backbone(images, [0, 1, 2], [3, 4], labels=np.arange(40) % 5, steps=1, device="cpu")
        >>> trained.best.name, len(trained.history.losses)
        ('conv4-tapered', 1)
    """
    started = time.monotonic()
    check_choice("recipe", recipe, ("auto", *RECIPES))
    changes = checked_changes(settings)
    max_minutes = check_setting("max_minutes", max_minutes, Annotated[float | None, Bounds(above=0)])
    steps = check_setting("steps", steps, Annotated[int | None, Bounds(at_least=1)])
    size = check_setting("size", size, Annotated[int | None, Bounds(at_least=MIN_SIZE, at_most=MAX_SIZE)])
    seed = check_setting("seed", seed, Annotated[int, Bounds(at_least=0, at_most=_MAX_SEED)])
    all_images = open_images(images, labels, need_labels=True)
    if checkpoint:
        check_writable(checkpoint, *filter(is_path, (images, labels, train_classes, val_classes, backbone)))
        check_writable(checkpoint, all_images)
    training_images, validation_images = _split_by_class(all_images, train_classes, val_classes)
    survey = survey_images(training_images)
    name = None if backbone is None else str(backbone)
    pretrained = None if name is None or name in NETWORKS else _load_pretrained(name, size)
    request = TrainingRequest(
        recipe=recipe,
        changes=changes,
        backbone=pretrained.name if pretrained else name,
        pretrained_checksum=pretrained.checksum if pretrained else None,
        minutes=max_minutes,
        steps=steps,
        seed=seed,
    )

    with join_processes(device) as process, _keeping_random_state(process.device), _explaining_out_of_memory():
        verbose = verbose and process.is_first
        default_preprocessing = Preprocessing(size or survey.default_size(process.device.type))
        preprocessing = pretrained.preprocessing if pretrained else default_preprocessing
        if process.device.type == "cuda":
            trial = GpuTrial(process.device, preprocessing.size, pretrained.network if pretrained else None)
            plan = process.agreed(plan_for_gpu(request, survey, trial, len(training_images) / process.count))
        else:
            plan = make_plan(request, survey, "cpu")
        note(f"Decoding {len(training_images):,} training images at {preprocessing.size} pixels", verbose)
        training = ImageStore(training_images, preprocessing, seed)
        validation = validation_store(validation_images, preprocessing)
        for problem in (*all_images.notes, *training.unreadable, *validation.unreadable):
            note(problem, process.is_first)

        identity = _run_identity(request, plan, survey, process, training, validation)
        file = Checkpoint(checkpoint if process.is_first else None, "training", identity, _SECONDS_BETWEEN_CHECKPOINTS)
        saved = process.agreed(file.resume())
        if saved:
            with assembling(str(checkpoint)):
                plan = Plan.from_saved(saved.recipe)

        sampler = Sampler(training, plan.recipe, seed)
        validator = Validator(validation, training, plan.recipe, process.device)
        learner = _make_learner(plan, pretrained, training, seed)
        trainer = Trainer(TrainingStep(learner, sampler, process), validator, file, seed)
        note(f"Training {plan.backbone} on {process.device}, with head {plan.recipe.head!r}", verbose)
        note(f"A step takes {math.prod(sampler.shape)} images", verbose)
        if saved:
            with assembling(str(checkpoint)):
                trainer.restore(saved)
            note(f"Resuming from {checkpoint} at step {trainer.steps_done}", verbose)
        seconds = _seconds_for_training(plan.minutes, time.monotonic() - started)
        trainer.train(Budget(steps or math.inf, seconds), verbose)

    model_args = pretrained.model_args if pretrained else None
    best = Backbone.of(plan.backbone, validator.preprocessing, trainer.best_weights, model_args)
    last = best.with_weights(learner.network.state_dict())
    return Trained(best, last, trainer.history, plan.recipe, process.is_first)
