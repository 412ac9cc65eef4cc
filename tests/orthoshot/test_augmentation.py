import numpy as np
import pytest
import torch
from scipy import stats

from lowshot.images.preprocessing import Preprocessing
from lowshot.io.sources import open_images
from lowshot.orthoshot.augmentation import AUGMENTATIONS, Labelled, augment, cutmix
from lowshot.orthoshot.image_sampling import Sampler
from lowshot.orthoshot.image_store import ImageStore
from lowshot.orthoshot.recipe import Recipe


@pytest.mark.parametrize("seed", range(10))
def test_soft_labels_are_each_classs_share_of_the_pixels(seed):
    torch.manual_seed(seed)
    colours = torch.eye(3)[:, None, :, None, None].expand(3, 4, 3, 20, 20)
    recipe = Recipe(
        shots=1, support=("mixup", "selfmix", "crop"), query=("crop", "flip", "cutmix", "mixup"), task=("rotate",)
    )
    episode = augment(colours, torch.arange(3), recipe)
    for batch in (episode.support, episode.queries):
        torch.testing.assert_close(batch.images.mean((2, 3)), batch.targets)


def test_crop_flip_and_selfmix_move_each_images_own_pixels():
    numbers, rows, columns = torch.meshgrid(torch.arange(400.0), torch.arange(32.0), torch.arange(32.0), indexing="ij")
    batch = Labelled(torch.stack([rows, columns, numbers], 1), None)
    moves = {name: AUGMENTATIONS[name](batch).images - batch.images for name in ("crop", "flip", "selfmix")}
    assert not any(move[:, 2].any() for move in moves.values())
    assert moves["crop"][:, :2, 16, 16].unique().tolist() == list(range(-4, 5))
    assert moves["flip"][:, 1, 0, 0].unique().tolist() == [0, 31]
    assert moves["selfmix"].any(1).sum((1, 2)).unique().tolist() == [0, 16 * 16]


def test_cutmix_pastes_clipped_squares_of_beta_area_into_half_of_the_images():
    count = 2000
    shares = 1 - cutmix(Labelled(torch.zeros(count, 1, 32, 32), torch.eye(count))).targets.diagonal().numpy()
    rng = np.random.default_rng(0)
    half_sides = np.sqrt(rng.beta(2, 2, 20_000)) / 2
    centres = rng.random((2, 20_000))
    expected = ((centres + half_sides).clip(0, 1) - (centres - half_sides).clip(0, 1)).prod(0)
    assert (shares > 0).mean() == pytest.approx(0.5, abs=0.04)
    assert stats.ks_2samp(shares[shares > 0], expected).pvalue > 0.01


@pytest.mark.parametrize("task", ["rotate", "blend"])
def test_a_new_class_is_the_same_in_support_and_queries(task):
    images = torch.randn(6, 1, 3, 8, 8).expand(-1, 2, -1, -1, -1)
    episode = augment(images, torch.arange(6), Recipe(shots=1, task=(task,), task_chance=1))
    assert torch.equal(episode.support.images, episode.queries.images)
    assert (episode.support.images != images[: len(episode.classes), 0]).flatten(1).any(1).all()


def test_each_way_is_turned_as_its_turns_say():
    images = torch.randn(40, 1, 3, 8, 8)
    episode = augment(images, torch.arange(40), Recipe(head="softmax", task=("rotate",), task_chance=0.5))
    assert episode.turns.unique().tolist() == [0, 1, 2, 3]
    for image, turns, turned in zip(images[:, 0], episode.turns.tolist(), episode.queries.images, strict=True):
        assert torch.equal(turned, image.rot90(turns, (1, 2)))


def test_a_flip_keeps_the_left_turn_and_the_right_turn_apart():
    images = torch.randn(60, 1, 3, 8, 8)
    episode = augment(
        images, torch.arange(60), Recipe(head="softmax", query=("flip",), task=("rotate",), task_chance=1)
    )
    outcomes = set()
    for image, turns, result in zip(images[:, 0], episode.turns.tolist(), episode.queries.images, strict=True):
        is_mirrored = not torch.equal(result, image.rot90(turns, (1, 2)))
        assert torch.equal(result, (image.flip(2) if is_mirrored else image).rot90(turns, (1, 2)))
        outcomes.add((turns, is_mirrored))
    assert len(outcomes) == 6


def test_caps_limit_the_distinct_images_and_classes(pictures):
    store = ImageStore(open_images(*pictures([20] * 6)), Preprocessing(16), 0)
    sampler = Sampler(store, Recipe(ways=2, shots=2, support_images=5, query_images=4, classes=3), 0)
    places = np.concatenate([sampler.draw(seed)[1] for seed in range(200)])
    assert [len(np.unique(part)) for part in (places[:, :2], places[:, 2:], places)] == [15, 12, 27]
    sampler = Sampler(store, Recipe(head="softmax", batch=500, query_images=4, classes=3), 0)
    assert len(np.unique(sampler.draw(0)[1])) == 12


def test_a_batch_draws_classes_evenly_and_reaches_every_image(pictures):
    images, labels = pictures([1, 30, 5])
    store = ImageStore(open_images(images, labels), Preprocessing(16), 0)
    classes, places = Sampler(store, Recipe(head="softmax", batch=3000), 0).draw(0)
    np.testing.assert_array_equal(labels[places[:, 0]], classes)
    np.testing.assert_allclose(np.bincount(classes), 1000, rtol=0.1)
    assert len(np.unique(places)) == len(images)
