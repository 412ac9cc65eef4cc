"""Training a backbone, embedding images and predicting."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks import baselines
from benchmarks.cases import Case, Plain, each_way
from lowshot import LowShotClassifier, embed
from lowshot.images.backbone import load_backbone
from lowshot.images.decoding import Preprocessing
from lowshot.images.networks import NETWORKS
from lowshot.io.sources import open_images
from lowshot.orthoshot.image_sampling import ImageStore, Sampler
from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.processes import Process
from lowshot.orthoshot.recipe import RECIPES
from lowshot.orthoshot.trainer import Trainer


def picture_folder(classes, each, size, suffix):
    """Smooth random pictures, which compress about as photos do. The folder lasts as long as the result."""
    folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    for number in range(classes * each):
        (path := Path(folder.name, str(number % classes))).mkdir(exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(size[1] // 4, size[0] // 4, 3), dtype=np.uint8))
        coarse.resize(size).save(path / f"{number}.{suffix}")
    return folder


def training(network, recipe, **changes):
    """Steps of 100 images of 32 pixels."""

    def inputs(setting):
        folder = picture_folder(20, 30, (32, 32), "png")
        chosen = dataclasses.replace(RECIPES[recipe], head="prototypes", ways=5, shots=5, queries=15, **changes)
        sampler = Sampler(ImageStore(open_images(folder.name), Preprocessing(32), 0), chosen, 0)
        trainer = Trainer(
            Learner(NETWORKS[network](), chosen, 20, 0), sampler, Process(torch.device(setting.device)), 0
        )
        return trainer, folder

    return inputs


def step(trainer, _folder, backend=None):
    trainer.step(trainer.sampler.draw(0), 0.5)


def only_episodes(trainer, _folder):
    """Ten, since some augmentations apply only at times."""
    for seed in range(10):
        trainer.episodes(trainer.sampler.draw(seed))


def ten_steps(trainer, folder, backend):
    for _ in range(10):
        step(trainer, folder)


def without_penalty(trainer, folder):
    with mock.patch.object(trainer.learner, "recipe", dataclasses.replace(trainer.recipe, penalty=0)):
        step(trainer, folder)


def with_conv2d_penalty(trainer, folder):
    penalty = trainer.learner.penalty

    def per_layer():
        return {name: baselines.penalty_conv2d(layer.weight) for name, layer in penalty.layers.items()}

    with mock.patch.object(penalty, "per_layer", per_layer):
        step(trainer, folder)


def easyfsl_steps(trainer, folder):
    """Its tutorial's loop, with the same network, crop and flip, and no loader workers: both cores are in use."""
    pytest.importorskip("easyfsl")
    from easyfsl import datasets, methods, samplers
    from torchvision import transforms

    device, roots = trainer.process.device, sorted(map(str, Path(folder.name).glob("[0-9]*")))
    Path(folder.name, "specs.json").write_text(json.dumps({"class_names": roots, "class_roots": roots}))
    augment = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    data = datasets.EasySet(Path(folder.name, "specs.json"), transform=transforms.Compose(augment))
    with mock.patch("torch.utils.data.Sampler.__init__", return_value=None):  # it fails on current torch
        sampler = samplers.TaskSampler(data, 5, 5, 15, 10)
    model = methods.PrototypicalNetworks(NETWORKS["conv4"]()).to(device)
    optimiser = torch.optim.AdamW(model.parameters())
    for *episode, _ in DataLoader(data, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn):
        support, support_labels, queries, labels = (part.to(device) for part in episode)
        model.process_support_set(support, support_labels)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(queries), labels).backward()
        optimiser.step()


def embedding(size):
    def inputs(setting):
        backbone = load_backbone("default")  # from the hub
        pixels = torch.randn(32, 3, backbone.preprocessing.size, backbone.preprocessing.size, device=setting.device)
        return picture_folder(4, 8, size, "jpg"), backbone, pixels

    def ours(folder, backbone, pixels, backend):
        with mock.patch.dict(os.environ, LOWSHOT_CACHE=tempfile.mkdtemp(dir=folder.name, prefix=".")):
            embed(folder.name, backbone, device=str(pixels.device))

    def bare(batch):
        @torch.no_grad()
        def run(_folder, backbone, pixels):
            for part in pixels.split(batch):
                backbone.network.to(pixels.device)(part)

        return Plain(run)

    others = {f"bare backbone, batches of {batch}": bare(batch) for batch in (8, 32)}
    return Case("embed", "32 JPEGs of {} x {}".format(*size), inputs, Plain(ours), others)


def many_classes(setting):
    rng, labels = np.random.default_rng(0), np.arange(1000).repeat(20)
    rows = np.maximum(0, 0.4 * rng.normal(size=(1000, 512))[labels] + rng.normal(size=(20_000, 512))).astype("f4")
    queries = np.tile(rows, (5, 1))
    return (
        LowShotClassifier(device=setting.device).fit(rows, labels),
        queries,
        torch.randn(512, 1000),
        torch.empty(100_000, 1000),
    )


def predict(model, queries, *_, backend):
    model.predict(queries)


def bare_gemm(_model, queries, prototypes, out):
    torch.mm(torch.from_numpy(queries), prototypes, out=out)


AUGMENTED = {name: getattr(RECIPES["paper"], name) for name in ("support", "query", "task")}
CASES = [
    Case(
        "backbone step",
        "ResNet-12, 100 images, with the penalty",
        training("resnet12", "photos"),
        Plain(step),
        {"conv2d penalty": Plain(with_conv2d_penalty), "no penalty": Plain(without_penalty, floor=True)},
    ),
    Case(
        "backbone step",
        "Conv-4, ten steps with the paper's augmentation",
        training("conv4", "photos", **AUGMENTED),
        Plain(ten_steps),
        {"sampling and augmentation": Plain(only_episodes, floor=True)},
    ),
    Case(
        "backbone step",
        "Conv-4, ten steps from a folder",
        training("conv4", "photos", penalty=0),
        Plain(ten_steps),
        {"EasyFSL": Plain(easyfsl_steps)},
    ),
    *map(embedding, [(500, 375), (4000, 3000)]),
    Case(
        "predict",
        "100,000 rows, 1000 classes, D = 512",
        many_classes,
        Plain(predict),
        {"one bare GEMM": Plain(bare_gemm, floor=True)},
        devices=["cpu"],
    ),
]


@each_way(CASES)
def test_backbones(measure):
    measure(tolerance=0)
