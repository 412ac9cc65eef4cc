import http.server
import json
import pickle
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from lowshot import InputError, LowShotClassifier, embed
from lowshot.images.backbone import Backbone, load_backbone
from lowshot.images.origin import check_same_origin
from lowshot.io.sources import open_data

NAME = "test_resnet.r160_in1k"
FIRST, SECOND = "a" * 40, "b" * 40
PIXELS = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _no_feature_cache(_own_cache, monkeypatch):
    monkeypatch.setenv("LOWSHOT_CACHE", "off")


class Hub(http.server.HTTPServer):
    """A stand-in for the hub on a port of its own."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.files, self.requests = {}, 0

    def publish(self, repository, commit, folder):
        for file in Path(folder).iterdir():
            for revision in (commit, "main"):
                self.files[f"/{repository}/resolve/{revision}/{file.name}"] = commit, file.read_bytes()


class HubRequest(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        commit, body = self.server.files.get(self.path, (None, b""))
        if "unreachable" in self.path:
            return None  # The connection closes with no answer.
        self.send_response(200 if commit else 404)
        headers = (
            {"X-Repo-Commit": commit, "ETag": f"{commit}{len(body)}"} if commit else {"X-Error-Code": "EntryNotFound"}
        )
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # Older clients keep their own copy of the template.
        template = settings["HUGGINGFACE_CO_URL_TEMPLATE"]
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(address), "the client would ask the real hub"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def save_folder(name, seed=0, config=None, **model_args):
    """Writes a random network to ./saved as timm lays it out, and returns it without its classifier."""
    torch.manual_seed(seed)
    network = timm.create_model(name, pretrained_cfg_overlay=config, **model_args)
    with torch.no_grad():
        # timm starts biases at zero and scales at a constant, which would hide mistakes in their use.
        for weight in network.parameters():
            weight += 0.02 * torch.randn_like(weight)
    settings = {key: value for key, value in network.pretrained_cfg.items() if key not in ("url", "hf_hub_id")}
    description = {"architecture": settings.pop("architecture"), "pretrained_cfg": settings, "model_args": model_args}
    Path("saved").mkdir(exist_ok=True)
    Path("saved/config.json").write_text(json.dumps(description))
    safetensors.torch.save_file(network.state_dict(), "saved/model.safetensors")
    network.reset_classifier(0)
    return network.eval()


@torch.no_grad()
def features_by_timm(network):
    mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    return network(((torch.from_numpy(PIXELS) / 255 - mean) / std).permute(0, 3, 1, 2)).numpy()


def assert_features(backbone, expected):
    np.testing.assert_allclose(embed(PIXELS, backbone).features, expected, atol=1e-5)


AT_32 = {"input_size": (3, 32, 32), "crop_pct": 1.0}


@pytest.mark.parametrize(
    ("name", "model_args"),
    [
        ("test_resnet", {"act_layer": "gelu"}),
        ("test_vit", {}),
        ("test_vit", {"num_heads": 4, "init_values": 0.5, "reg_tokens": 2}),
        ("test_vit", {"global_pool": "avg"}),
        ("test_vit", {"qk_norm": True}),
        ("test_vit", {"qkv_bias": False}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}),
    ],
)
def test_a_folder_gives_timms_features_before_and_after_saving(name, model_args):
    expected = features_by_timm(save_folder(name, config=AT_32, **model_args))
    assert_features("saved", expected)
    load_backbone("saved").save("file")
    LowShotClassifier("prototypes", backbone="saved").fit(PIXELS, [0, 1, 2]).save("model")
    shutil.rmtree("saved")
    assert_features("file", expected)
    assert_features(LowShotClassifier.load("model").backbone_, expected)


def test_a_transformer_at_another_size_is_the_same_after_saving():
    save_folder("test_vit", config={"interpolation": "bilinear", "crop_mode": "squash"})
    backbone = load_backbone("saved@48")
    settings = backbone.preprocessing
    assert (settings.size, settings.crop, settings.interpolation, settings.crop_mode) == (48, 1, "bilinear", "squash")
    backbone.save("file")
    assert load_backbone("file").origin == backbone.origin
    assert_features("file", embed(PIXELS, backbone).features)


@pytest.mark.parametrize("prefix", ["", "timm/", "hf-hub:timm/"])
def test_each_spelling_loads_the_hubs_model_and_asks_only_once(hub, prefix):
    expected = features_by_timm(save_folder(NAME))
    hub.publish(f"timm/{NAME}", FIRST, "saved")
    backbone = load_backbone(f"{prefix}{NAME}@32")
    assert (backbone.name, backbone.revision, backbone.weights) == (NAME, FIRST, {})
    hub.requests = 0
    assert_features(f"{prefix}{NAME}@32", expected)
    assert hub.requests == 0


def test_a_model_keeps_to_its_revision_when_the_hub_changes(hub):
    expected = features_by_timm(save_folder(NAME))
    hub.publish(f"timm/{NAME}", FIRST, "saved")
    LowShotClassifier("prototypes", backbone=f"{NAME}@32").fit(PIXELS, [0, 1, 2]).save("model")
    assert Path("model").stat().st_size < 50_000
    newer = features_by_timm(save_folder(NAME, seed=1))
    hub.publish(f"timm/{NAME}", SECOND, "saved")
    shutil.rmtree("hub")
    assert_features(f"{NAME}@32", newer)
    assert_features(f"timm/{NAME}@{FIRST}@32", expected)
    backbone = LowShotClassifier.load("model").backbone_
    assert_features(backbone, expected)
    with pytest.raises(InputError, match="have changed"):
        embed(PIXELS, replace(backbone, revision=None))


def test_another_owners_repository_is_held_whole(hub):
    expected = features_by_timm(save_folder("test_vit", config=AT_32, num_heads=4))
    hub.publish("someone/net", FIRST, "saved")
    backbone = load_backbone("hf-hub:someone/net")
    assert_features(backbone, expected)
    assert backbone.weights
    assert Backbone.from_origin(backbone.origin) is None


def test_a_hub_that_does_not_answer_is_asked_once(hub):
    with pytest.raises(InputError, match="needs the network once"):
        load_backbone("hf-hub:unreachable/net")
    assert hub.requests == 1


def test_saved_features_say_where_they_came_from(hub):
    save_folder(NAME)
    hub.publish(f"timm/{NAME}", FIRST, "saved")
    embed(PIXELS, f"{NAME}@32").save("features.npz")
    read = open_data("features.npz")
    assert read.origin["revision"] == FIRST
    assert_features(Backbone.from_origin(read.origin), read.features)
    assert Backbone.from_origin(None) is None

    load_backbone(f"{NAME}@32").save("file")
    check_same_origin(embed(PIXELS, "file").origin, read.origin)
    check_same_origin(read.origin | {"revision": SECOND}, read.origin)
    check_same_origin(None, read.origin)
    for other, message in [
        (load_backbone(f"{NAME}@48").origin, "size is 48, not 32"),
        (read.origin | {"name": "conv4"}, f"backbone is conv4, not {NAME}"),
        (read.origin | {"checksum": "0"}, "checksum of the weights is 0"),
        ({"name": 3}, "damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            check_same_origin(other, read.origin)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "hf-hub:someone/net"},
        {"name": "local-dir:saved"},
        {"revision": "../saved"},
        {"model_args": {"checkpoint_path": "saved/model.safetensors"}},
        {"model_args": {"pretrained_cfg_overlay": {"file": "saved/model.safetensors"}}},
        {"preprocessing": {"size": 100_000}},
        {"preprocessing": {"size": 32, "crop_mode": "other"}},
    ],
)
def test_a_description_can_name_only_an_architecture(change):
    description = {"name": NAME, "preprocessing": {"size": 32}, "checksum": "0"}
    assert Backbone.restore(description, {}).name == NAME
    with pytest.raises(ValueError, match="not a backbone's description"):
        Backbone.restore(description | change, {})


def test_a_pickle_leaves_out_the_network(backbone_file):
    backbone = load_backbone(backbone_file)
    expected = embed(PIXELS, backbone).features
    copy = pickle.loads(pickle.dumps(backbone))
    assert "network" not in vars(copy)
    assert_features(copy, expected)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet81", "Did you mean 'resnet18'"),
        ("resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("conv4", "no pretrained weights"),
        ("nowhere/net", "nowhere/net: no such file"),
        ("fast@big", "size must be"),
        ("resnet18@8", "size must be"),
        ("hf-hub:someone/nothing", "has no config.json"),
    ],
)
def test_a_wrong_name_is_explained(spec, message):
    with pytest.raises(InputError, match=message):
        load_backbone(spec)


@pytest.mark.parametrize("config", ['{"model_type": "dinov2"}', "not JSON"])
def test_a_folder_from_another_library_is_explained(config):
    Path("saved").mkdir()
    Path("saved/config.json").write_text(config)
    with pytest.raises(InputError, match=r"saved.config\.json: .*(not a timm model|JSON)"):
        load_backbone("saved")


def test_a_size_that_the_network_cannot_take_is_explained():
    save_folder("test_convnext")
    with pytest.raises(InputError, match="cannot take colour images of 16 x 16 pixels"):
        load_backbone("saved@16")
