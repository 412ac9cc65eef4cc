"""A network with its preprocessing, and the file that holds them."""

import difflib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowshot.errors import InputError
from lowshot.images.networks import NETWORKS
from lowshot.images.preprocessing import CROP_MODES, INTERPOLATIONS, MAX_SIZE, MIN_SIZE, Preprocessing
from lowshot.io.atomic import PathLike
from lowshot.io.tensor_file import TensorFormat, assembling, checksum
from lowshot.runtime.torch_state import seeded, standard_torch_state

# Format 2 added `revision`, `model_args` and three fields of Preprocessing. Their defaults are what format 1 did.
BACKBONE_FILE = TensorFormat("backbone", 2)
DEFAULT_NETWORK = "vit_small_patch14_dinov2.lvd142m"
PRESET_SIZES = {"default": 168, "fast": 98}
_HUB_PREFIXES = ("hf-hub:", "timm/")
# A file must not be able to point timm at another repository or file, by a name or by an argument.
_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_LOADING_ARGUMENT = re.compile(r"pretrained.*|checkpoint_path|cache_dir|model_name|device|dtype")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass
class Backbone:
    """A network that turns images into features. `load_backbone` and `train_backbone` make one.

    Args:
        name: a key of `NETWORKS`, or a timm name.
        preprocessing: how images are prepared for it.
        checksum: identifies the weights. If they are the hub's, it is that of the weights as published.
        weights: the network's state, or nothing if it is to come from the hub.
        revision: the commit on the hub that the weights are from, if they are timm's and it is known.
        model_args: arguments for `timm.create_model`.
    """

    name: str
    preprocessing: Preprocessing
    checksum: str
    weights: dict[str, Tensor] = field(default_factory=dict, repr=False)
    revision: str | None = None
    model_args: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        name: str,
        preprocessing: Preprocessing,
        weights: dict[str, Tensor],
        model_args: dict[str, Any] | None = None,
    ) -> "Backbone":
        """Makes a backbone that holds its weights.

        Args:
            name: one of lowshot's networks, or a timm architecture.
            preprocessing: how images are prepared for it.
            weights: its state dict, which is copied.
            model_args: keywords for timm's constructor.

        Returns:
            The backbone.
        """
        copies = {key: value.detach().to("cpu", copy=True) for key, value in weights.items()}
        return cls(name, preprocessing, checksum("", copies), copies, model_args=dict(model_args or {}))

    def with_weights(self, weights: dict[str, Tensor], preprocessing: Preprocessing | None = None) -> "Backbone":
        """Gives the same architecture other weights.

        Args:
            weights: a state dict, which is copied.
            preprocessing: by default, this backbone's.

        Returns:
            A new backbone.
        """
        return Backbone.of(self.name, preprocessing or self.preprocessing, weights, self.model_args)

    @classmethod
    def restore(cls, description: dict[str, Any], weights: dict[str, Tensor]) -> "Backbone":
        """Rebuilds a backbone from a file's contents, without loading Pillow or timm.

        Args:
            description: its `description`, from this or any earlier version.
            weights: its `weights`.

        Returns:
            The backbone.

        Raises:
            KeyError, TypeError, ValueError: if the description is not sound. Call it within `assembling`.
        """
        settings = Preprocessing(**description["preprocessing"])
        preprocessing = replace(settings, mean=tuple(settings.mean), std=tuple(settings.std))
        revision = description.get("revision")
        model_args = dict(description.get("model_args", {}))
        is_sound = (
            _PLAIN_NAME.fullmatch(description["name"])
            and (revision is None or _COMMIT.fullmatch(revision))
            and not any(map(_LOADING_ARGUMENT.fullmatch, model_args))
            and MIN_SIZE <= preprocessing.size <= MAX_SIZE
            and 0 < preprocessing.crop <= 1
            and preprocessing.interpolation in INTERPOLATIONS
            and preprocessing.crop_mode in CROP_MODES
        )
        if not is_sound:
            raise ValueError("not a backbone's description")
        return cls(description["name"], preprocessing, description["checksum"], weights, revision, model_args)

    @classmethod
    def from_origin(cls, origin: dict[str, Any] | None) -> "Backbone | None":
        """Finds the backbone that made some features. Nothing is downloaded until it is used.

        Args:
            origin: the features' origin, or None if it is not known.

        Returns:
            The backbone, or None unless its weights are published ones that timm can fetch.
        """
        if origin is None or not origin.get("published"):
            return None
        with assembling("the record of these features' origin"):
            return cls.restore(origin, {})

    @property
    def description(self) -> dict[str, Any]:
        """Everything but the weights, for a file's header."""
        return {
            "name": self.name,
            "preprocessing": asdict(self.preprocessing),
            "checksum": self.checksum,
            "revision": self.revision,
            "model_args": self.model_args,
        }

    @property
    def origin(self) -> dict[str, Any]:
        """What features from this backbone carry with them, as it will come back from JSON."""
        is_published = not self.weights or self.revision is not None
        return json.loads(json.dumps(self.description | {"published": is_published}))

    @cached_property
    def network(self) -> nn.Module:
        """The network in evaluation mode. It is built when first needed, so cached features need no timm or hub."""
        with standard_torch_state():
            network = self._network_from_own_weights() if self.weights else self._network_from_hub()
            return network.eval()

    def _network_from_own_weights(self) -> nn.Module:
        if self.name in NETWORKS:
            with seeded(0):
                network = NETWORKS[self.name]()
        else:
            from lowshot.images import timm_models

            network = timm_models.create(self.name, **self.model_args)
            timm_models.resize(network, self.model_args, self.preprocessing.size)
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:
            raise InputError(f"the saved weights do not fit backbone {self.name!r}") from error
        return network

    def _network_from_hub(self) -> nn.Module:
        from lowshot.images import timm_models

        network = timm_models.load_published(self.name, self.revision).network
        if checksum("", network.state_dict()) != self.checksum:
            raise InputError(f"the weights of backbone {self.name!r} have changed since this model was fitted")
        timm_models.resize(network, self.model_args, self.preprocessing.size)
        return network

    def save(self, path: PathLike) -> None:
        """Writes the backbone with its weights, so that it works offline and gives features of the same origin.

        Args:
            path: the file to write. It is replaced only once the new one is complete.
        """
        BACKBONE_FILE.write(path, self.description, self.weights or self.network.state_dict())

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out the network, which may be on a GPU."""
        return {key: value for key, value in vars(self).items() if key != "network"}


def _split_options(spec: str) -> tuple[str, int | None, str | None]:
    """Splits `name@revision@size` into name, size and revision. Only a repository on the hub can have a revision."""
    if Path(spec).is_dir():
        return spec, None, None
    name, separator, size = spec.rpartition("@")
    is_repository = spec.startswith(_HUB_PREFIXES)
    if not separator or (is_repository and not (size.isdecimal() and len(size) <= len(str(MAX_SIZE)))):
        name = spec
        size = ""
    if size and not (size.isdecimal() and MIN_SIZE <= int(size) <= MAX_SIZE):
        raise InputError(f"a backbone's size must be from {MIN_SIZE} to {MAX_SIZE} pixels, got {size!r}")
    revision = ""
    if is_repository:
        name, _, revision = name.partition("@")
    return name, int(size) if size else None, revision or None


def _from_folder(folder: Path, size: int | None) -> Backbone:
    from lowshot.images import timm_models

    found = timm_models.load_folder(folder)
    preprocessing = timm_models.preprocessing_of(found.network, size)
    timm_models.resize(found.network, found.model_args, preprocessing.size)
    backbone = Backbone.of(found.name, preprocessing, found.network.state_dict(), found.model_args)
    # The network is built afresh from what will be saved, so that a saved model cannot give other features.
    with assembling(folder):
        return Backbone.restore(backbone.description, backbone.weights)


def _from_timm_name(name: str, size: int | None, revision: str | None) -> Backbone:
    from lowshot.images import timm_models

    if not timm_models.is_known(name):
        close = difflib.get_close_matches(name, [*PRESET_SIZES, *timm_models.known_names()], n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"backbone {name!r} is not a file, a preset or a timm model.{hint}")
    found = timm_models.load_published(name, revision)
    preprocessing = timm_models.preprocessing_of(found.network, size)
    backbone = Backbone(found.name, preprocessing, checksum("", found.network.state_dict()), revision=found.revision)
    timm_models.resize(found.network, {}, preprocessing.size)
    backbone.network = found.network.eval()
    return backbone


def _from_repository(repository: str, size: int | None, revision: str | None) -> Backbone:
    from lowshot.images import timm_models

    owner, _, name = repository.partition("/")
    if owner == "timm" and timm_models.is_known(name):
        return _from_timm_name(name, size, revision)
    # A model file may not name a repository, so it will hold these weights as it does a folder's.
    return _from_folder(timm_models.download_repository(repository, revision), size)


def _check_runs(backbone: Backbone, spec: str) -> None:
    """Refuses a network that needs larger images, or takes one channel. Only running it can tell."""
    network = backbone.network
    size = backbone.preprocessing.size
    try:
        network(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"backbone {spec!r} cannot take colour images of {size} x {size} pixels ({cause})") from error


@standard_torch_state()
def load_backbone(spec: PathLike) -> Backbone:
    """Finds the backbone that a user named.

    Args:
        spec: a backbone file; or one of these, with `@size` after it if wished: "default", "fast", a timm name, a
            folder that timm saved, or `hf-hub:owner/name` with `@revision` if wished.

    Returns:
        The backbone.

    Raises:
        InputError: if there is no such backbone, or it cannot be fetched, or it cannot take that size.
    """
    spec = str(spec)
    if spec not in PRESET_SIZES and Path(spec).is_file():
        with assembling(spec):
            return Backbone.restore(*BACKBONE_FILE.read(spec))
    name, size, revision = _split_options(spec.removeprefix("local-dir:"))
    if name in PRESET_SIZES:
        return _from_timm_name(DEFAULT_NETWORK, size or PRESET_SIZES[name], None)
    if name in NETWORKS:
        raise InputError(f"backbone {name!r} has no pretrained weights; make some with `lowshot train-backbone`")
    if Path(name, "config.json").is_file():
        backbone = _from_folder(Path(name), size)
    elif name.startswith(_HUB_PREFIXES):
        backbone = _from_repository(name.removeprefix("hf-hub:"), size, revision)
    elif "/" in name:
        problem = "has no config.json" if Path(name).is_dir() else "no such file; for the hub's, put hf-hub: before it"
        raise InputError(f"{name}: {problem}")
    else:
        backbone = _from_timm_name(name, size, None)
    _check_runs(backbone, spec)
    return backbone
