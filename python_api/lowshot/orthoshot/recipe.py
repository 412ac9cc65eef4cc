"""The settings of backbone training."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from lowshot.errors import InputError, check_choice, check_integer

IMAGE_AUGMENTATIONS = ("crop", "flip", "selfmix", "cutmix", "mixup")
_CHOICES = {
    "head": ("prototypes", "r2d2", "linear"),
    "optimiser": ("adamw", "sgd"),
    "support": IMAGE_AUGMENTATIONS,
    "query": IMAGE_AUGMENTATIONS,
    "task": ("rotate", "blend", "union"),
}


@dataclass(frozen=True)
class Recipe:
    head: str = "prototypes"  # "linear" is plain classification, in which every image is a query
    ways: int = 15
    shots: int = 3
    queries: int = 3
    support: tuple[str, ...] = ()  # augmentations of the support images, in order
    query: tuple[str, ...] = ()
    task: tuple[str, ...] = ()
    task_chance: float = 0.25  # that each task augmentation changes a class
    maxup: int = 1  # learn from the worst of so many augmentations
    penalty: float = 0.0  # times each layer's penalty for each of its singular values
    optimiser: str = "adamw"
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    # The paper's study of diversity. 0 is no cap.
    support_images: int = 0  # distinct ones of each class
    query_images: int = 0
    classes: int = 0


_CROP_AND_FLIP = ("crop", "flip")
RECIPES = {
    "plain": Recipe(),
    # In a short run, plain classification learns more from each image than episodes do.
    "photos": Recipe(
        head="linear", ways=32, shots=2, queries=2, support=_CROP_AND_FLIP, query=_CROP_AND_FLIP, penalty=0.1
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
        learning_rate=0.1,
        weight_decay=2e-5,
    ),
}
# A pretrained network is far from orthogonal, and has much to lose.
FINE_TUNING = {"learning_rate": 5e-5, "penalty": 0.0, "optimiser": "adamw"}


def _checked(name: str, value: Any, default: object) -> object:
    if isinstance(default, tuple):
        words = value.replace(",", " ").lower().split() if isinstance(value, str) else list(value)
        for word in (words := [word for word in words if word != "none"]):
            check_choice(f"a {name} augmentation", word, _CHOICES[name])
        return tuple(words)
    if isinstance(default, str):
        check_choice(name, value, _CHOICES[name])
        return value
    if isinstance(default, int):
        check_integer(name, value, 2 if name == "ways" else min(1, default))
        return int(value)
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a number of at least 0, got {value!r}")
    return float(value)


def changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """None leaves a setting as it is."""
    defaults = {field.name: field.default for field in fields(Recipe)}
    for name in changes:
        check_choice("a setting", name, defaults)
    given: dict[str, Any] = {
        name: _checked(name, value, defaults[name]) for name, value in changes.items() if value is not None
    }
    recipe = replace(recipe, **given)
    if recipe.head == "linear" and (
        given.get("support") or recipe.support_images or {"blend", "union"} & set(recipe.task)
    ):
        raise InputError("head 'linear' has no support images, and no classes to blend or unite; use head 'prototypes'")
    return recipe
