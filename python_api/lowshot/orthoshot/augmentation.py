"""Augments an episode's support images, queries and classes, in batches on the images' device.

Random numbers come from torch's global generators, which the trainer seeds at each step.
torchvision's crop and flip treat a whole batch alike, so only its CutMix and MixUp are used.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.errors import images_extra
from lowshot.orthoshot.recipe import Recipe

with images_extra():
    from torchvision.transforms import v2

MIXING_CHANCE = 0.5


class Labelled(NamedTuple):
    images: Tensor  # [n, 3, size, size]
    targets: Tensor  # [n, ways], each row summing to 1


class Episode(NamedTuple):
    support: Labelled
    queries: Labelled
    classes: Tensor  # 4 * class + quarter turns, for each way


def _chance(count: int, chance: float, like: Tensor) -> Tensor:
    """[count, 1, 1, 1]"""
    return torch.rand(count, 1, 1, 1, device=like.device) < chance


def _gathered(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each image's pixels from the given rows and columns, which broadcast to [n, size, size]."""
    count, channels, size, _ = images.shape
    places = (torch.arange(count, device=images.device)[:, None, None] * size + rows) * size + columns
    pixels = images.permute(0, 2, 3, 1).reshape(-1, channels)
    return pixels.index_select(0, places.flatten()).view(count, size, size, channels).permute(0, 3, 1, 2)


def crop(batch: Labelled) -> Labelled:
    """Shifts each image by up to 4 pixels of 32, or 8 of 84, and repeats its edge."""
    count, _, size, _ = batch.images.shape
    reach, device = max(1, min(size // 8, 4 + (size - 32) // 13)), batch.images.device
    shifts = torch.randint(-reach, reach + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(size, device=device) + shifts).clamp(0, size - 1)
    return Labelled(_gathered(batch.images, rows[:, :, None], columns[:, None]), batch.targets)


def flip(batch: Labelled) -> Labelled:
    images = batch.images
    return Labelled(torch.where(_chance(len(images), 0.5, images), images.flip(-1), images), batch.targets)


def selfmix(batch: Labelled) -> Labelled:
    """Copies a patch of half the side to another place in the same image."""
    count, _, size, _ = batch.images.shape
    line, half = torch.arange(size, device=batch.images.device), size // 2
    source, target = torch.randint(size - half + 1, (2, 2, count, 1), device=line.device)
    within, moved = (line >= target) & (line < target + half), line + source - target
    inside = within[0][:, :, None] & within[1][:, None] & _chance(count, MIXING_CHANCE, line)[:, 0]
    rows, columns = (
        torch.where(inside, moved[0][:, :, None], line[:, None]),
        torch.where(inside, moved[1][:, None], line),
    )
    return Labelled(_gathered(batch.images, rows, columns), batch.targets)


def _mixed(transform: Callable[..., tuple[Tensor, Tensor]]) -> Callable[[Labelled], Labelled]:
    def mix(batch: Labelled) -> Labelled:
        if torch.rand(()) >= MIXING_CHANCE:
            return batch
        # torchvision mixes each image with the one before, which would be of its own class.
        order = torch.randperm(len(batch.images), device=batch.images.device)
        return Labelled(*transform(batch.images[order], batch.targets[order]))

    return mix


AUGMENTATIONS = {
    "crop": crop,
    "flip": flip,
    "selfmix": selfmix,
    "cutmix": _mixed(v2.CutMix(alpha=2.0)),
    "mixup": _mixed(v2.MixUp(alpha=1.0)),
}


def _new_classes(images: Tensor, ways: int, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """From [classes, n, 3, size, size]: the ways' images, changed alike in support and queries, and their turns."""
    images, partners, turns = images[:ways], images[ways:], torch.zeros(ways, dtype=torch.int64)
    for name in recipe.task:
        chosen = torch.rand(ways) < recipe.task_chance
        if name == "rotate":
            more = chosen * torch.randint(1, 4, (ways,))
            images, turns = images.clone(), (turns + more) % 4
            for turn in (1, 2, 3):
                turned = (more == turn).nonzero()[:, 0].to(images.device)
                images[turned] = images[turned].rot90(turn, (-2, -1))
        else:
            shares = torch.rand(ways, 1) / 2 if name == "blend" else torch.rand(images.shape[:2]).round()
            images = images.lerp(partners, (shares * chosen[:, None]).to(images)[..., None, None, None])
    return images, turns


def augment(images: Tensor, classes: Tensor, ways: int, recipe: Recipe) -> Episode:
    """`images` is [classes, shots + queries, 3, size, size]."""
    images, turns = _new_classes(images, ways, recipe)
    shots, parts = 0 if recipe.head == "linear" else recipe.shots, []
    for part, names in ((images[:, :shots], recipe.support if shots else ()), (images[:, shots:], recipe.query)):
        labels = torch.arange(ways, device=images.device).repeat_interleave(part.shape[1])
        batch = Labelled(part.flatten(0, 1), F.one_hot(labels, ways).float())
        for name in names:
            batch = AUGMENTATIONS[name](batch)
        parts.append(batch)
    return Episode(parts[0], parts[1], (4 * classes[:ways] + turns).to(images.device))
