"""Training a backbone, and predicting."""

import dataclasses
import json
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
from lowshot import LowShotClassifier
from lowshot.images.networks import NETWORKS
from lowshot.images.preprocessing import Preprocessing
from lowshot.io.sources import open_images
from lowshot.orthoshot.image_sampling import Sampler
from lowshot.orthoshot.image_store import ImageStore
from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.processes import Process
from lowshot.orthoshot.recipe import RECIPES, with_changes
from lowshot.orthoshot.step import TrainingStep

CLASSES = 20
SIZE = 32
RATE = 1e-3
# A graph is captured after three steps, so the timed ones are replays.
WARM_UP_STEPS = {"cpu": 0, "cuda": 5}
EPISODES_OF_100 = {"head": "prototypes", "ways": 5, "shots": 5, "queries": 15}
PAPERS_AUGMENTATION = {name: getattr(RECIPES["paper"], name) for name in ("support", "query", "task")}


def picture_folder(each=30):
    """Smooth random pictures, which compress about as photos do. The folder lasts as long as the result."""
    folder = tempfile.TemporaryDirectory()
    rng = np.random.default_rng(0)
    for number in range(CLASSES * each):
        path = Path(folder.name, str(number % CLASSES), f"{number}.png")
        path.parent.mkdir(exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(SIZE // 4, SIZE // 4, 3), dtype=np.uint8))
        coarse.resize((SIZE, SIZE)).save(path)
    return folder


def training(network_name, recipe_name, **changes):
    def inputs(setting):
        folder = picture_folder()
        recipe = with_changes(RECIPES[recipe_name], changes)
        sampler = Sampler(ImageStore(open_images(folder.name), Preprocessing(SIZE), 0), recipe, 0)
        network = NETWORKS[network_name]()
        dimensions = network(torch.randn(2, 3, SIZE, SIZE)).shape[1]
        device = torch.device("cuda:0" if setting.device == "cuda" else "cpu")
        step = TrainingStep(Learner(network, recipe, CLASSES, dimensions), sampler, Process(device))
        take_steps(step, WARM_UP_STEPS[device.type])
        return step, folder

    return inputs


def take_steps(step, count):
    for seed in range(count):
        step(step.inputs.draw(seed), seed, RATE)


def steps(count):
    return Plain(lambda step, _folder, backend: take_steps(step, count))


def ungraphed_steps(count):
    """A graph would go on replaying what it captured, so every variant of the step runs without one."""

    def run(step, _folder):
        with mock.patch.object(step, "_run", step.on_device):
            take_steps(step, count)

    return run


def only_augmentation(step, _folder):
    for seed in range(10):
        step.inputs.load(step.inputs.draw(seed))
        step.episode()


def without_penalty(step, folder):
    with mock.patch.object(step.learner, "recipe", dataclasses.replace(step.learner.recipe, penalty=0)):
        ungraphed_steps(1)(step, folder)


def with_conv2d_penalty(step, folder):
    penalty = step.learner.penalty

    def per_layer():
        return {name: baselines.penalty_conv2d(layer.weight) for name, layer in penalty.layers.items()}

    with mock.patch.object(penalty, "per_layer", per_layer):
        ungraphed_steps(1)(step, folder)


def easyfsl_steps(step, folder):
    """Its tutorial's loop, with the same network, crop and flip, and no loader workers: both cores are in use."""
    pytest.importorskip("easyfsl")
    from easyfsl import datasets, methods, samplers
    from torchvision import transforms

    device = step.process.device
    roots = sorted(map(str, Path(folder.name).glob("[0-9]*")))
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


def many_classes(setting):
    rng = np.random.default_rng(0)
    labels = np.arange(1000).repeat(20)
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


CASES = [
    Case(
        "backbone step",
        "ResNet-12, 100 images, with the penalty",
        training("resnet12", "photos", penalty=0.1, **EPISODES_OF_100),
        steps(1),
        {"conv2d penalty": Plain(with_conv2d_penalty), "no penalty": Plain(without_penalty, floor=True)},
    ),
    Case(
        "backbone step",
        "Conv-4, ten steps with the paper's augmentation",
        training("conv4", "photos", penalty=0.1, **EPISODES_OF_100, **PAPERS_AUGMENTATION),
        steps(10),
        {"sampling and augmentation": Plain(only_augmentation, floor=True)},
    ),
    Case(
        "backbone step",
        "Conv-4, ten steps from a folder",
        training("conv4", "photos", **EPISODES_OF_100),
        steps(10),
        {"EasyFSL": Plain(easyfsl_steps)},
    ),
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


CPU_DEFAULT = Case(
    "backbone step",
    "the CPU's default, 640 images",
    training("conv4-tapered", "photos"),
    steps(10),
    {"sampling and augmentation": Plain(only_augmentation, floor=True)},
    devices=["cpu"],
)
GPU_DEFAULT = Case(
    "backbone step",
    "the GPU's default, 25,600 images",
    training("resnet12", "photos-long"),
    steps(100),
    {"no graph": Plain(ungraphed_steps(100))},
    devices=["cuda"],
)
IMAGES_IN_A_CALL = {CPU_DEFAULT: 10 * RECIPES["photos"].batch, GPU_DEFAULT: 100 * RECIPES["photos-long"].batch}


@each_way(IMAGES_IN_A_CALL)
def test_images_a_second(measure, benchmark, case, way, capsys):
    measure(tolerance=0)
    if benchmark.stats:
        with capsys.disabled():
            print(f"\n{way}: {IMAGES_IN_A_CALL[case] / benchmark.stats['median']:,.0f} images a second")
