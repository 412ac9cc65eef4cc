"""Saves training as it goes, and resumes it.

Format 2 describes a run by `data`, `requested` and `recipe` (see `RunIdentity`), and by the trainer's `progress`.
Its tensors are `last/<name>` for the weights, `optimiser/<name>/<key>` for the optimiser, and any of the trainer's own.
Format 1 held one checksum of the data and the recipe together, so its recipe is found by trying those that it could be.
"""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lowshot.errors import InputError
from lowshot.io.atomic import PathLike, check_writable
from lowshot.io.tensor_file import TensorFormat, assembling, checksum, under

VERSION = 2
WEIGHTS_PREFIX = "last/"
OPTIMISER_PREFIX = "optimiser/"


def digest(facts: Any) -> str:
    """A checksum of anything that JSON can hold, as eight hexadecimal digits."""
    return checksum(json.dumps(facts), {})


@dataclass(frozen=True)
class RunIdentity:
    """What tells one training run from another.

    A file is this run's if its `data` is the same, and either its `requested` or its `recipe` is too.
    So the same command resumes a run even after the defaults have changed.

    Args:
        data: a `digest` of all that must be the same but the recipe: the data, the seed and so on.
        requested: the part of the recipe that the user spelled out, such as its name and the changes to it.
        recipe: every setting that a new run would have.
        version_1_recipes: gives the recipes with which format 1 could have begun this run, each under the identity
            that it would have had. It is called only for a file of that format.
    """

    data: str
    requested: Mapping[str, Any]
    recipe: Mapping[str, Any]
    version_1_recipes: Callable[[], Mapping[str, Mapping[str, Any]]] = dict


class SavedRun(NamedTuple):
    """A run as it was last saved."""

    recipe: dict[str, Any]  # The one that it began with, as JSON holds it: tuples have become lists.
    progress: dict[str, Any]
    tensors: dict[str, Tensor]


class Checkpoint:
    """The file of one training run.

    Args:
        path: the file. With None, nothing is read or written, but `is_due` still keeps time.
        kind: "checkpoint" for CP-AAN, or "training" for a backbone.
        identity: the run.
        seconds_between_saves: how long after a save `is_due` becomes true.
    """

    def __init__(
        self,
        path: PathLike | None,
        kind: Literal["checkpoint", "training"],
        identity: RunIdentity,
        seconds_between_saves: float,
    ) -> None:
        self.path = path
        self.identity = identity
        self.seconds_between_saves = seconds_between_saves
        self._format = TensorFormat(kind, VERSION)
        self._recipe = identity.recipe
        self._saved_at = time.monotonic()

    def resume(self) -> SavedRun | None:
        """Reads the file, if there is one. Later saves keep its recipe, which the caller must train with.

        Returns:
            The run so far, or None if it has not begun.

        Raises:
            InputError: if the file cannot be written, is damaged, or is another run's.
        """
        if not self.path:
            return None
        check_writable(self.path)
        if not Path(self.path).exists():
            return None
        description, tensors = self._format.read(self.path)
        with assembling(self.path):
            if "identity" in description:  # Format 1, in which the rest of the description is the progress.
                recipe = self.identity.version_1_recipes().get(description.pop("identity"))
                progress = description
            else:
                recipe = description["recipe"] if self._is_this_run(description) else None
                progress = description["progress"]
        if recipe is None:
            raise InputError(
                f"{self.path}: is a checkpoint for other data, settings or seed; delete it or name another"
            )
        self._recipe = _as_json(recipe)
        return SavedRun(self._recipe, progress, tensors)

    def is_due(self) -> bool:
        """Whether it is time to `save` again."""
        return time.monotonic() - self._saved_at >= self.seconds_between_saves

    def save(self, progress: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        """Replaces the file, once the new one is complete.

        Args:
            progress: how far the run has come, as JSON can hold it.
            tensors: `training_state`, and any others.
        """
        if self.path:
            description = {
                "data": self.identity.data,
                "requested": dict(self.identity.requested),
                "recipe": dict(self._recipe),
                "progress": dict(progress),
            }
            self._format.write(self.path, description, tensors)
        self._saved_at = time.monotonic()

    def _is_this_run(self, description: dict[str, Any]) -> bool:
        same_request = description["requested"] == _as_json(self.identity.requested)
        same_recipe = description["recipe"] == _as_json(self.identity.recipe)
        return description["data"] == self.identity.data and (same_request or same_recipe)


def training_state(module: nn.Module, optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The weights of a network and the state of its optimiser, by name, for `Checkpoint.save`. None is a copy."""
    tensors = module.state_dict(prefix=WEIGHTS_PREFIX)
    for name, parameter in module.named_parameters():
        for key, value in optimiser.state.get(parameter, {}).items():
            tensors[f"{OPTIMISER_PREFIX}{name}/{key}"] = value
    return tensors


def load_training_state(module: nn.Module, optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    """Puts back what `training_state` gave. Call it before a step is captured as a CUDA graph.

    Args:
        module: the network, already on its device and in its memory format.
        optimiser: the optimiser of its parameters.
        tensors: a `SavedRun`'s.
    """
    module.load_state_dict(under(WEIGHTS_PREFIX, tensors))
    for name, parameter in module.named_parameters():
        state = {}
        for key, value in under(f"{OPTIMISER_PREFIX}{name}/", tensors).items():
            # A fused optimiser reads its moments in the parameter's own memory order.
            is_moment = value.shape == parameter.shape
            state[key] = torch.empty_like(parameter).copy_(value) if is_moment else value.to(parameter.device)
        optimiser.state[parameter] = state


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as they come back from a file, where tuples have become lists."""
    return json.loads(json.dumps(dict(settings)))
