import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from lowshot import InputError, embed, train_backbone
from lowshot.cli import run
from lowshot.images.preprocessing import normaliser
from lowshot.orthoshot import image_store, plan, recipe
from lowshot.orthoshot.learner import raw_features
from lowshot.orthoshot.plan import Survey, TrainingRequest, make_plan
from lowshot.orthoshot.step import TrainingStep


def assert_same(first, second):
    torch.testing.assert_close(first.last.weights, second.last.weights, rtol=0, atol=0)
    assert first.best.description == second.best.description
    assert first.history.losses == second.history.losses


@pytest.mark.usefixtures("narrow_networks")
def test_a_resumed_run_equals_an_unbroken_one(train, stop_halfway, settings, tmp_path, capsys):
    unbroken = train(**settings)
    stop_halfway(**settings, checkpoint=tmp_path / "run")
    assert_same(train(**settings, checkpoint=tmp_path / "run", verbose=True), unbroken)
    assert "at step 2" in capsys.readouterr().err
    assert_same(train(**settings, checkpoint=tmp_path / "run"), unbroken)


@pytest.mark.usefixtures("narrow_networks")
@pytest.mark.parametrize("change", [{"seed": 1}, {"penalty": None}, {"steps": 6}, {"backbone": "conv4"}, {"size": 20}])
def test_another_runs_checkpoint_is_refused(train, stop_halfway, tmp_path, change):
    options = {"penalty": 0.5, "checkpoint": tmp_path / "run"}
    stop_halfway(**options)
    with pytest.raises(InputError, match="other data, settings or seed"):
        train(**options | change)


@pytest.mark.usefixtures("narrow_networks")
def test_a_resumed_run_keeps_its_recipe_when_the_defaults_change(train, stop_halfway, tmp_path, monkeypatch):
    unbroken = train()
    stop_halfway(checkpoint=tmp_path / "run")
    monkeypatch.setitem(recipe.RECIPES, "photos", replace(recipe.RECIPES["plain"], penalty=1))
    monkeypatch.setattr(plan, "_default_network", lambda *_: "resnet10")
    assert_same(train(checkpoint=tmp_path / "run"), unbroken)


@pytest.mark.usefixtures("narrow_networks")
def test_the_callers_torch_state_changes_nothing_and_is_kept(train):
    expected = train(recipe="photos-long", batch=8)
    torch.manual_seed(5)
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            trained = train(recipe="photos-long", batch=8)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(trained, expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("narrow_networks")
def test_streaming_and_the_order_of_files_change_nothing(train, pictures, tmp_path, monkeypatch):
    images, _ = pictures([10] * 11, noise=120)
    for number in np.random.default_rng(0).permutation(len(images)):
        Image.fromarray(images[number]).save(tmp_path / f"{number:03}.png")
    in_memory = train(batch=8)
    monkeypatch.setattr(image_store, "host_memory_for_images", lambda: 0)
    assert_same(train(tmp_path, batch=8), in_memory)


@pytest.mark.usefixtures("narrow_networks")
def test_the_schedule_is_fitted_to_the_time(train, monkeypatch):
    rates = []
    call = TrainingStep.__call__

    def one_second(step, drawn, seed, rate):
        rates.append(rate)
        return call(step, drawn, seed, rate)

    monkeypatch.setattr(TrainingStep, "__call__", one_second)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(rates)))
    train(steps=None, max_minutes=0.5, batch=8)
    assert 20 <= len(rates) <= 30
    assert rates[-1] < 0.01 * max(rates)


def test_a_saved_backbone_centres_and_mirrors(train, pictures, tmp_path):
    images, labels = pictures([10] * 11, noise=120)
    trained = train(recipe="photos-long", batch=8).last
    trained.save(tmp_path / "net")
    inputs = normaliser(trained.preprocessing, torch.device("cpu"))(torch.from_numpy(images))
    with torch.no_grad():
        features = raw_features(trained.network, inputs)
        mirrored = raw_features(trained.network, inputs.flip(3))
    centre = features[labels < 8].mean(0)
    expected = F.normalize(F.normalize(features - centre) + F.normalize(mirrored - centre))
    np.testing.assert_allclose(embed(images, tmp_path / "net", device="cpu").features, expected, atol=1e-4)


