"""The CP-AAN paper's Figure 3: four variants on a spiral, with two base classes and four shots of two novel ones.

usage: python examples/spiral.py [PICTURE.png] [EPISODES]
"""

import sys
from dataclasses import replace

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lowshot.methods.cpaan.class_covariances import ClassCovariances
from lowshot.methods.cpaan.gan import Generator
from lowshot.methods.cpaan.hyperparameters import RECIPES, VARIANTS, CPAANRecipe
from lowshot.methods.cpaan.meta_training import CPAANTrainer
from lowshot.methods.cpaan.neighbour_sampling import TranslationEpisode
from lowshot.methods.cpaan.objective import Objective

TITLES = {"c-gan": "c-GAN", "ccyc-gan": "cCyc-GAN", "cdeli-gan": "cDeLi-GAN", "ccov-gan": "cCov-GAN"}
BASE_COLOURS = ("tab:blue", "tab:green")
NOVEL_COLOURS = ("tab:red", "tab:orange")
DIMENSIONS = 2
ROWS_PER_ARM = 400
SHOTS = 4
TRAINING_ROWS_PER_PAIR = 32
SHOWN_ROWS_PER_PAIR = 150


def spiral() -> Tensor:
    """Rows [4, ROWS_PER_ARM, 2] of the top, bottom, left and right arms."""
    along = torch.rand(4, ROWS_PER_ARM)
    angle = torch.tensor([0.5, 1.5, 1, 0])[:, None] * torch.pi + 1.6 * (along - 0.5)
    radius = 2 + 4 * along
    curve = torch.stack([angle.cos(), angle.sin()], -1) * radius[..., None]
    return curve + 0.25 * torch.randn(4, ROWS_PER_ARM, DIMENSIONS)


class SpiralEpisodes:
    """Two base classes are too few to hold some out, so each episode pairs them with the novel shots themselves."""

    def __init__(self, base: Tensor, shots: Tensor, noise_dimensions: int) -> None:
        self.rows = base
        self.shots = shots
        self.noise_dimensions = noise_dimensions

    def draw(self, seed: int) -> None:
        torch.manual_seed(seed)

    def episode(self, rows_per_pair: int = TRAINING_ROWS_PER_PAIR) -> TranslationEpisode:
        base_classes = torch.tensor([[0, 1], [0, 1]])
        drawn = torch.randint(ROWS_PER_ARM, (2, 2, rows_per_pair))
        return TranslationEpisode(
            novel_prototypes=self.shots.mean(1)[:, None, None],
            novel_rows=self.shots[:, None].expand(-1, 2, -1, -1),
            base_classes=base_classes,
            base_prototypes=self.rows.mean(1)[base_classes][:, :, None],
            base_rows=self.rows[base_classes[..., None], drawn],
            uniform=torch.rand(2, 2, rows_per_pair + SHOTS),
            normal=torch.randn(2, 2, rows_per_pair + SHOTS, self.noise_dimensions),
        )


def train(recipe: CPAANRecipe, sampler: SpiralEpisodes) -> Objective:
    counts = torch.tensor([ROWS_PER_ARM, ROWS_PER_ARM])
    covariances = ClassCovariances(sampler.rows, counts, DIMENSIONS, 2 * TRAINING_ROWS_PER_PAIR, torch.device("cpu"))
    objective = Objective(Generator(DIMENSIONS, recipe), DIMENSIONS, recipe, covariances)
    CPAANTrainer(objective, sampler, seed=0).train()
    return objective


def draw_arms(axes: Axes, arms: Tensor, colours: tuple[str, ...], alpha: float = 1.0) -> None:
    for rows, colour in zip(arms, colours, strict=True):
        x, y = rows.reshape(-1, DIMENSIONS).T
        axes.scatter(x, y, s=5, color=colour, alpha=alpha, linewidths=0)


@torch.no_grad()
def draw_generated(axes: Axes, objective: Objective, episode: TranslationEpisode) -> None:
    novel = objective.to_novel(episode.base_rows, episode.base_prototypes, episode.novel_prototypes)
    draw_arms(axes, novel, NOVEL_COLOURS)
    if objective.recipe.cycle_weight:
        noise = objective.noise(episode.uniform, episode.normal)[:, :, :SHOWN_ROWS_PER_PAIR]
        base_again = objective.to_base(novel, episode.novel_prototypes, episode.base_prototypes, noise)
        draw_arms(axes, base_again.transpose(0, 1), BASE_COLOURS)


def main(path: str = "spiral.png", episodes: str = "2000") -> None:
    torch.manual_seed(0)
    base, novel = spiral().split(2)
    recipe = replace(
        RECIPES["paper"],
        episodes=int(episodes),
        hidden=64,
        noise_dimensions=4,
        mixture_components=8,
        learning_rate=1e-3,
        rank=2,
    )
    sampler = SpiralEpisodes(base, novel[:, :SHOTS], recipe.noise_dimensions)

    figure = Figure((15, 3.3), layout="constrained")
    panels = figure.subplots(1, 5, sharex=True, sharey=True)
    for axes, title in zip(panels, ["Real rows, and the shots", *TITLES.values()], strict=True):
        draw_arms(axes, base, BASE_COLOURS, alpha=0.6 if axes is panels[0] else 0.1)
        draw_arms(axes, novel, NOVEL_COLOURS, alpha=0.1)
        axes.scatter(*sampler.shots.flatten(0, 1).T, s=40, color="black", marker="x", zorder=3)
        axes.set(title=title, xticks=[], yticks=[], aspect="equal")
    for axes, variant in zip(panels[1:], TITLES, strict=True):
        objective = train(replace(recipe, **VARIANTS[variant]), sampler)
        draw_generated(axes, objective, sampler.episode(SHOWN_ROWS_PER_PAIR))
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:])
