"""Learn new classes from a few examples.

- `LowShotClassifier` is a scikit-learn classifier for features or images, which can grow and be corrected.
- `evaluate` compares methods, and `lowshot.methods` has what it takes to write one.
- `embed` turns images into features, and `train_backbone` trains the network that does so.
  `open_images` and `load_backbone` find their inputs beforehand, and `plot_training` draws a run.
- `check_writable` and `locked` guard outputs, as the commands do. The commands call nothing but these names.
- `InputError` is what a mistake in the data or the arguments raises.

The autograd ops are in the package `lowshot_ext`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowshot.errors import InputError

if TYPE_CHECKING:
    from lowshot.api.classifier import Classifier
    from lowshot.api.estimator import LowShotClassifier
    from lowshot.images.backbone import load_backbone
    from lowshot.io.atomic import check_writable, locked
    from lowshot.io.sources import open_images
    from lowshot.jobs.digits_demo import demo
    from lowshot.jobs.embed import embed
    from lowshot.jobs.evaluate import evaluate
    from lowshot.orthoshot.training import train_backbone
    from lowshot.reports.training_plots import plot_training

__all__ = [
    "Classifier",
    "InputError",
    "LowShotClassifier",
    "check_writable",
    "demo",
    "embed",
    "evaluate",
    "load_backbone",
    "locked",
    "open_images",
    "plot_training",
    "train_backbone",
]
_MODULE_OF = {
    "Classifier": "lowshot.api.classifier",
    "LowShotClassifier": "lowshot.api.estimator",
    "check_writable": "lowshot.io.atomic",
    "demo": "lowshot.jobs.digits_demo",
    "embed": "lowshot.jobs.embed",
    "evaluate": "lowshot.jobs.evaluate",
    "load_backbone": "lowshot.images.backbone",
    "locked": "lowshot.io.atomic",
    "open_images": "lowshot.io.sources",
    "plot_training": "lowshot.reports.training_plots",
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
