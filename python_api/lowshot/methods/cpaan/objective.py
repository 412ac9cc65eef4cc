"""The cCov-GAN objective, equation (10) of the paper. The other variants leave terms out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.methods.cpaan.gan import Discriminator, Generator, MixtureNoise
from lowshot.methods.cpaan.hyperparameters import Recipe
from lowshot.methods.cpaan.neighbour_sampling import Episode
from lowshot_ext import covariance_distance

LOSS_NAMES = ("discriminator", "adversarial", "cycle", "covariance")


def _squared_error(found: Tensor, wanted: Tensor) -> Tensor:
    return (found - wanted).square().sum(-1).mean()


def _adversarial_losses(
    discriminator: nn.Module, real: Tensor, fake: Tensor, prototypes: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor]:
    """The discriminator's loss and the generator's non-saturating one, for rows [C, n, D] of `classes` [C]."""
    # A class that was drawn twice must not compete with itself.
    twins = (classes[:, None] == classes) & ~torch.eye(len(classes), dtype=torch.bool, device=classes.device)
    on_real, on_fake = (
        logits.masked_fill(F.pad(twins, (0, 1))[:, None], -torch.inf).log_softmax(-1)
        for logits in discriminator(prototypes, real, fake)
    )
    return -on_real.diagonal(dim1=0, dim2=2).mean() - on_fake[..., -1].mean(), -on_fake.diagonal(dim1=0, dim2=2).mean()


class Objective(nn.Module):
    """The generators, the discriminators and the losses between them. With no cycle there is one of each."""

    def __init__(self, to_novel: Generator, dimensions: int, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.to_novel = to_novel
        if recipe.cycle_weight:
            self.to_base, self.noise = Generator(dimensions, recipe, recipe.noise_dimensions), MixtureNoise(recipe)
        self.discriminators = nn.ModuleList(
            Discriminator(dimensions, recipe) for _ in range(1 + bool(recipe.cycle_weight))
        )

    def forward(self, episode: Episode) -> tuple[Tensor, Tensor, Tensor]:
        """The discriminators' loss, the generators' loss, and the terms in LOSS_NAMES."""
        novel, base, recipe = episode.novel_prototypes, episode.base_prototypes, self.recipe
        fake_novel = self.to_novel(episode.base_rows, base, novel)
        numbers = torch.arange(len(novel), device=novel.device)
        games = [(episode.novel_rows.flatten(1, 2), fake_novel.flatten(1, 2), novel.flatten(0, 2), numbers)]
        cycle = covariance = novel.new_zeros(())

        if recipe.cycle_weight:
            noise = self.noise(episode.uniform, episode.normal)
            returned = self.to_base(torch.cat([episode.novel_rows, fake_novel], 2), novel, base, noise)
            fake_base, base_again = returned.split([episode.novel_rows.shape[2], episode.base_rows.shape[2]], 2)
            novel_again = self.to_novel(fake_base, base, novel)
            cycle = _squared_error(base_again, episode.base_rows) + _squared_error(novel_again, episode.novel_rows)
            classes = episode.base_classes.flatten()
            games.append((episode.base_rows.flatten(0, 1), fake_base.flatten(0, 1), base.flatten(0, 2), classes))

        if recipe.covariance_weight:
            # Source rows about their own class's prototype have the covariance that the paper mixes by similarity.
            sources = (episode.base_rows - base).flatten(1, 2)
            covariance = covariance_distance(sources, fake_novel.flatten(1, 2), recipe.rank).mean()

        losses = [_adversarial_losses(judge, *game) for judge, game in zip(self.discriminators, games, strict=True)]
        # Summed apart, so that each side's backward pass leaves out the other's loss.
        discriminator, adversarial = (torch.stack(side).sum() for side in zip(*losses, strict=True))
        generator = adversarial + recipe.cycle_weight * cycle + recipe.covariance_weight * covariance
        return discriminator, generator, torch.stack([discriminator, adversarial, cycle, covariance]).detach()