@pytest.mark.usefixtures("narrow_networks")
def test_fine_tuning_a_centred_backbone_drops_its_stale_centre_and_resumes(train, stop_halfway, tmp_path):
    start = train(centre=True, batch=8).last
    start.save(tmp_path / "start")
    options = {"backbone": tmp_path / "start", "batch": 8}
    stop_halfway(**options, checkpoint=tmp_path / "run")
    tuned = train(**options, checkpoint=tmp_path / "run")
    assert_same(tuned, train(**options))
    assert start.weights.keys() - tuned.last.weights.keys() == {"4.centre"}


def test_training_without_flips_tells_left_from_right(train, pictures):
    images, _ = pictures([1] * 3)
    for query, tells in (("crop", True), ("crop,flip", False)):
        backbone = train(query=query, batch=8, steps=1).last
        features = embed(np.concatenate([images, images[:, :, ::-1]]), backbone, device="cpu").features
        assert np.allclose(features[:3], features[3:], atol=1e-5) != tells


@pytest.mark.parametrize(
    ("device", "are_characters", "pretrained", "expected"),
    [
        ("cpu", False, None, ("conv4-tapered", recipe.RECIPES["photos"], 10)),
        ("cuda", False, None, ("resnet12", recipe.RECIPES["photos-long"], 5)),
        ("cuda", True, None, ("conv4", recipe.RECIPES["characters"], 5)),
        ("cuda", False, "vit", ("vit", recipe.fine_tuning(recipe.RECIPES["photos"]), 5)),
    ],
)
def test_the_defaults_suit_the_images_and_the_device(device, are_characters, pretrained, expected):
    request = TrainingRequest("auto", {}, pretrained, pretrained, minutes=None, steps=None, seed=0)
    chosen = make_plan(request, Survey(32, are_characters), device)
    assert (chosen.backbone, chosen.recipe, chosen.minutes) == expected
    assert chosen.recipe.penalty == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 9}, "has 10 rows, but needs 11 for an episode"),
        ({"query": "cutmx"}, "Did you mean 'cutmix'"),
        ({"penalti": 1}, "Did you mean 'penalty'"),
        ({"head": "softmax", "task": "blend"}, "head 'softmax' has no"),
        ({"head": "r2d2", "batch": 8}, "batch is for head"),
        ({"ways": 4, "query_images": 1}, "query_images is 1, but an episode takes 2"),
        ({"penalty": -1}, "penalty must be"),
        ({"max_minutes": 0}, "max_minutes must be"),
        ({"size": 8}, "size must be"),
        ({"learning_rate": 1e4, "weight_decay": 1e4, "optimiser": "sgd", "batch": 8, "steps": 10}, "diverged"),
    ],
)
def test_a_mistake_is_named(train, options, message):
    with pytest.raises(InputError, match=message):
        train(**options)


@pytest.mark.parametrize(
    ("train_classes", "message"),
    [([], "at least 2 classes"), (["a", "e"], "'e' is not in the data"), (["a", "c "], "training classes too: c")],
)
def test_class_names_are_read_as_labels_are_and_checked(pictures, train_classes, message):
    images, numbers = pictures([6] * 4)
    with pytest.raises(InputError, match=message):
        train_backbone(images, train_classes, ["c ", "d"], labels=np.array(["a", "b", "c ", "d"])[numbers])


@pytest.fixture
def command(pictures, tmp_path, monkeypatch, few_validations):
    monkeypatch.chdir(tmp_path)
    images, labels = pictures([8] * 6)
    np.savez("images.npz", images=images, labels=labels)
    Path("train.txt").write_text("0\n1\n2\n3")
    Path("val.txt").write_text("4\n5")

    def call(source, options):
        shared = "--train-classes train.txt --val-classes val.txt --steps 1 --batch 8 --device cpu"
        return run(f"train-backbone {source} {shared} {options}".split())

    return call


