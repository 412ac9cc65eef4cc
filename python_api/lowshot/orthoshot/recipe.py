"""The settings of backbone training, and the recipes that come with lowshot."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from lowshot.errors import InputError
from lowshot.runtime.settings import Bounds, Count, CountOrZero, NonNegative, check_settings, declared_settings

_ImageAugmentations = tuple[Literal["crop", "flip", "selfmix", "cutmix", "mixup"], ...]
_Cap = Annotated[int, Bounds(at_least=0)]


@dataclass(frozen=True)
class Recipe:
    """How a backbone is trained. Checkpoints hold these fields, so a new one's default must be what was done before.

    Args:
        head: "prototypes" and "r2d2" learn from episodes. "softmax" and "linear" classify every image among all the
            training classes: by a plain linear layer, and by scaled cosines.
        ways: the classes in a step.
        shots: the support images of each. A head that classifies takes them as queries too.
        queries: the query images of each.
        support: augmentations of the support images, in order: any of crop, flip, selfmix, cutmix and mixup.
        query: the same, for the queries.
        task: augmentations that make new classes: any of rotate, blend and union.
        task_chance: the chance that each of those changes a class.
        maxup: learn from the hardest of so many augmentations, as in Meta-MaxUp.
        penalty: the weight of each layer's orthogonality penalty, for each of its singular values.
        optimiser: "adamw", or "sgd" with a momentum of 0.9.
        learning_rate: at its highest.
        weight_decay: as the optimiser defines it.
        support_images: a cap on each class's distinct support images, for the paper's study of diversity. 0 is none.
        query_images: the same, for its queries.
        classes: the same, for the training classes.
        batch: if not 0, a step is so many images, each of a class drawn afresh. Only a head that classifies takes it.
        nesterov: whether SGD's momentum is Nesterov's.
        decay_biases: whether biases and batch norm's parameters decay too.
        centre: whether the backbone subtracts the training images' mean feature. A timm network cannot.
        mirror: whether the backbone averages an image's features with its mirror image's.
    """

    head: Literal["prototypes", "r2d2", "linear", "softmax"] = "prototypes"
    ways: Annotated[int, Bounds(at_least=2)] = 15
    shots: Count = 3
    queries: Count = 3
    support: _ImageAugmentations = ()
    query: _ImageAugmentations = ()
    task: tuple[Literal["rotate", "blend", "union"], ...] = ()
    task_chance: Annotated[float, Bounds(at_least=0, at_most=1)] = 0.25
    maxup: Count = 1
    penalty: NonNegative = 0.0
    optimiser: Literal["adamw", "sgd"] = "adamw"
    learning_rate: NonNegative = 3e-3
    weight_decay: NonNegative = 0.05
    support_images: _Cap = 0
    query_images: _Cap = 0
    classes: _Cap = 0
    batch: CountOrZero = 0
    nesterov: bool = True
    decay_biases: bool = False
    centre: bool = False
    mirror: bool = False

    @property
    def classifies(self) -> bool:
        """Whether the head knows the training classes, and so needs no support images."""
        return self.head in ("linear", "softmax")

    @property
    def classes_per_way(self) -> int:
        """2 if a way may be made of two classes, and otherwise 1."""
        return 2 if "blend" in self.task or "union" in self.task else 1


_CROP_AND_FLIP: _ImageAugmentations = ("crop", "flip")
# In a short run, plain classification learns more from each image than episodes do, and CutMix only slows it.
_PHOTOS = Recipe(
    head="softmax",
    batch=64,
    query=_CROP_AND_FLIP,
    task=("rotate",),
    centre=True,
    mirror=True,
    # These serve anyone who changes to a head that learns from episodes.
    ways=32,
    shots=2,
    queries=2,
    support=_CROP_AND_FLIP,
)
RECIPES = {
    "plain": Recipe(),
    "photos": _PHOTOS,
    "photos-long": replace(
        _PHOTOS,
        batch=256,
        query=(*_CROP_AND_FLIP, "cutmix"),
        task_chance=0.5,
        optimiser="sgd",
        learning_rate=0.1,
        weight_decay=5e-4,
        decay_biases=True,
    ),
    # A mirrored character is another character, and a turned one is a good new class.
    "characters": Recipe(
        ways=40, shots=1, queries=2, support=("crop",), query=("crop",), task=("rotate",), task_chance=0.75
    ),
    "paper": Recipe(
        head="r2d2",
        ways=5,
        shots=15,
        queries=6,
        support=(*_CROP_AND_FLIP, "selfmix"),
        query=(*_CROP_AND_FLIP, "cutmix"),
        task=("rotate",),
        penalty=0.1,
        optimiser="sgd",
        nesterov=False,
        learning_rate=0.1,
        weight_decay=2e-5,
    ),
}


def fine_tuning(recipe: Recipe) -> Recipe:
    """Returns `recipe` made gentle, for a pretrained network, which is far from orthogonal and has much to lose."""
    if recipe.classifies:
        # Cosines suit features of any scale, and turned classes would teach it what it has never needed.
        recipe = replace(recipe, head="linear", task=())
    return replace(recipe, learning_rate=5e-5, penalty=0.0, optimiser="adamw", centre=False, mirror=False)


def checked_changes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `settings` as values of Recipe's fields. They may come as text, and None leaves one out."""
    given = {name: value for name, value in settings.items() if value is not None}
    return check_settings(declared_settings(Recipe), given)


def with_changes(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Changes a recipe, along with whatever the changes rule out.

    Args:
        recipe: the one to start from.
        changes: from `checked_changes`.

    Returns:
        The new recipe.

    Raises:
        InputError: if its settings contradict each other.

    Example:
        >>> recipe = with_changes(RECIPES["photos"], checked_changes({"head": "r2d2", "query": "crop"}))
        >>> recipe.batch, recipe.mirror
        (0, False)
    """
    recipe = replace(recipe, **changes)
    sizes_an_episode = not changes.keys().isdisjoint({"ways", "shots", "queries"})
    if sizes_an_episode or not recipe.classifies:
        if changes.get("batch"):
            raise InputError("batch is for head 'softmax' or 'linear', and takes the place of ways, shots and queries")
        recipe = replace(recipe, batch=0)
    # Someone who trains without flips may need to tell left from right.
    if "mirror" not in changes and "flip" not in recipe.query:
        recipe = replace(recipe, mirror=False)

    if recipe.classifies and (changes.get("support") or recipe.support_images or recipe.classes_per_way > 1):
        raise InputError(
            f"head {recipe.head!r} has no support images, and no classes to blend or unite; use head 'prototypes'"
        )
    if 0 < recipe.support_images < recipe.shots:
        raise InputError(f"support_images is {recipe.support_images}, but an episode takes {recipe.shots} of a class")
    if 0 < recipe.query_images < recipe.queries and not recipe.batch:
        raise InputError(f"query_images is {recipe.query_images}, but an episode takes {recipe.queries} of a class")
    return recipe
