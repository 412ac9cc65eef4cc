"""The settings of CP-AAN."""

from dataclasses import dataclass
from typing import Literal

from lowshot.methods.augmenting import Head
from lowshot.methods.interface import EpisodeCount
from lowshot.runtime.settings import Count, CountOrZero, NonNegative, Positive


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's."""

    episodes: EpisodeCount = 100_000
    novel_classes: Count = 20  # per episode
    shots: Count = 10
    base_rows: Count = 40  # translated into each novel class per episode
    neighbours: Count = 5  # base classes that those rows come from
    sampling: Literal["soft", "hard", "uniform"] = "soft"  # of those classes: NBS-S; "hard", NBS-H; or "uniform"
    head: Head = "prototype"  # or "linear"
    hidden: Count = 512
    noise_dimensions: Count = 100
    mixture_components: CountOrZero = 50
    learning_rate: Positive = 1e-4
    halvings: CountOrZero = 5  # the rate halves after each such share of the episodes
    cycle_weight: NonNegative = 5.0
    covariance_weight: NonNegative = 0.5
    rank: Count = 10
    # Departures from the paper.
    whitened: bool = False  # work in the covariance prior's space, and classify by cosine
    residual: bool = False  # the generators start as a shift from one prototype to the other
    unseen_real_rows: bool = False  # prototypes come from 1 to `shots` rows, and other rows are the real ones


RECIPES = {
    "paper": Recipe(),
    "default": Recipe(
        episodes=1500,
        novel_classes=8,
        base_rows=32,
        neighbours=4,
        hidden=256,
        whitened=True,
        residual=True,
        unseen_real_rows=True,
    ),
}

# The paper's variants, as changes to a recipe.
VARIANTS: dict[str, dict[str, float]] = {
    "c-gan": {"cycle_weight": 0.0, "mixture_components": 0, "covariance_weight": 0.0},
    "ccyc-gan": {"mixture_components": 0, "covariance_weight": 0.0},
    "cdeli-gan": {"covariance_weight": 0.0},
    "ccov-gan": {},
    "cpaan": {},
}
