"""The cCov-GAN objective, equation 10 of the paper. The other variants leave terms out."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.methods.cpaan.class_covariances import ClassCovariances
from lowshot.methods.cpaan.gan import Discriminator, Generator, MixtureNoise
from lowshot.methods.cpaan.hyperparameters import CPAANRecipe
from lowshot.methods.cpaan.neighbour_sampling import TranslationEpisode
from lowshot_ext import covariance_distance

LOSS_NAMES = ("discriminator", "adversarial", "cycle", "covariance")


class Losses(NamedTuple):
    """One episode's losses: what each side minimises, and the unweighted terms in `LOSS_NAMES`, for the history."""

    discriminator: Tensor
    generator: Tensor
    terms: Tensor


class Objective(nn.Module):
    """The generators, the discriminators and the losses between them. With no cycle there is one of each.

    Args:
        to_novel: the generator of novel rows, which the method keeps after training.
        dimensions: the number of features.
        recipe: the settings.
        covariances: the base classes', for the per-pair covariance loss. With None the loss is pooled.
    """

    def __init__(
        self, to_novel: Generator, dimensions: int, recipe: CPAANRecipe, covariances: ClassCovariances | None = None
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.covariances = covariances
        self.to_novel = to_novel
        if recipe.cycle_weight:
            self.to_base = Generator(dimensions, recipe, recipe.noise_dimensions)
            self.noise = MixtureNoise(recipe)
        # The first tells real novel rows from generated ones, and the second does so for base rows.
        count = 2 if recipe.cycle_weight else 1
        self.discriminators = nn.ModuleList(Discriminator(dimensions, recipe) for _ in range(count))

    def forward(self, episode: TranslationEpisode) -> Losses:
        """Computes both sides' losses on `episode` in one pass."""
        recipe = self.recipe
        fake_novel = self.to_novel(episode.base_rows, episode.base_prototypes, episode.novel_prototypes)
        zero = fake_novel.new_zeros(())
        fake_base, cycle = self._cycle_loss(episode, fake_novel) if recipe.cycle_weight else (None, zero)
        covariance = self.covariance_loss(episode, fake_novel) if recipe.covariance_weight else zero

        discriminator, adversarial = _adversarial_losses(
            self.discriminators[0],
            real=episode.novel_rows.flatten(1, 2),
            fake=fake_novel.flatten(1, 2),
            prototypes=episode.novel_prototypes.flatten(0, 2),
            classes=torch.arange(len(fake_novel), device=fake_novel.device),
        )
        if fake_base is not None:
            base_discriminator, base_adversarial = _adversarial_losses(
                self.discriminators[1],
                real=episode.base_rows.flatten(0, 1),
                fake=fake_base.flatten(0, 1),
                prototypes=episode.base_prototypes.flatten(0, 2),
                classes=episode.base_classes.flatten(),
            )
            discriminator = discriminator + base_discriminator
            adversarial = adversarial + base_adversarial

        generator = adversarial + recipe.cycle_weight * cycle + recipe.covariance_weight * covariance
        terms = torch.stack([discriminator, adversarial, cycle, covariance]).detach()
        return Losses(discriminator, generator, terms)

    def covariance_loss(self, episode: TranslationEpisode, fake_novel: Tensor) -> Tensor:
        """Equation 9, or its pooled form.

        Args:
            episode: the classes and their rows.
            fake_novel: [N, J, rows, D], the episode's base rows translated into its novel classes.

        Returns:
            A scalar. The base classes were drawn with the chances that equation 9 weights by, so it is a plain mean.
        """
        generated = fake_novel.flatten(1, 2)
        if self.covariances is None:
            return covariance_distance(episode.centred_base_rows, generated, self.recipe.rank).mean()
        return self.covariances.distances(episode.base_classes, generated, self.recipe.rank).mean()

    def _cycle_loss(self, episode: TranslationEpisode, fake_novel: Tensor) -> tuple[Tensor, Tensor]:
        """The novel rows translated into base classes, and the loss of equations 5 and 6."""
        novel = episode.novel_prototypes
        base = episode.base_prototypes
        noise = self.noise(episode.uniform, episode.normal)
        # Real and generated novel rows go back to the base classes in one batch.
        returned = self.to_base(torch.cat([episode.novel_rows, fake_novel], 2), novel, base, noise)
        fake_base, base_again = returned.split([episode.novel_rows.shape[2], fake_novel.shape[2]], 2)
        novel_again = self.to_novel(fake_base, base, novel)
        loss = _squared_error(base_again, episode.base_rows) + _squared_error(novel_again, episode.novel_rows)
        return fake_base, loss


def _squared_error(rows: Tensor, targets: Tensor) -> Tensor:
    return (rows - targets).square().sum(-1).mean()


def _adversarial_losses(
    discriminator: nn.Module, real: Tensor, fake: Tensor, prototypes: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor]:
    """The discriminator's loss and the generator's non-saturating one, for rows [C, n, D] of `classes` [C]."""
    # A class that was drawn twice must not compete with itself.
    is_repeat = (classes[:, None] == classes) & ~torch.eye(len(classes), dtype=torch.bool, device=classes.device)
    ignored = F.pad(is_repeat, (0, 1))[:, None]
    real_logits, fake_logits = discriminator(prototypes, real, fake)
    real_log_probabilities = real_logits.masked_fill(ignored, -torch.inf).log_softmax(-1)
    fake_log_probabilities = fake_logits.masked_fill(ignored, -torch.inf).log_softmax(-1)

    real_as_own_class = real_log_probabilities.diagonal(dim1=0, dim2=2).mean()
    fake_as_own_class = fake_log_probabilities.diagonal(dim1=0, dim2=2).mean()
    fake_as_generated = fake_log_probabilities[..., -1].mean()
    return -real_as_own_class - fake_as_generated, -fake_as_own_class
