"""Finds and builds timm's networks. Their weights come through `hub.fetch`, so that their revision is known."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from lowshot.errors import InputError, about, images_extra
from lowshot.images.hub import fetch, first_line
from lowshot.images.preprocessing import Preprocessing
from lowshot.io.text_files import read_json
from lowshot.runtime.torch_state import seeded

with images_extra():
    import timm

_CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Pretrained:
    """A network at its own size, with what is needed to build it again."""

    network: nn.Module
    name: str  # timm's name for the architecture, with the tag of its weights if timm knows that
    model_args: dict[str, Any]
    revision: str | None = None


def known_names() -> list[str]:
    """Returns the names of all of timm's networks, with and without their tags."""
    return [*timm.list_models(), *timm.list_pretrained()]


def is_known(name: str) -> bool:
    """Whether timm has this architecture, and this tag if `name` has one."""
    try:
        return timm.is_model(name.partition(".")[0]) and ("." not in name or bool(timm.get_pretrained_cfg(name)))
    except RuntimeError:  # timm's error for an unknown tag
        return False


def create(name: str, **arguments: Any) -> nn.Module:
    """Calls `timm.create_model` for a network with no classifier, and leaves the global random state alone."""
    try:
        with seeded(0):
            return timm.create_model(name, num_classes=0, **arguments)
    except Exception as error:  # timm, torch and safetensors each have their own.
        raise InputError(f"could not load backbone {name!r} ({first_line(error)})") from error


def _weight_files(usual_name: str | None) -> tuple[str, ...]:
    """Names the files that may hold a model's weights, safetensors first, given the name in timm's config."""
    if usual_name is None:
        return _WEIGHTS
    return usual_name.replace("pytorch_model.bin", "model.safetensors"), usual_name


def load_published(name: str, revision: str | None) -> Pretrained:
    """Loads a model that timm knows by name.

    Args:
        name: an architecture, perhaps with a tag.
        revision: of its repository on the hub; by default the one in the hub's cache, or else the newest.
    """
    config = timm.get_pretrained_cfg(name) if is_known(name) else None
    source = {}
    if config and config.hf_hub_id:
        path, revision = fetch(config.hf_hub_id, _weight_files(config.hf_hub_filename), revision)
        # Only "hf" says that the hub's file, and not the authors' original, needs the model's own loader.
        source = {"file": str(path), "custom_load": config.custom_load == "hf"}
    network: Any = create(name, pretrained=True, pretrained_cfg_overlay=source)
    return Pretrained(network, _name_of(network), {}, revision)


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict) or "architecture" not in config:
        raise InputError("is not a timm model, since it names no 'architecture'")
    return config


def download_repository(repository: str, revision: str | None) -> Path:
    """Fetches the config and the weights of a timm model on the hub, and returns their folder."""
    config = fetch(repository, [_CONFIG], revision)
    with about(repository):
        _read_config(config.path)
    fetch(repository, _WEIGHTS, config.revision)
    return config.path.parent


def load_folder(folder: Path) -> Pretrained:
    """Loads a model that timm saved, with the arguments that set it apart from timm's model of the same name."""
    with about(folder / _CONFIG):
        saved_config = _read_config(folder / _CONFIG)
    network: Any = create(f"local-dir:{folder}", pretrained=True)
    name = _name_of(network)
    model_args = dict(saved_config.get("model_args") or {})
    model_args.pop("num_classes", None)
    # timm also takes the size to build for from the folder's config.
    config = network.pretrained_cfg
    usual = timm.get_pretrained_cfg(name)
    if config.get("fixed_input_size") and not (usual and tuple(usual.input_size) == tuple(config["input_size"])):
        model_args.setdefault("img_size", list(config["input_size"][1:]))
    return Pretrained(network, name, model_args)


def _name_of(network: Any) -> str:
    architecture = network.pretrained_cfg["architecture"]
    tagged = f"{architecture}.{network.pretrained_cfg.get('tag')}"
    return tagged if is_known(tagged) else architecture


def preprocessing_of(network: Any, size: int | None) -> Preprocessing:
    """Returns the preprocessing that timm gives a network. At a `size` of the user's choice, no margin is cropped."""
    config = network.pretrained_cfg
    return Preprocessing(
        size=size or config["input_size"][-1],
        crop=1.0 if size else min(1.0, config.get("crop_pct") or 1.0),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        interpolation=config.get("interpolation") or "bicubic",
        crop_mode=config.get("crop_mode") or "center",
    )


def resize(network: Any, model_args: dict[str, Any], size: int) -> None:
    """Adapts a transformer, which is built for one size, to images of `size` pixels."""
    own_size = model_args.get("img_size") or network.pretrained_cfg["input_size"][1:]
    # At its own size a network is left alone, since some versions of timm would choose new windows for Swin.
    if own_size in (size, [size, size], (size, size)):
        return
    if hasattr(network, "set_input_size"):
        try:
            network.set_input_size(img_size=(size, size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise InputError(f"this backbone cannot take images of {size} pixels ({first_line(error)})") from error
    elif network.pretrained_cfg.get("fixed_input_size"):
        raise InputError(f"this backbone takes only images of {network.pretrained_cfg['input_size'][-1]} pixels")
