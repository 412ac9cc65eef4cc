import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from torch import nn

from lowshot import InputError, embed, train_backbone
from lowshot.cli import run
from lowshot.images.decoding import Preprocessing
from lowshot.images.networks import NETWORKS
from lowshot.io.sources import open_images
from lowshot.orthoshot import augmentation, sampling
from lowshot.orthoshot import trainer as trainer_module
from lowshot.orthoshot.augmentation import Labelled, augment
from lowshot.orthoshot.learner import Learner, ridge_logits
from lowshot.orthoshot.recipe import Recipe
from lowshot.orthoshot.trainer import Trainer
from lowshot.reports.training_plots import singular_values

EVERYTHING = {"support": "crop,flip,selfmix,mixup", "query": "cutmix,crop", "task": "rotate,blend,union", "maxup": 2}


@pytest.fixture
def train(pictures):
    images, labels = pictures([10] * 11, noise=120)

    def call(source=images, **options):
        options = {"labels": labels, "head": "prototypes", "steps": 4, "ways": 4, "shots": 2, "queries": 2} | options
        return train_backbone(source, range(8), range(8, 11), **options)

    return call


def assert_same(first, second):
    torch.testing.assert_close(first.last.weights, second.last.weights, rtol=0, atol=0)
    assert (first.best.checksum, first.history.losses) == (second.best.checksum, second.history.losses)


@pytest.mark.parametrize("head", ["prototypes", "r2d2", "linear"])
def test_each_head_learns(train, head):
    losses = np.array(train(head=head, steps=40, recipe="plain").history.losses)[:, 0]
    assert losses[-10:].mean() < 0.5 * losses[:3].mean()


@pytest.mark.parametrize(
    ("name", "dimensions"), [("conv4", 256), ("conv4-wide", 2048), ("resnet10", 512), ("resnet12", 640)]
)
def test_networks_give_unit_vectors(name, dimensions):
    features = NETWORKS[name]()(torch.randn(2, 3, 32, 32))
    assert features.shape == (2, dimensions)
    torch.testing.assert_close(features.norm(dim=1), torch.ones(2))


def test_r2d2_is_ridge_regression():
    support, queries, targets = torch.randn(6, 20) * 5, torch.randn(4, 20), torch.rand(6, 3)
    expected = Ridge(50, fit_intercept=False).fit(support, targets).predict(queries)
    np.testing.assert_allclose(ridge_logits(queries, support, targets), expected, atol=1e-5)


@pytest.mark.parametrize(
    "options", [EVERYTHING, {"recipe": "paper", "head": "r2d2", "learning_rate": 0.01}], ids=["adamw", "sgd"]
)
def test_a_resumed_run_equals_an_unbroken_one(train, options, tmp_path):
    state = torch.get_rng_state()
    unbroken, step = train(**options), Trainer.step
    assert torch.equal(torch.get_rng_state(), state)

    def killed(trainer, drawn, done):
        if done >= 0.5:
            raise KeyboardInterrupt
        return step(trainer, drawn, done)

    with mock.patch.object(Trainer, "step", killed), pytest.raises(KeyboardInterrupt):
        train(**options, checkpoint=tmp_path / "run")
    assert len(trainer_module.TRAINING_FILE.read(tmp_path / "run")[0]["history"]["losses"]) == 2
    assert_same(train(**options, checkpoint=tmp_path / "run"), unbroken)
    with pytest.raises(InputError, match="other data, settings or seed"):
        train(**options, seed=1, checkpoint=tmp_path / "run")


def test_streaming_and_the_order_of_files_change_nothing(train, pictures, tmp_path, monkeypatch):
    images, labels = pictures([10] * 11, noise=120)
    for number in np.random.default_rng(0).permutation(len(images)):
        Image.fromarray(images[number]).save(tmp_path / f"{number:03}.png")
    in_memory = train()
    monkeypatch.setattr(sampling, "memory_for_images", lambda: 0)
    assert_same(train(tmp_path, labels=labels), in_memory)


def test_the_schedule_is_fitted_to_the_time(train, monkeypatch):
    rates, step = [], Trainer.step

    def one_second(trainer, drawn, done):
        losses = step(trainer, drawn, done)
        rates.append(trainer.optimiser.param_groups[0]["lr"])
        return losses

    monkeypatch.setattr(Trainer, "step", one_second)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(rates)))
    train(steps=None, max_minutes=0.5)
    assert 20 <= len(rates) <= 30
    assert rates[-1] < 0.01 * max(rates)


def test_the_penalty_drives_singular_values_to_one(train):
    def spreads(penalty):
        network = train(penalty=penalty, steps=300, learning_rate=0.01, weight_decay=0).last.network
        return [
            (singular_values(layer) - 1).abs().median() for layer in network.modules() if isinstance(layer, nn.Conv2d)
        ]

    assert max(spreads(100)) < 0.03
    assert min(spreads(0)) > 0.1


def test_the_penalty_weight_means_the_same_for_any_layer():
    for layer in (nn.Conv2d(3, 64, 3), nn.Conv2d(40, 8, 1), nn.Conv2d(4, 64, 3, 2), nn.Conv2d(8, 8, 3, groups=8)):
        nn.init.zeros_(layer.weight)
        learner = Learner(layer, Recipe(penalty=1), 2, 1)
        assert (learner.penalty() * learner.layer_shares).item() == pytest.approx(1)


