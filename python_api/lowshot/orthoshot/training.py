"""`train_backbone`: chooses what suits the images and the device, and trains."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lowshot.data.split import check_counts, make_split
from lowshot.errors import InputError, about, check_choice, check_integer
from lowshot.evaluation.compare import choose_methods, compare, fit_to_base
from lowshot.evaluation.n_way import Episodes
from lowshot.images.backbone import MOST_SIZE, Backbone, load_backbone
from lowshot.images.decoding import Preprocessing, content, open_image
from lowshot.images.embedding import attempt_each, run_network
from lowshot.images.networks import LEAST_SIZE, NETWORKS
from lowshot.io.atomic import PathLike, check_writable
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.sources import is_path, open_images
from lowshot.io.tensor_file import checksum
from lowshot.io.text_files import read_class_list
from lowshot.methods.interface import Run
from lowshot.orthoshot.image_sampling import ImageStore, Sampler
from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.processes import joined
from lowshot.orthoshot.recipe import FINE_TUNING, RECIPES, Recipe, changed
from lowshot.orthoshot.trainer import DIVERGED, Budget, History, Trainer
from lowshot.runtime.progress import note

_USUAL_MINUTES = {"cpu": 10.0, "cuda": 30.0}
_MOST_PHOTO_SIZE, _CHARACTER_SIZE = {"cpu": 48, "cuda": 84}, 28
_VALIDATION_IMAGES, _SECONDS_TO_START_AND_FINISH = 2400, 20.0


@dataclass(frozen=True)
class Trained:
    best: Backbone  # by validation accuracy
    last: Backbone
    history: History
    recipe: Recipe
    is_first_process: bool  # under torchrun, only that one should save


def _subsets(images: ImageSet, train: Any, validation: Any) -> list[ImageSet]:
    labels, lists = np.asarray(images.labels), []
    for classes in (train, validation):
        with about(classes if is_path(classes) else None):
            names = read_class_list(Path(classes), labels) if is_path(classes) else np.array(list(classes))
        if unknown := set(names.tolist()) - set(np.unique(labels).tolist()):
            raise InputError(f"class {min(unknown)!r} is not in the data")
        if len(set(names.tolist())) < 2:
            raise InputError("training and validation each need at least 2 classes")
        lists.append(names)
    if len(shared := np.intersect1d(lists[0], lists[1])):
        raise InputError(
            f"validation classes must be new, but these are training classes too: {listing(shared.tolist())}"
        )
    return [images.at(np.flatnonzero(np.isin(labels, names))) for names in lists]


def _look_at(images: ImageSet) -> tuple[int, bool]:
    """The typical shorter side, and whether these are characters: grey strokes on a plain ground."""

    def measures(place: int) -> tuple[int, bool]:
        image = open_image(content(images.sources[place]))
        pixels = np.asarray(image.resize((64, 64), 0))
        is_grey = (pixels == pixels[..., :1]).all()
        return min(image.size), bool(is_grey and max((pixels < 32).mean(), (pixels > 223).mean()) > 0.7)

    results = list(attempt_each(measures, np.linspace(0, len(images) - 1, 32).astype(int)))
    if not (readable := [result for result in results if not isinstance(result, InputError)]):
        raise InputError(f"no image could be read; {images.items[0]}: {results[0]}")
    side, is_character = np.median(readable, 0)
    return int(side), is_character > 0.5


def _validator(store: ImageStore, device: torch.device) -> Callable[[nn.Module], list[float]]:
    check_counts(store.names, torch.from_numpy(store.counts), 6, "for 5-shot validation")
    labels, queries = np.arange(len(store.counts)).repeat(store.counts), min(15, int(store.counts.min()) - 5)
    episodes = Episodes(ways=min(5, len(store.counts)), queries=queries, count=2000)

    def validate(network: nn.Module) -> list[float]:
        parts = np.array_split(np.arange(len(labels)), 1 + len(labels) // 1024)
        features = np.concatenate(
            [run_network(network, store.take(part), store.preprocessing, device) for part in parts]
        )
        if not np.isfinite(features).all():
            raise InputError(DIVERGED)
        split = make_split((features, labels), labels[:0], 5, 0)
        models = fit_to_base(split, choose_methods(["prototypes"]), Run(), device)
        results = compare(models, split, [1, 5], episodes, Run())
        return [results.accuracy("prototypes", shots, "accuracy").mean for shots in (1, 5)]

    return validate


def _starting_point(
    spec: PathLike, size: int | None, usual_size: int, seed: int
) -> tuple[str, nn.Module, Preprocessing]:
    if str(spec) in NETWORKS:
        torch.manual_seed(seed)
        return str(spec), NETWORKS[str(spec)](), Preprocessing(size or usual_size)
    backbone = load_backbone(f"{spec}@{size}" if size and not Path(spec).is_file() else spec)
    if size not in (None, backbone.preprocessing.size):
        raise InputError(f"{spec}: was trained on images of {backbone.preprocessing.size} pixels; leave out --size")
    return backbone.name, backbone.network, backbone.preprocessing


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
        images: anything that `embed` takes, with labels of its own or `labels`.
        train_classes: labels, or a text file of them. `val_classes` likewise.
        backbone: conv4, conv4-wide, resnet10 or resnet12 to start afresh; a timm name or a file to fine-tune.
        recipe: auto, photos, characters, paper or plain. `settings` change its fields.
        max_minutes: the time for everything, to which the schedule is fitted.
        steps: a number of steps instead, which makes the result repeatable.
        checkpoint: a file to save training to, and to resume from if it exists.
    """
    started = time.monotonic()
    check_choice("recipe", recipe, ("auto", *RECIPES))
    for name, value, *limits in (("steps", steps, 1), ("size", size, LEAST_SIZE, MOST_SIZE), ("seed", seed, 0)):
        if value is not None:
            check_integer(name, value, *limits)
    if max_minutes is not None and not 0 < max_minutes < math.inf:
        raise InputError(f"max_minutes must be above 0, got {max_minutes}")
    if checkpoint:
        check_writable(checkpoint)
    training, validation = _subsets(open_images(images, labels, need_labels=True), train_classes, val_classes)

    with joined(device) as process, torch.random.fork_rng([process.device] if process.device.type == "cuda" else []):
        kind, verbose = process.device.type, verbose and process.rank == 0
        side, are_characters = _look_at(training)
        minutes = max_minutes or (math.inf if steps else _USUAL_MINUTES[kind])
        backbone = backbone or ("resnet12" if kind == "cuda" and minutes >= 5 and not are_characters else "conv4")
        recipe = recipe if recipe != "auto" else "characters" if are_characters else "photos"
        chosen = changed(changed(RECIPES[recipe], {} if str(backbone) in NETWORKS else FINE_TUNING), settings)
        usual_size = max(LEAST_SIZE, min(side, _CHARACTER_SIZE if are_characters else _MOST_PHOTO_SIZE[kind]))
        name, network, preprocessing = _starting_point(backbone, size, usual_size, seed)
        note(
            f"Training {name} on {len(training):,} images of {preprocessing.size} pixels, by recipe {recipe!r}", verbose
        )

        store = ImageStore(training, preprocessing, seed)
        held = ImageStore(
            validation, preprocessing, 0, max(20, _VALIDATION_IMAGES // len(np.unique(np.asarray(validation.labels))))
        )
        for problem in (*training.notes, *store.unreadable, *held.unreadable):
            note(problem, process.rank == 0)
        sampler, validate = Sampler(store, chosen, seed), _validator(held, process.device)
        dimensions = run_network(
            network.eval().cpu(), store.take(np.arange(2)), preprocessing, torch.device("cpu")
        ).shape[1]
        torch.manual_seed(seed + 1)
        trainer = Trainer(Learner(network, chosen, len(store.counts), dimensions), sampler, process, seed)

        facts = [
            name,
            asdict(preprocessing),
            asdict(chosen),
            steps,
            minutes,
            seed,
            process.count,
            store.counts.tolist(),
        ]
        identity = checksum(json.dumps([*facts, store.fingerprint.hex(), held.fingerprint.hex()]), {})
        spent = time.monotonic() - started + min(_SECONDS_TO_START_AND_FINISH, 12 * minutes)
        seconds = max(60 * minutes - spent, 6 * minutes)
        with torch.enable_grad():
            trainer.train(Budget(steps or math.inf, seconds), validate, checkpoint, identity, verbose)
    best, last = (Backbone.of(name, preprocessing, weights) for weights in (trainer.best_weights, network.state_dict()))
    return Trained(best, last, trainer.history, chosen, process.rank == 0)
