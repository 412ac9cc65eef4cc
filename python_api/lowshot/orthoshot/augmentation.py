"""Augments an episode's support images, queries and classes, on the images' device.

Every function here runs the same operations on the same shapes whatever it draws, and reads no value back, so that
a CUDA graph can hold it. That rules out torchvision's transforms, which draw on the host, once for a whole batch.
Random numbers come from the device's default generator, which the trainer seeds at each step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lowshot.orthoshot.recipe import Recipe

QUARTER_TURNS = 4
MIXING_CHANCE = 0.5


class Labelled(NamedTuple):
    """Images, and each way's share in them."""

    images: Tensor  # [n, 3, size, size]
    targets: Tensor  # [n, ways], each row summing to 1
    is_sideways: Tensor | None = None  # [n], whether an image has had an odd number of quarter turns


class Episode(NamedTuple):
    """What one step learns from. In plain classification the support is empty."""

    support: Labelled
    queries: Labelled
    classes: Tensor  # [ways], each way's class
    turns: Tensor  # [ways], the quarter turns that each way's images were given


def _coin(images: Tensor, chance: float) -> Tensor:
    """Booleans [n, 1, 1, 1] that are true for each image with the given chance."""
    return torch.rand(len(images), 1, 1, 1, device=images.device) < chance


