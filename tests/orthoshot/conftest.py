from unittest import mock

import pytest
import torch

from lowshot import train_backbone
from lowshot.images import networks
from lowshot.images.preprocessing import Preprocessing
from lowshot.io.sources import open_images
from lowshot.orthoshot.image_sampling import Sampler
from lowshot.orthoshot.image_store import ImageStore
from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.processes import Process
from lowshot.orthoshot.recipe import RECIPES, checked_changes, with_changes
from lowshot.orthoshot.step import TrainingStep
from lowshot.orthoshot.trainer import Trainer
from lowshot.runtime.torch_state import seeded
from tests.pretend_gpus import deterministic, gpu  # noqa: F401

SMALL_EPISODES = {"ways": 3, "shots": 2, "queries": 2}
STEP_SETTINGS = {
    "photos": {"recipe": "photos", "batch": 16},
    "photos-long": {"recipe": "photos-long", "batch": 16},
    "characters": {"recipe": "characters", **SMALL_EPISODES},
    "paper": {"recipe": "paper", "learning_rate": 0.01, **SMALL_EPISODES},
    "everything": {
        "recipe": "plain",
        "support": "crop,flip,selfmix,mixup",
        "query": "cutmix,crop",
        "task": "rotate,blend,union",
        "maxup": 2,
        "penalty": 0.1,
        **SMALL_EPISODES,
    },
    "cosine": {"recipe": "photos", "head": "linear", **SMALL_EPISODES},
}


@pytest.fixture(params=STEP_SETTINGS.values(), ids=STEP_SETTINGS)
def settings(request):
    """Between them, these use every head, augmentation and optimiser."""
    return request.param


@pytest.fixture
def narrow_networks(monkeypatch):
    for name in ("conv4", "conv4-tapered"):
        monkeypatch.setitem(networks.NETWORKS, name, lambda: networks.conv4((4, 4, 4, 4)))


@pytest.fixture
def few_validations(monkeypatch):
    monkeypatch.setattr("lowshot.orthoshot.trainer._VALIDATIONS", 2)
    monkeypatch.setattr("lowshot.orthoshot.validation._EPISODES", 50)


@pytest.fixture
def train(pictures, few_validations):
    """Trains for four steps on eight classes, and validates on three."""
    images, labels = pictures([10] * 11, noise=120)

    def call(source=images, **options):
        options = {"labels": labels, "steps": 4, "device": "cpu"} | options
        return train_backbone(source, range(8), range(8, 11), **options)

    return call


@pytest.fixture
def stop_halfway(train, monkeypatch):
    """Trains as `train` does, until a Ctrl-C just after the checkpoint at half of the steps."""
    monkeypatch.setattr("lowshot.orthoshot.training._SECONDS_BETWEEN_CHECKPOINTS", 0)
    report = Trainer._report

    def report_and_stop(trainer, done, *others):
        report(trainer, done, *others)
        if done >= 0.5:
            raise KeyboardInterrupt

    def call(**options):
        with mock.patch.object(Trainer, "_report", report_and_stop), pytest.raises(KeyboardInterrupt):
            train(**options)

    return call


@pytest.fixture
def make_step(pictures):
    store = ImageStore(open_images(*pictures(range(6, 14), noise=120)), Preprocessing(16), 0)

    def make(settings, device="cpu"):
        changes = dict(settings)
        recipe = with_changes(RECIPES[changes.pop("recipe")], checked_changes(changes))
        with seeded(0):
            learner = Learner(networks.conv4((8, 8, 8, 8)), recipe, len(store.counts), 8)
        return TrainingStep(learner, Sampler(store, recipe, 0), Process(torch.device(device)))

    return make
