"""Learn new classes from a few examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowshot.errors import InputError

if TYPE_CHECKING:
    from lowshot.classifier import LowShotClassifier

__all__ = ["InputError", "LowShotClassifier"]


def __getattr__(name: str) -> Any:
    # Loading torch takes seconds, and `lowshot --help` does not need it.
    if name == "LowShotClassifier":
        return import_module("lowshot.classifier").LowShotClassifier
    if name == "__version__":
        return import_module("importlib.metadata").version("lowshot")
    raise AttributeError(f"module 'lowshot' has no attribute {name!r}")
