"""Scores a network on episodes of the validation classes, just as it would be saved."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lowshot.data.split import check_counts
from lowshot.errors import InputError
from lowshot.evaluation.compare import episode_accuracy
from lowshot.evaluation.n_way import Episodes
from lowshot.images.inference import run_network
from lowshot.images.networks import unit_vector_layer
from lowshot.images.preprocessing import Preprocessing, normaliser
from lowshot.io.image_sets import ImageSet
from lowshot.orthoshot.image_store import ImageStore
from lowshot.orthoshot.learner import raw_features
from lowshot.orthoshot.recipe import Recipe

DIVERGED = "training diverged; lower --learning-rate"
_WAYS = 5
_SHOTS = (1, 5)
_QUERIES = 15
_EPISODES = 2000
# Validation takes about so many images, or a whole episode's worth of each class if that is more.
_IMAGES = 2400
_IMAGES_FOR_CENTRE = 2048
# Few enough for a small GPU, where a training step's graph keeps its own memory meanwhile.
_IMAGES_TAKEN_TOGETHER = 64


def validation_store(images: ImageSet, preprocessing: Preprocessing) -> ImageStore:
    """Returns the part of `images` that validation uses, decoded by `preprocessing`. It is the same for any seed."""
    classes = len(np.unique(np.asarray(images.labels)))
    return ImageStore(images, preprocessing, seed=0, max_per_class=max(max(_SHOTS) + _QUERIES, _IMAGES // classes))


def _in_parts(places: np.ndarray) -> list[np.ndarray]:
    return np.array_split(places, math.ceil(len(places) / _IMAGES_TAKEN_TOGETHER))


class Validator:
    """Call it with a network in evaluation mode.

    Args:
        validation: from `validation_store`.
        training: the images whose mean feature is the centre.
        recipe: says whether the backbone centres and mirrors.
        device: where the network is.

    Attributes:
        preprocessing: the one to save with the network.
    """

    def __init__(self, validation: ImageStore, training: ImageStore, recipe: Recipe, device: torch.device) -> None:
        counts = validation.counts
        check_counts(validation.names, torch.from_numpy(counts), max(_SHOTS) + 1, "for 5-shot validation")
        self.validation = validation
        self.training = training
        self.recipe = recipe
        self.device = device
        self.preprocessing = replace(training.preprocessing, mirror=recipe.mirror)
        self.labels = np.arange(len(counts)).repeat(counts)
        queries = min(_QUERIES, int(counts.min()) - max(_SHOTS))
        self.episodes = Episodes(ways=min(_WAYS, len(counts)), queries=queries, count=_EPISODES)

    def __call__(self, network: nn.Module) -> list[float]:
        """Brings `network`'s centre up to date, and returns the accuracy of prototypes at one shot and at five."""
        last_layer = unit_vector_layer(network)
        if last_layer is not None and self.recipe.centre:
            last_layer.centre = self._mean_feature(network)
        batches = (self.validation.take(part) for part in _in_parts(np.arange(len(self.validation))))
        features = np.concatenate([run_network(network, pixels, self.preprocessing, self.device) for pixels in batches])
        if not np.isfinite(features).all():
            raise InputError(DIVERGED)
        return episode_accuracy(features, self.labels, _SHOTS, self.episodes, self.device)

    def _mean_feature(self, network: nn.Module) -> Tensor:
        count = min(_IMAGES_FOR_CENTRE, len(self.training))
        places = np.linspace(0, len(self.training) - 1, count).astype(int)
        batches = (self.training.take(part).to(self.device) for part in _in_parts(places))
        normalise = normaliser(self.preprocessing, self.device)
        return torch.cat([raw_features(network, normalise(pixels)) for pixels in batches]).mean(0)