def test_the_command_fine_tunes_and_its_backbone_embeds(command, pictures, capsys):
    images, labels = pictures([8] * 6)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "saved", safe_serialization=True)
    options = "-o net --backbone saved --size 32"
    assert command("images.npz", f"{options} --val-classes train.txt") == 1
    assert "training classes too" in capsys.readouterr().err
    assert command("images.npz", f"{options} --centre") == 1
    assert "cannot subtract a centre" in capsys.readouterr().err
    assert command("images.npz", options) == 0
    assert sorted(path.name for path in Path().glob("net*")) == ["net", "net.last", "net.png"]
    assert run(["embed", "images.npz", "--backbone", "net", "-o", "features.npz"]) == 0
    assert np.load("features.npz")["labels"].tolist() == labels.tolist()
    assert not np.allclose(np.load("features.npz")["features"], embed(images, "saved@32").features)


@pytest.mark.parametrize("output", ["photos/images/0", "photos/images/1.png", "photos/labels.csv", "train.txt"])
def test_no_output_replaces_an_input_or_an_image(command, pictures, capsys, output):
    """The first one's chart would be photos/images/0.png."""
    images, labels = pictures([8] * 6)
    Path("photos/images").mkdir(parents=True)
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(f"photos/images/{number}.png")
    Path("photos/labels.csv").write_text("file,label\n" + "".join(f"{n}.png,{c}\n" for n, c in enumerate(labels)))
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert command("photos", f"-o {output}") == 1
    assert "choose another name" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


TWO_PROCESSES = """
import os, torch, lowshot
from lowshot.orthoshot import training, validation
from lowshot.orthoshot.image_sampling import Sampler
from lowshot.orthoshot.processes import join_processes
from lowshot.orthoshot.trainer import Trainer

training._SECONDS_BETWEEN_CHECKPOINTS = 0
validation._EPISODES = 50

def train(**options):
    options |= dict(backbone="conv4", ways=3, steps=3, max_minutes=60, penalty=1, maxup=2, device="cpu")
    trained = lowshot.train_backbone("images.npz", range(6), range(6, 8), **options)
    return {name: parameter.detach() for name, parameter in trained.last.network.named_parameters()}

def report_and_stop(*arguments):
    report(*arguments)
    raise KeyboardInterrupt

with join_processes("cpu") as process:
    means = [torch.full((2, 3), float(process.rank)).T, torch.tensor(2.0 * process.rank)]
    process.average(means)
    drawn, draw = [], Sampler.draw
    Sampler.draw = lambda sampler, seed: drawn.append(draw(sampler, seed)) or drawn[-1]
    unbroken = train()
    places = [places.tolist() for _, places in drawn]
    report, Trainer._report = Trainer._report, report_and_stop
    try:
        train(checkpoint="run")
    except KeyboardInterrupt:
        Trainer._report = report
    assert process.agreed(os.path.exists("run"))
    torch.save(dict(means=means, unbroken=unbroken, resumed=train(checkpoint="run"), places=places), str(process.rank))
"""


def test_two_processes_draw_different_episodes_keep_equal_weights_and_resume(pictures, tmp_path):
    images, labels = pictures([10] * 8)
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    (tmp_path / "train.py").write_text(TWO_PROCESSES)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node=2", "train.py"], cwd=tmp_path, check=True, timeout=300)
    first, second = (torch.load(tmp_path / rank) for rank in "01")
    torch.testing.assert_close(first["means"], [torch.full((3, 2), 0.5), torch.tensor(1.0)])
    for weights in (second["unbroken"], first["resumed"], second["resumed"]):
        torch.testing.assert_close(weights, first["unbroken"], rtol=0, atol=0)
    assert len({str(places) for places in first["places"] + second["places"]}) == 2 * len(first["places"]) >= 6
