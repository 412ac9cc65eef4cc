"""The generators, the discriminators and the noise. Classes enter as prototypes, so new ones need no new weights."""

import torch
from torch import Tensor, nn

from lowshot.methods.cpaan.hyperparameters import CPAANRecipe
from lowshot_ext import prototype_logits

_LEAKY_SLOPE = 0.1
_INITIAL_DEVIATION = 0.2


def _middle_layers(hidden: int) -> list[nn.Module]:
    return [nn.LeakyReLU(_LEAKY_SLOPE), nn.Linear(hidden, hidden), nn.LeakyReLU(_LEAKY_SLOPE)]


class Generator(nn.Module):
    """Translates rows of one class into rows of another.

    Args:
        dimensions: the number of features.
        recipe: gives `hidden` and `residual`.
        noise_dimensions: the size of the noise that goes with each row, if any.
    """

    def __init__(self, dimensions: int, recipe: CPAANRecipe, noise_dimensions: int = 0) -> None:
        super().__init__()
        self.residual = recipe.residual
        # One first layer in two parts, so that the prototypes' part is computed once per pair of classes.
        self.from_row = nn.Linear(dimensions + noise_dimensions, recipe.hidden)
        self.from_classes = nn.Linear(2 * dimensions, recipe.hidden, bias=False)
        self.rest = nn.Sequential(*_middle_layers(recipe.hidden), nn.Linear(recipe.hidden, dimensions))
        if self.residual:
            for parameter in self.rest[-1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, rows: Tensor, source: Tensor, target: Tensor, noise: Tensor | None = None) -> Tensor:
        """Translates rows.

        Args:
            rows: [..., n, D].
            source: the prototypes of their classes, which broadcast against them.
            target: those of the classes to translate them into, likewise.
            noise: [..., n, noise_dimensions], if the generator takes any.

        Returns:
            [..., n, D].
        """
        if self.residual:
            rows = rows - source
        inputs = rows if noise is None else torch.cat([rows, noise], -1)
        condition = self.from_classes(torch.cat(torch.broadcast_tensors(source, target), -1))
        output = self.rest(self.from_row(inputs) + condition)
        return output + rows + target if self.residual else output


class Discriminator(nn.Module):
    """Says which of an episode's classes a row is from, or that it is generated.

    Args:
        dimensions: the number of features.
        recipe: gives `hidden`.
    """

    def __init__(self, dimensions: int, recipe: CPAANRecipe) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(dimensions, recipe.hidden), *_middle_layers(recipe.hidden))
        self.fake_logit = nn.Linear(recipe.hidden, 1)

    def forward(self, prototypes: Tensor, *row_sets: Tensor) -> list[Tensor]:
        """Scores rows.

        Args:
            prototypes: [C, D], the episode's classes.
            row_sets: each [..., D]. They stay apart, so that the generators' backward pass skips the real rows.

        Returns:
            Logits [..., C + 1] for each set, the last for "generated".
        """
        classes = self.embed(prototypes)
        logits = []
        for rows in row_sets:
            embedded = self.embed(rows.flatten(0, -2))
            by_class = prototype_logits(embedded, classes, embedded.shape[-1] ** -0.5)
            logits.append(torch.cat([by_class, self.fake_logit(embedded)], -1).unflatten(0, rows.shape[:-1]))
        return logits


class MixtureNoise(nn.Module):
    """Equally likely Gaussians with learned means and deviations; with none, the standard Gaussian.

    Args:
        recipe: gives `mixture_components` and `noise_dimensions`.
    """

    def __init__(self, recipe: CPAANRecipe) -> None:
        super().__init__()
        shape = recipe.mixture_components, recipe.noise_dimensions
        self.means = nn.Parameter(2 * torch.rand(shape) - 1)
        self.deviations = nn.Parameter(_INITIAL_DEVIATION * torch.randn(shape))

    def forward(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """Makes noise [..., Z] from `uniform` numbers [...] and standard `normal` ones [..., Z]."""
        count = len(self.means)
        if count == 0:
            return normal
        chosen = (uniform[..., None] * count).long().clamp(max=count - 1)
        # Products select the components, because the backward of indexing adds in no fixed order on a GPU.
        one_hot = (chosen == torch.arange(count, device=chosen.device)).to(normal.dtype)
        return one_hot @ self.means + one_hot @ self.deviations * normal
