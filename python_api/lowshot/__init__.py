"""Learn new classes from a few examples.

- `LowShotClassifier` is a scikit-learn classifier for features or images, which can grow and be corrected.
- `evaluate` compares methods, and `lowshot.methods` has what it takes to write one.
- `embed` turns images into features, and `train_backbone` trains the network that does so.
- `InputError` is what a mistake in the data or the arguments raises.

The autograd ops are in the package `lowshot_ext`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowshot.errors import InputError

if TYPE_CHECKING:
    from lowshot.classifier import LowShotClassifier
    from lowshot.jobs.embed import embed
    from lowshot.jobs.evaluate import evaluate
    from lowshot.orthoshot.training import train_backbone

__all__ = ["InputError", "LowShotClassifier", "embed", "evaluate", "train_backbone"]
_MODULE_OF = {
    "LowShotClassifier": "lowshot.classifier",
    "evaluate": "lowshot.jobs.evaluate",
    "embed": "lowshot.jobs.embed",
    "train_backbone": "lowshot.orthoshot.training",
}


def __getattr__(name: str) -> Any:
    # Loading torch takes seconds, and `lowshot --help` does not need it.
    if name in _MODULE_OF:
        return getattr(import_module(_MODULE_OF[name]), name)
    if name == "__version__":
        return import_module("importlib.metadata").version("lowshot")
    if name == "methods":
        return import_module("lowshot.methods")
    raise AttributeError(f"module 'lowshot' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "methods"]
