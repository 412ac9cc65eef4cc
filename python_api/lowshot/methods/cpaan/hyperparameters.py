"""The settings of CP-AAN."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from lowshot.methods.augmenting import Head
from lowshot.methods.interface import EpisodeCount
from lowshot.runtime.settings import Count, CountOrZero, NonNegative, Positive


@dataclass(frozen=True)
class CPAANRecipe:
    """Every setting of CP-AAN. A saved model or checkpoint that lacks one gets its default, so none may change.

    The defaults are the paper's, but for `covariance_loss`. `RECIPES` has the recipes that users choose from.

    Args:
        episodes: training steps.
        novel_classes: base classes that play novel ones in an episode, up to a third of all.
        shots: rows of each.
        base_rows: rows that are translated into each.
        neighbours: base classes drawn to supply those rows.
        sampling: how they are drawn: "soft" is NBS-S, "hard" is NBS-H, and "uniform" ignores similarity.
        head: the final classifier.
        hidden: the width of every network.
        noise_dimensions: the size of the noise that the generator of base rows takes.
        mixture_components: Gaussians that the noise comes from. With 0 it is standard Gaussian.
        learning_rate: Adam's, at the start.
        halvings: training has this many equal stages, and the rate halves from each to the next.
        cycle_weight: of the cycle loss. With 0 there is no generator of base rows.
        covariance_weight: of the covariance loss.
        rank: the m of its Ky Fan m-norm.
        whitened: whether to work in the covariance prior's space, and classify by cosine.
        residual: whether the generators start as a shift from one prototype to the other.
        unseen_real_rows: whether prototypes come from 1 to `shots` rows, and other rows are the real ones.
        covariance_loss: "per-pair" compares a novel class's generated rows with each source class's whole covariance,
            as equations 8 and 9 do. "pooled" compares them, once, with the rows that they were made from.
        shrinkage_correction: whether "per-pair" makes up for the narrow spread that it rewards in so few rows.
    """

    episodes: EpisodeCount = 100_000
    novel_classes: Count = 20
    shots: Count = 10
    base_rows: Count = 40
    neighbours: Count = 5
    sampling: Literal["soft", "hard", "uniform"] = "soft"
    head: Head = "prototype"
    hidden: Count = 512
    noise_dimensions: Count = 100
    mixture_components: CountOrZero = 50
    learning_rate: Positive = 1e-4
    halvings: CountOrZero = 5
    cycle_weight: NonNegative = 5.0
    covariance_weight: NonNegative = 0.5
    rank: Count = 10
    whitened: bool = False
    residual: bool = False
    unseen_real_rows: bool = False
    covariance_loss: Literal["pooled", "per-pair"] = "pooled"
    shrinkage_correction: bool = False


# A checkpoint of format 1 holds only a checksum of its recipe, so these two must never change.
_VERSION_1_RECIPES = {
    "paper": CPAANRecipe(),
    "default": CPAANRecipe(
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
_ADDED_SINCE_VERSION_1 = ("covariance_loss", "shrinkage_correction")

RECIPES = {
    "paper": CPAANRecipe(covariance_loss="per-pair"),
    "default": _VERSION_1_RECIPES["default"],
}

# The paper's variants, as changes to a recipe.
VARIANTS: dict[str, dict[str, float]] = {
    "c-gan": {"cycle_weight": 0.0, "mixture_components": 0, "covariance_weight": 0.0},
    "ccyc-gan": {"mixture_components": 0, "covariance_weight": 0.0},
    "cdeli-gan": {"covariance_weight": 0.0},
    "ccov-gan": {},
    "cpaan": {},
}


def version_1_settings(requested: dict[str, Any]) -> dict[str, Any] | None:
    """Works out what a request meant when checkpoints had format 1.

    Args:
        requested: `Method.requested`.

    Returns:
        The settings that existed then, in their order. None if the request is for something that did not.
    """
    original = asdict(_VERSION_1_RECIPES[requested.get("recipe", "paper")])
    settings = {key: requested.get(key, value) for key, value in original.items()}
    if any(settings[key] != original[key] for key in _ADDED_SINCE_VERSION_1):
        return None
    return {key: value for key, value in settings.items() if key not in _ADDED_SINCE_VERSION_1}
