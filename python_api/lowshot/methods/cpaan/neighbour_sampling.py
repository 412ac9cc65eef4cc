"""Episodes that mimic the low-shot problem among the base classes, by neighbourhood batch sampling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.methods.cpaan.hyperparameters import CPAANRecipe
from lowshot.methods.spaces import PlainSpace
from lowshot_ext import prototype_logits

# Episodes are drawn from this many rows, shared among the classes within limits for each.
_MAX_ROWS = 200_000
_MIN_ROWS_PER_CLASS = 50
_MAX_ROWS_PER_CLASS = 1000
# Under soft sampling, the log of how much likelier the nearest class is than the first one past the neighbours.
_NEIGHBOUR_LOG_ODDS = 2
# Rounding can leave a cumulative sum of weights just short of 1, and a draw must not fall past its end.
_ALMOST_ONE = 0.9999


def neighbour_weights(novel: Tensor, base: Tensor, recipe: CPAANRecipe, excluded: Tensor | None = None) -> Tensor:
    """How likely each base class is to be a novel class's source.

    Soft weights are the paper's similarity, equation 2, at a temperature that does not depend on the features' scale.

    Args:
        novel: prototypes [N, D].
        base: prototypes [B, D].
        recipe: gives `sampling` and `neighbours`.
        excluded: [B], true for classes that cannot be sources.

    Returns:
        [N, B], with rows that sum to 1.
    """
    logits = prototype_logits(novel, base)
    if excluded is not None:
        logits = logits.masked_fill(excluded, -math.inf)
    nearest = logits.topk(min(recipe.neighbours + 1, len(base))).values
    if recipe.sampling == "soft":
        best = nearest[:, :1]
        # With few classes, excluded ones can be among the nearest. Their infinite gaps do not count.
        gap = (best - nearest).nan_to_num(posinf=0).amax(-1, keepdim=True)
        return (_NEIGHBOUR_LOG_ODDS * (logits - best) / gap.clamp(min=1e-6)).softmax(-1)
    chosen = logits.isfinite()
    if recipe.sampling == "hard":
        chosen &= logits >= nearest[:, : recipe.neighbours].amin(-1, keepdim=True)
    return chosen / chosen.sum(-1, keepdim=True)


class TranslationEpisode(NamedTuple):
    """One training episode: N base classes that play novel ones, each paired with J others to translate rows from."""

    novel_prototypes: Tensor  # [N, 1, 1, D]
    novel_rows: Tensor  # [N, J, shots / J, D], shared out among the pairs
    base_classes: Tensor  # [N, J]
    base_prototypes: Tensor  # [N, J, 1, D]
    base_rows: Tensor  # [N, J, base_rows / J, D]
    uniform: Tensor  # [N, J, rows of both kinds], to make noise from
    normal: Tensor  # [N, J, rows of both kinds, noise_dimensions], likewise

    @property
    def centred_base_rows(self) -> Tensor:
        """[N, base_rows, D]: each novel class's source rows, less their own classes' prototypes."""
        return (self.base_rows - self.base_prototypes).flatten(1, 2)


class EpisodeSampler:
    """Draws CP-AAN's training episodes from the base classes.

    `draw` fills fixed buffers with random numbers, and `episode` is a function of those alone.
    So an episode has static shapes, never waits for the device, and depends only on its seed.

    Args:
        base: the prepared rows of the base classes.
        space: fitted to them.
        recipe: the settings.
        device: where to keep the rows.
    """

    def __init__(self, base: ClassRows, space: PlainSpace, recipe: CPAANRecipe, device: torch.device) -> None:
        self.recipe = recipe
        self.space = space
        self.prototypes = space(base.means.to(device))
        base = base.first(max(_MIN_ROWS_PER_CLASS, min(_MAX_ROWS_PER_CLASS, _MAX_ROWS // len(base))))
        self.rows = base.mapped(space, device)
        self.counts = base.counts.to(device)
        self.starts = base.starts.to(device)

        # Most classes must be left to play base ones, or the neighbours would not be near.
        self.novel_classes = max(1, min(recipe.novel_classes, len(base) // 3))
        self.novel_rows_per_pair = math.ceil(recipe.shots / recipe.neighbours)
        self.base_rows_per_pair = math.ceil(recipe.base_rows / recipe.neighbours)
        pairs = (self.novel_classes, recipe.neighbours)
        noisy_rows = (*pairs, self.novel_rows_per_pair + self.base_rows_per_pair)
        # The uniform numbers that each choice needs are views of one buffer, which one call fills.
        shapes = {
            "novel classes": (len(base),),
            "row order": (self.novel_classes, int(base.counts.max())),
            "shots": (self.novel_classes,),
            "base classes": pairs,
            "base rows": (*pairs, self.base_rows_per_pair),
            "noise": noisy_rows,
        }
        sizes = [math.prod(shape) for shape in shapes.values()]
        self.uniform = torch.empty(sum(sizes), device=device)
        parts = self.uniform.split(sizes)
        self.uniform_for = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        self.normal = torch.empty(*noisy_rows, recipe.noise_dimensions, device=device)
        self.generator = torch.Generator(device)

    def draw(self, seed: int) -> None:
        """Makes the next episode the one of `seed`."""
        self.generator.manual_seed(seed)
        self.uniform.uniform_(generator=self.generator)
        self.normal.normal_(generator=self.generator)

    def episode(self) -> TranslationEpisode:
        """Returns the episode last drawn."""
        novel_classes = self.uniform_for["novel classes"].topk(self.novel_classes).indices
        novel_prototypes, novel_rows = self._draw_novel_shots(novel_classes)
        base_classes = self._draw_base_classes(novel_classes, novel_prototypes)
        counts = self.counts[base_classes][..., None]
        ranks = (self.uniform_for["base rows"] * counts).long() % counts
        return TranslationEpisode(
            novel_prototypes=novel_prototypes[:, None, None],
            novel_rows=novel_rows,
            base_classes=base_classes,
            base_prototypes=self.prototypes[base_classes][:, :, None],
            base_rows=self.rows[self.starts[base_classes][..., None] + ranks],
            uniform=self.uniform_for["noise"],
            normal=self.normal,
        )

    def _draw_base_classes(self, novel_classes: Tensor, novel_prototypes: Tensor) -> Tensor:
        """The J sources [N, J] of each novel class. They are drawn by similarity, so the losses need no weights."""
        is_novel = torch.zeros_like(self.counts, dtype=torch.bool).scatter(0, novel_classes, True)
        weights = neighbour_weights(novel_prototypes, self.prototypes, self.recipe, is_novel)
        quantiles = self.uniform_for["base classes"] * _ALMOST_ONE
        return torch.searchsorted(weights.cumsum(-1), quantiles, right=True).clamp(max=len(self.counts) - 1)

    def _draw_novel_shots(self, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's prototype from a few shots, and the rows that the discriminator takes as real."""
        recipe = self.recipe
        counts = self.counts[classes][:, None]
        sort_keys = self.uniform_for["row order"]
        ranks = torch.arange(sort_keys.shape[1], device=classes.device)
        # Ranks past a class's last row sort to the end, where nothing reads them.
        shuffled = self.starts[classes][:, None] + sort_keys.masked_fill(ranks >= counts, math.inf).argsort(1)

        real_ranks = torch.arange(recipe.neighbours * self.novel_rows_per_pair, device=classes.device)
        if recipe.unseen_real_rows:
            log_uniform = (recipe.shots + 1) ** self.uniform_for["shots"][:, None]
            shots = log_uniform.long().minimum(counts // 2)
            real_ranks = shots + real_ranks % (counts - shots)
        else:
            shots = counts.clamp(max=recipe.shots)
            real_ranks = real_ranks % shots
        real_rows = self.rows[shuffled.gather(1, real_ranks)].unflatten(1, (recipe.neighbours, -1))

        # Every class reads the same number of rows, and those past its own number of shots get no weight.
        support_ranks = ranks[: recipe.shots]
        support = self.rows[shuffled.gather(1, support_ranks % counts)]
        weights = (support_ranks < shots) / shots
        means = (weights[:, None] @ support)[:, 0]
        return self.space.prototypes(means, shots[:, 0]), real_rows
