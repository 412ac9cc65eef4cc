"""A run suits its GPU's memory and speed. These tests need no GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lowshot import InputError
from lowshot.images import networks
from lowshot.orthoshot import trainer
from lowshot.orthoshot.gpu_trial import GpuTrial
from lowshot.orthoshot.plan import Survey, TrainingRequest, plan_for_gpu
from lowshot.orthoshot.step import TrainingStep

GIB = 1 << 30
MINI_IMAGENET_IMAGES = 38_400
DEFAULTS = TrainingRequest("auto", {}, backbone=None, pretrained_checksum=None, minutes=None, steps=None, seed=0)
only_pretended = pytest.mark.parametrize("gpu", ["pretend"], indirect=True)


def planned(max_batch=1000, resnet_speed=10_000, **asked):
    """The backbone, optimiser, batch and rate for a GPU on which a small network is ten times as quick."""
    trial = SimpleNamespace(
        max_batch=lambda backbone: max_batch * (1 if backbone == "resnet12" else 10),
        images_per_second=lambda backbone, batch: resnet_speed * (1 if backbone == "resnet12" else 10),
    )
    plan = plan_for_gpu(replace(DEFAULTS, **asked), Survey(84, are_characters=False), trial, MINI_IMAGENET_IMAGES)
    return plan.backbone, plan.recipe.optimiser, plan.recipe.batch, plan.recipe.learning_rate


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, ("resnet12", "sgd", 256, 0.1)),
        ({"max_batch": 100}, ("resnet12", "sgd", 64, 0.025)),
        ({"max_batch": 0, "steps": 10}, ("resnet12", "sgd", 8, 0.1 / 32)),
        ({"resnet_speed": 2000, "max_batch": 40}, ("resnet12", "adamw", 32, 0.003)),
        ({"resnet_speed": 300, "max_batch": 100}, ("conv4-tapered", "adamw", 64, 0.003)),
        ({"resnet_speed": 600, "max_batch": 100}, ("conv4-tapered", "sgd", 256, 0.1)),
        ({"resnet_speed": 300, "minutes": 600}, ("resnet12", "sgd", 256, 0.1)),
        # What the user chose is kept.
        ({"resnet_speed": 300, "backbone": "resnet12", "recipe": "photos-long"}, ("resnet12", "sgd", 256, 0.1)),
        ({"max_batch": 100, "changes": {"batch": 200}}, ("resnet12", "sgd", 200, 0.1)),
        ({"max_batch": 100, "changes": {"learning_rate": 0.5}}, ("resnet12", "sgd", 64, 0.5)),
    ],
)
def test_the_plan_suits_the_gpus_memory_and_speed(case, expected):
    assert planned(**case) == expected


@only_pretended
def test_the_default_batch_is_too_large_for_6_gb_and_fits_in_80(gpu, monkeypatch):
    def max_batch(free_bytes):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, free_bytes))
        return GpuTrial(torch.device(gpu), size=84).max_batch("resnet12")

    # The pretend GPU has no bfloat16. In float32, ResNet-12 keeps 29 MB for each image, or 7 GiB for 256.
    assert 64 <= max_batch(6 * GIB) < 128
    assert max_batch(80 * GIB) > 256


def test_a_trial_leaves_a_pretrained_network_as_it_was(gpu):
    network = networks.conv4((4, 4, 4, 4)).eval()
    before = {name: weight.clone() for name, weight in network.state_dict().items()}
    trial = GpuTrial(torch.device(gpu), 16, network)
    assert trial.max_batch("any") > 1000
    assert trial.images_per_second("any", 4) > 0
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert not network.training


def test_a_small_gpu_trains_with_a_smaller_batch(gpu, train, narrow_networks, monkeypatch):
    monkeypatch.setattr(GpuTrial, "max_batch", lambda *_: 20)
    trained = train(device=gpu, backbone="conv4", steps=None, max_minutes=0.002)
    assert trained.recipe.batch == 16


def test_running_out_of_memory_names_the_batch(gpu, train, narrow_networks, monkeypatch):
    def run_out(step):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(TrainingStep, "on_device", run_out)
    with pytest.raises(InputError, match="ran out of memory; lower --batch"):
        train(device=gpu, backbone="conv4")


def test_training_can_be_deterministic_under_any_default_device(gpu, train, settings, narrow_networks, deterministic):
    with torch.device(gpu):
        first, second = (train(device=gpu, backbone="conv4", size=32, **settings, steps=2).history for _ in range(2))
    assert first.losses == second.losses


@only_pretended
def test_the_schedule_follows_the_steps_that_have_run(gpu, train, narrow_networks, monkeypatch):
    """Queueing a step takes the host 0.1 s of a pretended clock, and running it takes the GPU 1 s."""
    clock = SimpleNamespace(host=0.0, gpu=0.0, most_queued=0.0)
    take_step = TrainingStep.__call__

    def queue_step(*arguments):
        clock.most_queued = max(clock.most_queued, clock.gpu - clock.host)
        clock.host += 0.1
        clock.gpu = max(clock.gpu, clock.host) + 1
        return take_step(*arguments)

    class Event:
        def record(self):
            self.time = clock.gpu

        def synchronize(self):
            clock.host = max(clock.host, self.time)

    monkeypatch.setattr(TrainingStep, "__call__", queue_step)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: clock.host))
    monkeypatch.setattr("lowshot.orthoshot.training._seconds_for_training", lambda *_: 10)
    trained = train(device=gpu, backbone="conv4", recipe="plain", steps=None, max_minutes=1)
    assert len(trained.history.losses) == 12
    assert clock.most_queued == pytest.approx(2)
