"""The settings of CP-AAN."""

from dataclasses import dataclass, replace

from lowshot.errors import check_choice, check_integer


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's."""

    episodes: int = 100_000
    novel_classes: int = 20  # per episode
    shots: int = 10
    base_rows: int = 40  # translated into each novel class per episode
    neighbours: int = 5  # base classes that those rows come from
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


def choose_recipe(name: str, episodes: int | None) -> Recipe:
    check_choice("recipe", name, RECIPES)
    if episodes is None:
        return RECIPES[name]
    check_integer("episodes", episodes, 0)
    return replace(RECIPES[name], episodes=int(episodes))
