"""The settings of CP-AAN."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's."""

    episodes: int = 100_000
    novel_classes: int = 20  # per episode
    shots: int = 10
    base_rows: int = 40  # translated into each novel class per episode
    neighbours: int = 5  # base classes that those rows come from
    sampling: str = "soft"  # of those classes: NBS-S; "hard", NBS-H; or "uniform"
    head: str = "prototype"  # or "linear"
    hidden: int = 512
    noise_dimensions: int = 100
    mixture_components: int = 50
    learning_rate: float = 1e-4
    halvings: int = 5  # the rate halves after each such share of the episodes
    cycle_weight: float = 5.0
    covariance_weight: float = 0.5
    rank: int = 10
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