def _gather(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each image's pixels from the given rows and columns, which broadcast to [n, size, size]."""
    count, channels, size, _ = images.shape
    numbers = torch.arange(count, device=images.device)[:, None, None]
    places = (numbers * size + rows) * size + columns
    pixels = images.permute(0, 2, 3, 1).reshape(-1, channels)
    return pixels.index_select(0, places.flatten()).view(count, size, size, channels).permute(0, 3, 1, 2)


def _max_shift(size: int) -> int:
    """The usual 4 pixels of 32 and 8 of 84, with a line through those two, and never more than an eighth."""
    on_the_line = 4 + (size - 32) * (8 - 4) // (84 - 32)
    return max(1, min(size // 8, on_the_line))


def crop(batch: Labelled) -> Labelled:
    """Shifts each image by a few pixels, and repeats its edge."""
    count, _, size, _ = batch.images.shape
    device = batch.images.device
    max_shift = _max_shift(size)
    shifts = torch.randint(-max_shift, max_shift + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(size, device=device) + shifts).clamp(0, size - 1)
    return batch._replace(images=_gather(batch.images, rows[:, :, None], columns[:, None]))


def flip(batch: Labelled) -> Labelled:
    """Mirrors half of the images."""
    images = batch.images
    mirrored = images.flip(-1)
    if batch.is_sideways is not None:
        # The mirror turns with the image. Otherwise a class turned left would look just like the same one turned right.
        mirrored = torch.where(batch.is_sideways[:, None, None, None], images.flip(-2), mirrored)
    return batch._replace(images=torch.where(_coin(images, 0.5), mirrored, images))


def _boxes(images: Tensor, in_range: Tensor) -> Tensor:
    """Masks [n, 1, size, size] from each image's rows and columns [2, n, size]. Some are empty, by MIXING_CHANCE."""
    rows, columns = in_range
    return rows[:, None, :, None] & columns[:, None, None, :] & _coin(images, MIXING_CHANCE)


def selfmix(batch: Labelled) -> Labelled:
    """Copies a patch of half the side to another place in the same image."""
    images = batch.images
    count, _, size, _ = images.shape
    side = size // 2
    line = torch.arange(size, device=images.device)
    source, target = torch.randint(size - side + 1, (2, 2, count, 1), device=images.device)
    inside = _boxes(images, (line >= target) & (line < target + side))[:, 0]
    source_rows, source_columns = line + source - target
    rows = torch.where(inside, source_rows[:, :, None], line[:, None])
    columns = torch.where(inside, source_columns[:, None], line)
    return batch._replace(images=_gather(images, rows, columns))


def _mix(batch: Labelled, shares: Tensor) -> Labelled:
    """Mixes each image with another, whose part in each pixel is `shares`: [n, 1, size, size] or [n, 1, 1, 1]."""
    images, targets, is_sideways = batch
    partners = torch.rand(len(images), device=images.device).argsort()
    target_shares = shares.flatten(1).mean(1, keepdim=True)
    return Labelled(images.lerp(images[partners], shares), targets.lerp(targets[partners], target_shares), is_sideways)


def cutmix(batch: Labelled) -> Labelled:
    """Pastes in a square of another image, and mixes the targets by the area that is left after clipping."""
    images = batch.images
    count, _, size, _ = images.shape
    # The median of three uniform numbers follows Beta(2, 2). CUDA has no deterministic `median`, so they are sorted.
    areas = torch.rand(count, 3, device=images.device).sort(1).values[:, 1:2]
    centres = size * torch.rand(2, count, 1, device=images.device)
    pixel_centres = torch.arange(size, device=images.device) + 0.5
    inside = _boxes(images, (pixel_centres - centres).abs() < size * areas.sqrt() / 2)
    return _mix(batch, inside.float())


def mixup(batch: Labelled) -> Labelled:
    """Blends with another image, in a uniform proportion."""
    images = batch.images
    shares = torch.rand(len(images), 1, 1, 1, device=images.device)
    return _mix(batch, shares * _coin(images, MIXING_CHANCE))


AUGMENTATIONS = {"crop": crop, "flip": flip, "selfmix": selfmix, "cutmix": cutmix, "mixup": mixup}


def _turn(images: Tensor, turns: Tensor) -> Tensor:
    """Gives each way of `images` [ways, n, 3, size, size] its number of quarter turns."""
    turns = turns.view(-1, 1, 1, 1, 1)
    images = torch.where(turns % 2 == 1, images.rot90(1, (-2, -1)), images)
    return torch.where(turns >= 2, images.flip(-2, -1), images)


def _new_classes(images: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Changes all images of a way alike. Returns them, and each way's quarter turns."""
    ways = len(images) // recipe.classes_per_way
    images, partners = images[:ways], images[ways:]
    device = images.device
    turns = torch.zeros(ways, dtype=torch.int64, device=device)
    for name in recipe.task:
        chosen = torch.rand(ways, device=device) < recipe.task_chance
        if name == "rotate":
            more_turns = chosen * torch.randint(1, QUARTER_TURNS, (ways,), device=device)
            images = _turn(images, more_turns)
            turns = (turns + more_turns) % QUARTER_TURNS
            continue
        if name == "blend":
            shares = torch.rand(ways, 1, device=device) / 2
        else:  # A union takes each image whole from one class or the other.
            shares = torch.rand(images.shape[:2], device=device).round()
        images = images.lerp(partners, (shares * chosen[:, None])[..., None, None, None])
    return images, turns


def _label_and_augment(images: Tensor, turns: Tensor, names: tuple[str, ...]) -> Labelled:
    """Labels `images` [ways, n, 3, size, size] by their way, and applies the named augmentations in order."""
    ways, per_way = images.shape[:2]
    targets = torch.eye(ways, device=images.device)[:, None].expand(ways, per_way, ways)
    is_sideways = (turns % 2 == 1)[:, None].expand(ways, per_way)
    batch = Labelled(images.flatten(0, 1), targets.flatten(0, 1), is_sideways.flatten())
    if per_way > 0:
        for name in names:
            batch = AUGMENTATIONS[name](batch)
    return batch


def augment(images: Tensor, classes: Tensor, recipe: Recipe) -> Episode:
    """Makes an episode of the images that were drawn.

    Args:
        images: [classes, images of each, 3, size, size]. If the recipe joins classes, the later half are the partners.
        classes: [classes], their numbers.
        recipe: names the augmentations, and how many images of a class are support.

    Returns:
        The augmented episode.
    """
    images, turns = _new_classes(images, recipe)
    shots = 0 if recipe.classifies else recipe.shots
    support = _label_and_augment(images[:, :shots], turns, recipe.support)
    queries = _label_and_augment(images[:, shots:], turns, recipe.query)
    return Episode(support, queries, classes[: len(turns)], turns)
