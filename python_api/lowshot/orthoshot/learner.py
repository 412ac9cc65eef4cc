"""An episode's loss: the backbone, a head and the orthogonality penalty."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.errors import InputError
from lowshot.images.networks import unit_vector_layer
from lowshot.orthoshot.augmentation import QUARTER_TURNS, Episode
from lowshot.orthoshot.recipe import Recipe
from lowshot_ext import OrthogonalityPenalty, prototype_cross_entropy

_RIDGE = 50.0
# R2-D2's ridge is meant for features far longer than 1, so unit vectors are stretched to this length.
_RIDGE_FEATURE_LENGTH = math.sqrt(2 * _RIDGE)
_INITIAL_SCALE = 8.0


def ridge_logits(queries: Tensor, support: Tensor, targets: Tensor) -> Tensor:
    """R2-D2 (Bertinetto et al., 2019), in the form whose system has a row for each support image.

    Args:
        queries: [queries, D]
        support: [support images, D]
        targets: [support images, ways], which may be soft.

    Returns:
        The ridge regression's predictions, [queries, ways].
    """
    gram = support @ support.T + _RIDGE * torch.eye(len(support), device=support.device)
    return queries @ (support.T @ torch.linalg.solve_ex(gram, targets).result)


def _uses_bfloat16(images: Tensor) -> bool:
    return images.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def raw_features(network: nn.Module, images: Tensor) -> Tensor:
    """Returns `network`'s float32 features [n, D] of `images` [n, 3, size, size], neither centred nor normalised."""
    last_layer = unit_vector_layer(network)
    # Autocast empties its cache only on leaving the outermost autocast block, which here spans all of training.
    # With the cache on, every step would use the first step's weights.
    with torch.autocast(images.device.type, torch.bfloat16, _uses_bfloat16(images), cache_enabled=False):
        if last_layer is None:
            return network(images).flatten(1).float()
        *body, _ = network.children()
        maps = images
        for layer in body:
            maps = layer(maps)
        return last_layer.pooled(maps)


class Learner(nn.Module):
    """A network with all that trains beside it. Its parameters' names are those in checkpoints.

    Args:
        network: the backbone.
        recipe: gives the head and the penalty's weight.
        classes: how many training classes there are.
        dimensions: the length of the network's features.
    """

    def __init__(self, network: nn.Module, recipe: Recipe, classes: int, dimensions: int) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe
        # Each quarter turn of a class is a class of its own.
        self.turns_per_class = QUARTER_TURNS if "rotate" in recipe.task else 1
        self.outputs = classes * self.turns_per_class
        if recipe.head == "softmax":
            self.classifier = nn.Linear(dimensions, self.outputs)
        else:
            self.log_scale = nn.Parameter(torch.tensor(math.log(_INITIAL_SCALE)))
        if recipe.head == "linear":
            self.class_weights = nn.Parameter(torch.randn(self.outputs, dimensions) / dimensions**0.5)
        if recipe.penalty:
            try:
                self.penalty = OrthogonalityPenalty(network)
            except ValueError as error:
                raise InputError("this backbone has no convolution to penalise; use --penalty 0") from error
            # Dividing by a layer's number of singular values makes one weight suit any width.
            weights = [recipe.penalty / count for count in self.penalty.singular_value_counts().values()]
            self.register_buffer("penalty_weights", torch.tensor(weights), persistent=False)

    def forward(self, episode: Episode) -> Tensor:
        """Returns [2]: the task's loss on `episode`, and the weighted penalty."""
        loss = self.task_loss(episode)
        return torch.stack([loss, self.weighted_penalty() if self.recipe.penalty else torch.zeros_like(loss)])

    def weighted_penalty(self) -> Tensor:
        """Returns the scalar that the penalty adds to the loss."""
        return torch.stack(list(self.penalty.per_layer().values())) @ self.get_buffer("penalty_weights")

    def task_loss(self, episode: Episode) -> Tensor:
        """Returns the head's mean cross-entropy on `episode`'s queries."""
        images = torch.cat([episode.support.images, episode.queries.images])
        features = raw_features(self.network, images.contiguous(memory_format=torch.channels_last))
        if self.recipe.head == "softmax":
            return F.cross_entropy(self.classifier(features), self._class_targets(episode))

        support, queries = F.normalize(features).split([len(episode.support.images), len(episode.queries.images)])
        scale = self.log_scale.exp()
        if self.recipe.head == "linear":
            # Among unit vectors, the nearest is the one of the highest cosine.
            return prototype_cross_entropy(
                queries, F.normalize(self.class_weights), self._class_targets(episode), scale
            )
        support_targets = episode.support.targets
        if self.recipe.head == "r2d2":
            logits = ridge_logits(_RIDGE_FEATURE_LENGTH * queries, _RIDGE_FEATURE_LENGTH * support, support_targets)
            return F.cross_entropy(scale * logits, episode.queries.targets)
        # CutMix can cover the only image of a way.
        way_sizes = support_targets.sum(0).clamp(min=torch.finfo(support.dtype).eps)
        prototypes = support_targets.T @ support / way_sizes[:, None]
        return prototype_cross_entropy(queries, prototypes, episode.queries.targets, scale)

    def _class_targets(self, episode: Episode) -> Tensor:
        """The queries' targets over all the training classes, in place of the episode's ways."""
        targets = episode.queries.targets
        outputs = episode.classes * self.turns_per_class + episode.turns
        return targets.new_zeros(len(targets), self.outputs).index_add_(1, outputs, targets)