@pytest.mark.parametrize(("size", "stride", "groups"), [(3, 2, 1), (3, 1, 2), (2, 1, 1)])
def test_plotted_singular_values_are_the_layers(size, stride, groups):
    layer, side = nn.Conv2d(4, 6, size, stride, groups=groups), 4 * stride
    basis = nn.functional.pad(torch.eye(4 * side**2).view(-1, 4, side, side), (0, size - 1) * 2, "circular")
    matrix = nn.functional.conv2d(basis, layer.weight, None, stride, groups=groups).flatten(1)
    torch.testing.assert_close(singular_values(layer), torch.linalg.svdvals(matrix.detach()))


@pytest.mark.parametrize("seed", range(10))
def test_soft_labels_are_each_classs_share_of_the_pixels(seed):
    torch.manual_seed(seed)
    colours = torch.eye(3)[:, None, :, None, None].expand(3, 4, 3, 20, 20)
    recipe = Recipe(
        shots=1, support=("mixup", "selfmix", "crop"), query=("crop", "flip", "cutmix", "mixup"), task=("rotate",)
    )
    episode = augment(colours, torch.arange(3), 3, recipe)
    for batch in (episode.support, episode.queries):
        torch.testing.assert_close(batch.images.mean((2, 3)), batch.targets)


def test_crop_flip_and_selfmix_move_each_images_own_pixels():
    grid = torch.stack(torch.meshgrid(torch.arange(32.0), torch.arange(32.0), indexing="ij"))
    batch = Labelled(
        torch.cat([grid.expand(400, -1, -1, -1), torch.arange(400.0).view(-1, 1, 1, 1).expand(-1, 1, 32, 32)], 1), None
    )
    moves = {
        name: augmentation.AUGMENTATIONS[name](batch).images - batch.images for name in ("crop", "flip", "selfmix")
    }
    assert not any(move[:, 2].any() for move in moves.values())
    assert moves["crop"][:, :2, 16, 16].unique().tolist() == list(range(-4, 5))
    assert moves["flip"][:, 1, 0, 0].unique().tolist() == [0, 31]
    assert moves["selfmix"].any(1).sum((1, 2)).unique().tolist() == [0, 16 * 16]


@pytest.mark.parametrize("task", ["rotate", "blend"])
def test_a_new_class_is_the_same_in_support_and_queries(task):
    images = torch.randn(6, 1, 3, 8, 8).expand(-1, 2, -1, -1, -1)
    episode = augment(images, torch.arange(6), 3, Recipe(shots=1, task=(task,), task_chance=1))
    assert torch.equal(episode.support.images, episode.queries.images)
    assert (episode.support.images != images[:3, 0]).flatten(1).any(1).all()


def test_caps_limit_the_distinct_images_and_classes(pictures):
    store = sampling.ImageStore(open_images(*pictures([20] * 6)), Preprocessing(16), 0)
    sampler = sampling.Sampler(store, Recipe(ways=2, shots=2, support_images=5, query_images=4, classes=3), 0)
    places = np.concatenate([sampler.places(seed)[1] for seed in range(200)])
    assert [len(np.unique(part)) for part in (places[:, :2], places[:, 2:], places)] == [15, 12, 27]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 9}, "has 10 rows, but needs 11 for an episode"),
        ({"query": "cutmx"}, "Did you mean 'cutmix'"),
        ({"head": "linear", "task": "blend"}, "head 'linear' has no"),
        ({"penalty": -1}, "penalty must be"),
        ({"max_minutes": 0}, "max_minutes must be"),
        ({"learning_rate": 1e30, "optimiser": "sgd"}, "diverged"),
    ],
)
def test_a_mistake_is_named(train, options, message):
    with pytest.raises(InputError, match=message):
        train(**options)


def test_the_command_fine_tunes_and_its_backbone_embeds(pictures, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    images, labels = pictures([8] * 6)
    np.savez("images.npz", images=images, labels=labels)
    Path("train.txt").write_text("0\n1\n2\n3"), Path("val.txt").write_text("4\n5")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "saved", safe_serialization=True)
    line = (
        "train-backbone images.npz --train-classes train.txt -o net --backbone saved --size 32 --steps 2 --val-classes"
    )
    assert run(f"{line} train.txt".split()) == 1
    assert "training classes too" in capsys.readouterr().err
    assert run(f"{line} val.txt".split()) == 0
    assert sorted(path.name for path in Path().glob("net*")) == ["net", "net.last", "net.png"]
    assert run(["embed", "images.npz", "--backbone", "net", "-o", "features.npz"]) == 0
    assert np.load("features.npz")["labels"].tolist() == labels.tolist()
    assert not np.allclose(np.load("features.npz")["features"], embed(images, "saved@32").features)


TWO_PROCESSES = """
import os, numpy as np, torch, lowshot
from lowshot.orthoshot.image_sampling import Sampler
drawn, places = [], Sampler.places
Sampler.places = lambda sampler, seed: drawn.append(places(sampler, seed)) or drawn[-1]
options = dict(ways=3, steps=3, max_minutes=10, penalty=1, maxup=2, checkpoint="run", device="cpu")
trained = lowshot.train_backbone("images.npz", range(6), range(6, 8), **options)
weights = {name: parameter.detach() for name, parameter in trained.last.network.named_parameters()}
torch.save([weights, [torch.tensor(rows) for _, rows in drawn]], os.environ["RANK"])
"""


def test_two_processes_draw_different_episodes_and_keep_equal_weights(pictures, tmp_path):
    images, labels = pictures([10] * 8)
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    (tmp_path / "train.py").write_text(TWO_PROCESSES)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node=2", "train.py"], cwd=tmp_path, check=True, timeout=300)
    (weights, episodes), (other_weights, other_episodes) = (torch.load(tmp_path / rank) for rank in "01")
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    assert len({str(rows) for rows in episodes + other_episodes}) == 2 * len(episodes) >= 6
