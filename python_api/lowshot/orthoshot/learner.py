"""An episode's loss: the backbone, a head and the orthogonality penalty."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.errors import InputError
from lowshot.orthoshot.augmentation import Episode
from lowshot.orthoshot.recipe import Recipe
from lowshot_ext import OrthogonalityPenalty, prototype_cross_entropy

_RIDGE = 50.0


def ridge_logits(queries: Tensor, support: Tensor, targets: Tensor) -> Tensor:
    """R2-D2 (Bertinetto et al., 2019), in the form whose system has a row for each support image."""
    gram = support @ support.T + _RIDGE * torch.eye(len(support), device=support.device)
    return queries @ (support.T @ torch.linalg.solve_ex(gram, targets).result)


def _singular_value_count(layer: Any) -> int:
    """For each output position."""
    filters, channels = layer.weight.shape[:2]
    return min(filters, channels * layer.groups * math.prod(map(min, layer.stride, layer.kernel_size)))


class Learner(nn.Module):
    def __init__(self, network: nn.Module, recipe: Recipe, classes: int, dimensions: int) -> None:
        super().__init__()
        self.network, self.recipe = network, recipe
        self.log_scale = nn.Parameter(torch.tensor(math.log(8)))
        if recipe.head == "linear":  # a weight for each class and quarter turn
            self.turns = 4 if "rotate" in recipe.task else 1
            self.class_weights = nn.Parameter(torch.randn(classes * self.turns, dimensions) / dimensions**0.5)
        if recipe.penalty:
            try:
                self.penalty = OrthogonalityPenalty(network)
            except ValueError as error:
                raise InputError("this backbone has no convolution to penalise; use --penalty 0") from error
            shares = [1 / _singular_value_count(layer) for layer in self.penalty.layers.values()]
            self.register_buffer("layer_shares", torch.tensor(shares), persistent=False)

    def task_loss(self, episode: Episode) -> Tensor:
        support, queries = episode.support, episode.queries
        images = torch.cat([support.images, queries.images]).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16, images.is_cuda and torch.cuda.is_bf16_supported(False)):
            features = self.network(images)
        given, asked = F.normalize(features.flatten(1).float()).split([len(support.images), len(queries.images)])
        scale = self.log_scale.exp()
        if self.recipe.head == "r2d2":
            length = math.sqrt(2 * _RIDGE)  # the ridge is meant for features far longer than 1
            return F.cross_entropy(
                scale * ridge_logits(length * asked, length * given, support.targets), queries.targets
            )
        if self.recipe.head == "linear":
            targets = queries.targets.new_zeros(len(asked), len(self.class_weights))
            targets[:, episode.classes * self.turns // 4] = queries.targets
            return prototype_cross_entropy(asked, F.normalize(self.class_weights), targets, scale)
        prototypes = support.targets.T @ given / support.targets.sum(0)[:, None]
        return prototype_cross_entropy(asked, prototypes, queries.targets, scale)

    def forward(self, episode: Episode) -> Tensor:
        """The task's loss, and the weighted penalty."""
        loss = self.task_loss(episode)
        if not self.recipe.penalty:
            return torch.stack([loss, torch.zeros_like(loss)])
        penalty = torch.stack(list(self.penalty.per_layer().values())) @ self.get_buffer("layer_shares")
        return torch.stack([loss, self.recipe.penalty * penalty])
