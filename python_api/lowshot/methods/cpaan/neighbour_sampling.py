"""Episodes that mimic the low-shot problem among the base classes, by neighbourhood batch sampling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.methods.cpaan.hyperparameters import Recipe
from lowshot.methods.spaces import PlainSpace
from lowshot_ext import prototype_logits

_MOST_ROWS_PER_CLASS, _MOST_ROWS = 1000, 200_000


def neighbour_weights(novel: Tensor, base: Tensor, recipe: Recipe, excluded: Tensor | None = None) -> Tensor:
    """How likely each base class is to be a novel class's source, [N, B].

    Soft weights are the paper's similarity (2), at a temperature that does not depend on the features' scale:
    the `neighbours + 1`-th nearest class is e^2 times less likely than the nearest.
    """
    logits = prototype_logits(novel, base)
    if excluded is not None:
        logits = logits.masked_fill(excluded, -math.inf)
    nearest = logits.topk(min(recipe.neighbours + 1, logits.shape[-1])).values
    if recipe.sampling == "soft":
        gaps = (nearest[:, :1] - nearest).nan_to_num(posinf=0).amax(-1, keepdim=True)
        return (2 * (logits - nearest[:, :1]) / gaps.clamp(min=1e-6)).softmax(-1)
    chosen = logits.isfinite()
    if recipe.sampling == "hard":
        chosen &= logits >= nearest[:, : recipe.neighbours].amin(-1, keepdim=True)
    return chosen / chosen.sum(-1, keepdim=True)


class Episode(NamedTuple):
    """N meta-novel classes, each paired with J base classes."""

    novel_prototypes: Tensor  # [N, 1, 1, D]
    novel_rows: Tensor  # [N, J, shots / J, D], shared out among the pairs
    base_classes: Tensor  # [N, J]
    base_prototypes: Tensor  # [N, J, 1, D]
    base_rows: Tensor  # [N, J, base_rows / J, D]
    uniform: Tensor  # [N, J, rows of both kinds], to make noise from
    normal: Tensor  # the same, by Z


class EpisodeSampler:
    """`draw` fills fixed buffers with random numbers, and `episode` is a function of those alone.

    So an episode has static shapes, never waits for the device, and depends only on its seed.
    """

    def __init__(self, base: ClassRows, space: PlainSpace, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.space = recipe, space
        self.prototypes = space(base.means.to(device))
        base = base.first(max(50, min(_MOST_ROWS_PER_CLASS, _MOST_ROWS // len(base))))
        self.rows = base.mapped(space, device)
        self.counts, self.starts = base.counts.to(device), base.starts.to(device)

        # Most classes must stay meta-base, or the neighbours would not be near.
        novel, pairs = max(1, min(recipe.novel_classes, len(base) // 3)), recipe.neighbours
        self.novel_per_pair, self.base_per_pair = math.ceil(recipe.shots / pairs), math.ceil(recipe.base_rows / pairs)
        both = self.novel_per_pair + self.base_per_pair
        self.shapes = [(len(base),), (novel, int(base.counts.max())), (novel,), (novel, pairs)]
        self.shapes += [(novel, pairs, self.base_per_pair), (novel, pairs, both)]
        self.uniform = torch.empty(sum(map(math.prod, self.shapes)), device=device)
        self.normal = torch.empty(novel, pairs, both, recipe.noise_dimensions, device=device)
        self.generator = torch.Generator(device)

    def draw(self, seed: int) -> None:
        self.generator.manual_seed(seed)
        self.uniform.uniform_(generator=self.generator)
        self.normal.normal_(generator=self.generator)

    def episode(self) -> Episode:
        parts = self.uniform.split([math.prod(shape) for shape in self.shapes])
        for_classes, for_order, for_shots, for_pairs, for_rows, for_noise = map(Tensor.view, parts, self.shapes)
        novel = for_classes.topk(len(for_shots)).indices
        prototypes, rows = self._meta_novel(novel, for_order, for_shots)

        is_novel = torch.zeros_like(for_classes, dtype=torch.bool).scatter(0, novel, True)
        weights = neighbour_weights(prototypes, self.prototypes, self.recipe, is_novel)
        # Classes are sampled by similarity, so the losses need no weights.
        sources = torch.searchsorted(weights.cumsum(-1), for_pairs * 0.9999, right=True).clamp(max=len(is_novel) - 1)
        counts = self.counts[sources][..., None]
        source_rows = self.rows[self.starts[sources][..., None] + (for_rows * counts).long() % counts]
        return Episode(
            prototypes[:, None, None],
            rows,
            sources,
            self.prototypes[sources][:, :, None],
            source_rows,
            for_noise,
            self.normal,
        )

    def _meta_novel(self, novel: Tensor, for_order: Tensor, for_shots: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's prototype from a few shots, and the rows that the discriminator takes as real."""
        recipe, counts = self.recipe, self.counts[novel][:, None]
        places = torch.arange(for_order.shape[1], device=novel.device)
        shuffled = self.starts[novel][:, None] + for_order.masked_fill(places >= counts, 2).argsort(1)
        real = torch.arange(recipe.neighbours * self.novel_per_pair, device=novel.device)
        if recipe.unseen_real_rows:
            shots = ((recipe.shots + 1) ** for_shots[:, None]).long().minimum(counts // 2)
            real = shots + real % (counts - shots)
        else:
            shots = counts.clamp(max=recipe.shots)
            real = real % shots
        support = places[: recipe.shots]
        shares = (support < shots) / shots
        means = (shares[:, None] @ self.rows[shuffled.gather(1, support % counts)])[:, 0]
        return self.space.prototypes(means, shots[:, 0]), self.rows[shuffled.gather(1, real)].unflatten(
            1, (recipe.neighbours, -1)
        )
