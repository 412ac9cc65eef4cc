"""Learn new classes from a few examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowshot.errors import InputError

if TYPE_CHECKING:
    from lowshot.classifier import LowShotClassifier
    from lowshot.images.features import embed
    from lowshot.jobs.evaluate import evaluate
    from lowshot.orthoshot.training import train_backbone

__all__ = ["InputError", "LowShotClassifier", "embed", "evaluate", "train_backbone"]
_HOMES = {
    "LowShotClassifier": "lowshot.classifier",
    "evaluate": "lowshot.jobs.evaluate",
    "embed": "lowshot.images.features",
    "train_backbone": "lowshot.orthoshot.training",
}


def __getattr__(name: str) -> Any:
    # Loading torch takes seconds, and `lowshot --help` does not need it.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "__version__":
        return import_module("importlib.metadata").version("lowshot")
    raise AttributeError(f"module 'lowshot' has no attribute {name!r}")
