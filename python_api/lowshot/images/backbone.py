"""A network with its preprocessing: from timm, or from a file."""

import difflib
import json
import logging
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lowshot.errors import InputError, images_extra
from lowshot.images.networks import LEAST_SIZE, NETWORKS
from lowshot.images.preprocessing import Preprocessing, normalised  # noqa: F401
from lowshot.io.atomic import PathLike
from lowshot.io.tensor_file import TensorFormat, assembling, checksum
from lowshot.runtime.torch_state import seeded

BACKBONE_FILE = TensorFormat("backbone", 1)
PRESETS = {"default": "vit_small_patch14_dinov2.lvd142m@168", "fast": "vit_small_patch14_dinov2.lvd142m@98"}
MOST_SIZE = 1024


def _timm_network(name: str, pretrained: bool) -> nn.Module:
    with images_extra():
        import timm

    architecture = name.partition(".")[0]
    if not name.startswith("local-dir:") and not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture, [*PRESETS, *timm.list_models()], n=1)
        raise InputError(
            f"backbone {name!r} is not a file, a preset or a timm model."
            + "".join(f" Did you mean {c!r}?" for c in close)
        )
    # The hub's client logs each retry, and the one line below says it all.
    hub_log = logging.getLogger("huggingface_hub")
    level = hub_log.level
    hub_log.setLevel(logging.ERROR)
    try:
        with seeded(0):
            return timm.create_model(name, pretrained=pretrained, num_classes=0)
    except Exception as error:  # the hub's client, its HTTP library and timm each have their own
        cause = str(error).strip().partition("\n")[0][:150]
        raise InputError(
            f"could not load backbone {name!r} ({cause}); it needs the network once, or else give a file"
        ) from error
    finally:
        hub_log.setLevel(level)


@dataclass
class Backbone:
    """`weights` is empty if they come from the hub, and `checksum` then guards against their changing."""

    name: str  # a key of NETWORKS, or a timm name
    preprocessing: Preprocessing
    checksum: str
    weights: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, preprocessing: Preprocessing, weights: dict[str, Tensor]) -> "Backbone":
        copies = {key: value.detach().to("cpu", copy=True) for key, value in weights.items()}
        return cls(name, preprocessing, checksum("", copies), copies)

    @classmethod
    def restore(cls, description: dict[str, Any], weights: dict[str, Tensor]) -> "Backbone":
        preprocessing = Preprocessing(**description["preprocessing"])
        # A file must not be able to point timm at a repository or a folder.
        if not description["name"].replace("_", "").replace(".", "").replace("-", "").isalnum():
            raise ValueError("not a backbone's name")
        if not (LEAST_SIZE <= preprocessing.size <= MOST_SIZE and 0 < preprocessing.crop <= 1):
            raise ValueError("not an image size")
        return cls(description["name"], preprocessing, description["checksum"], weights)

    @property
    def description(self) -> dict[str, Any]:
        return {"name": self.name, "preprocessing": asdict(self.preprocessing), "checksum": self.checksum}

    @property
    def origin(self) -> dict[str, Any]:
        """All that decides an image's features, in a form that JSON keeps."""
        return json.loads(json.dumps(self.description | {"model_args": {}, "published": not self.weights}))

    @classmethod
    def from_origin(cls, origin: dict[str, Any] | None) -> "Backbone | None":
        return cls.restore(origin, {}) if origin and origin["published"] else None

    @property
    def identity(self) -> str:
        description = self.description
        for name in ("interpolation", "crop_mode", "mirror"):
            if description["preprocessing"][name] == getattr(Preprocessing, name):
                del description["preprocessing"][name]
        return json.dumps(description, sort_keys=True)

    @cached_property
    def network(self) -> nn.Module:
        """Built when first needed, so that cached features need neither timm nor the hub."""
        with seeded(0):
            network = NETWORKS[self.name]() if self.name in NETWORKS else None
        if network is None:
            network = _timm_network(self.name, not self.weights)
            if not self.weights and checksum("", network.state_dict()) != self.checksum:
                raise InputError(f"the weights of backbone {self.name!r} have changed since this model was fitted")
            _resize(network, self.preprocessing.size)
        try:
            network.load_state_dict(self.weights or network.state_dict())
        except RuntimeError as error:
            raise InputError(f"the saved weights do not fit backbone {self.name!r}") from error
        return network.eval()

    def save(self, path: PathLike) -> None:
        """With its weights, so that it works offline."""
        whole = self if self.weights else Backbone.of(self.name, self.preprocessing, self.network.state_dict())
        BACKBONE_FILE.write(path, whole.description, whole.weights)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "network"}


def _resize(network: Any, size: int) -> None:
    """Transformers are built for one size."""
    if hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(size, size))
    elif network.pretrained_cfg.get("fixed_input_size") and size != network.pretrained_cfg["input_size"][-1]:
        raise InputError(f"this backbone takes only images of {network.pretrained_cfg['input_size'][-1]} pixels")


def load_backbone(spec: PathLike) -> Backbone:
    """A preset, a timm name or a folder that timm saved, with `@size` if wished; or a backbone file."""
    spec = str(spec)
    if spec not in PRESETS and (Path(spec).is_file() or ("/" in spec and not Path(spec.partition("@")[0]).is_dir())):
        with assembling(spec):
            return Backbone.restore(*BACKBONE_FILE.read(spec))
    name, _, size = PRESETS.get(spec, spec).partition("@")
    if name in NETWORKS:
        raise InputError(f"backbone {name!r} has no pretrained weights; make some with `lowshot train-backbone`")
    if size and not (size.isdecimal() and LEAST_SIZE <= int(size) <= MOST_SIZE):
        raise InputError(f"a backbone's size must be from {LEAST_SIZE} to {MOST_SIZE} pixels, got {size!r}")
    is_local = Path(name, "config.json").is_file()
    network: Any = _timm_network(f"local-dir:{name}" if is_local else name, True)
    config, published = network.pretrained_cfg, checksum("", network.state_dict())
    crop = 1.0 if size else min(1.0, config.get("crop_pct") or 1.0)
    preprocessing = Preprocessing(
        int(size or config["input_size"][-1]), crop, tuple(config["mean"]), tuple(config["std"])
    )
    _resize(network, preprocessing.size)
    name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
    backbone = (
        Backbone.of(name, preprocessing, network.state_dict()) if is_local else Backbone(name, preprocessing, published)
    )
    backbone.network = network.eval()
    return backbone
