"""The CP-AAN paper's Figure 3: four variants on a spiral, with two base classes and four shots of two novel ones.

usage: python examples/spiral.py [PICTURE.png] [EPISODES]
"""

import sys
from dataclasses import replace

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lowshot.methods.cpaan.gan import Generator
from lowshot.methods.cpaan.hyperparameters import VARIANTS, Recipe
from lowshot.methods.cpaan.meta_training import Trainer
from lowshot.methods.cpaan.neighbour_sampling import Episode
from lowshot.methods.cpaan.objective import Objective
from lowshot.methods.interface import Run

TITLES = {"c-gan": "c-GAN", "ccyc-gan": "cCyc-GAN", "cdeli-gan": "cDeLi-GAN", "ccov-gan": "cCov-GAN"}
COLOURS = ("tab:blue", "tab:green", "tab:red", "tab:orange")


def spiral(rows: int) -> Tensor:
    """[4, rows, 2]: the top, bottom, left and right arms."""
    along = torch.rand(4, rows)
    angle = torch.tensor([0.5, 1.5, 1, 0])[:, None] * torch.pi + 1.6 * (along - 0.5)
    return torch.stack([angle.cos(), angle.sin()], -1) * (2 + 4 * along)[..., None] + 0.25 * torch.randn(4, rows, 2)


class SpiralEpisodes:
    """Two base classes are too few to rehearse on, so each episode pairs them with the novel shots themselves."""

    def __init__(self, base: Tensor, shots: Tensor, noise_dimensions: int) -> None:
        self.rows, self.shots, self.noise_dimensions = base, shots, noise_dimensions

    def draw(self, seed: int) -> None:
        torch.manual_seed(seed)

    def episode(self, count: int = 32) -> Episode:
        classes, both = torch.tensor([[0, 1], [0, 1]]), count + self.shots.shape[1]
        return Episode(
            novel_prototypes=self.shots.mean(1)[:, None, None],
            novel_rows=self.shots[:, None].expand(-1, 2, -1, -1),
            base_classes=classes,
            base_prototypes=self.rows.mean(1)[classes][:, :, None],
            base_rows=self.rows[classes[..., None], torch.randint(self.rows.shape[1], (2, 2, count))],
            uniform=torch.rand(2, 2, both),
            normal=torch.randn(2, 2, both, self.noise_dimensions),
        )


def main(path: str = "spiral.png", episodes: str = "2000") -> None:
    torch.manual_seed(0)
    real = spiral(400)
    recipe = Recipe(int(episodes), hidden=64, noise_dimensions=4, mixture_components=8, learning_rate=1e-3, rank=2)
    sampler = SpiralEpisodes(real[:2], real[2:, :4], recipe.noise_dimensions)
    figure = Figure((15, 3.3), layout="constrained")
    panels = figure.subplots(1, 5, sharex=True, sharey=True)
    for axes, title in zip(panels, ["Real rows, and the shots", *TITLES.values()], strict=True):
        for arm, rows in enumerate(real):
            axes.scatter(*rows.T, 5, COLOURS[arm], alpha=0.6 if arm < 2 and axes is panels[0] else 0.1, linewidths=0)
        axes.scatter(*sampler.shots.flatten(0, 1).T, 40, "black", marker="x", zorder=3)
        axes.set(title=title, xticks=[], yticks=[], aspect="equal")

    for axes, name in zip(panels[1:], TITLES, strict=True):
        variant = replace(recipe, **VARIANTS[name])
        objective = Objective(Generator(2, variant), 2, variant)
        Trainer(objective, sampler, seed=0).train(Run(), name)
        with torch.no_grad():
            shown = sampler.episode(150)
            novel = objective.to_novel(shown.base_rows, shown.base_prototypes, shown.novel_prototypes)
            arms = dict(enumerate(novel, 2))
            if variant.cycle_weight:  # and back again
                noise = objective.noise(shown.uniform, shown.normal)[:, :, :150]
                arms |= enumerate(
                    objective.to_base(novel, shown.novel_prototypes, shown.base_prototypes, noise).unbind(1)
                )
        for arm, rows in arms.items():
            axes.scatter(*rows.flatten(0, 1).T, 5, COLOURS[arm], linewidths=0)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:])
