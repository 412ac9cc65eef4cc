"""The generators, the discriminators and the noise. Classes enter as prototypes, so new ones need no new weights."""

import torch
from torch import Tensor, nn

from lowshot.methods.cpaan.hyperparameters import Recipe
from lowshot_ext import prototype_logits


def _second_layer(hidden: int) -> list[nn.Module]:
    return [nn.LeakyReLU(0.1), nn.Linear(hidden, hidden), nn.LeakyReLU(0.1)]


class Generator(nn.Module):
    """Translates rows of one class into rows of another."""

    def __init__(self, dimensions: int, recipe: Recipe, noise_dimensions: int = 0) -> None:
        super().__init__()
        self.residual = recipe.residual
        # One first layer in two parts, so that the prototypes' part is computed once per pair of classes.
        self.from_row = nn.Linear(dimensions + noise_dimensions, recipe.hidden)
        self.from_classes = nn.Linear(2 * dimensions, recipe.hidden, bias=False)
        self.rest = nn.Sequential(*_second_layer(recipe.hidden), nn.Linear(recipe.hidden, dimensions))
        if self.residual:
            for parameter in self.rest[-1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, rows: Tensor, source: Tensor, target: Tensor, noise: Tensor | None = None) -> Tensor:
        """Rows [..., n, D] and their noise, and the two classes' prototypes [..., 1, D]."""
        rows = rows - source if self.residual else rows
        classes = self.from_classes(torch.cat(torch.broadcast_tensors(source, target), -1))
        output = self.rest(self.from_row(rows if noise is None else torch.cat([rows, noise], -1)) + classes)
        return output + rows + target if self.residual else output


class Discriminator(nn.Module):
    """Says which of an episode's classes a row is from, or that it is generated."""

    def __init__(self, dimensions: int, recipe: Recipe) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(dimensions, recipe.hidden), *_second_layer(recipe.hidden))
        self.fake_logit = nn.Linear(recipe.hidden, 1)

    def forward(self, prototypes: Tensor, *row_sets: Tensor) -> list[Tensor]:
        """Logits [..., C + 1] for each set of rows [..., D], the last for "generated".

        Sets stay apart, so that the generators' backward pass skips the real rows.
        """
        classes, logits = self.embed(prototypes), []
        for rows in row_sets:
            embedded = self.embed(rows.flatten(0, -2))
            by_class = prototype_logits(embedded, classes, embedded.shape[-1] ** -0.5)
            logits.append(torch.cat([by_class, self.fake_logit(embedded)], -1).unflatten(0, rows.shape[:-1]))
        return logits


class MixtureNoise(nn.Module):
    """Equally likely Gaussians with learned means and deviations; with none, the standard Gaussian."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        shape = recipe.mixture_components, recipe.noise_dimensions
        self.means = nn.Parameter(2 * torch.rand(shape) - 1)
        self.deviations = nn.Parameter(0.2 * torch.randn(shape))

    def forward(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """From uniform numbers [...] and standard normal ones [..., Z]."""
        count = len(self.means)
        if count == 0:
            return normal
        # A product, because the backward of indexing adds in no fixed order on a GPU.
        chosen = (uniform[..., None] * count).long().clamp(max=count - 1)
        component = (chosen == torch.arange(count, device=chosen.device)).to(normal.dtype)
        return component @ self.means + component @ self.deviations * normal
