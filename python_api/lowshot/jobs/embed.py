"""`embed`: from images in any layout to their features."""

from typing import Any

from lowshot.images.backbone import Backbone
from lowshot.images.encoder import Encoder
from lowshot.io.atomic import PathLike
from lowshot.io.dataset import Dataset
from lowshot.io.sources import open_images


def embed(
    images: Any,
    backbone: PathLike | Backbone | None = None,
    *,
    device: str = "auto",
    verbose: bool = False,
    white_level: float | str | None = None,
) -> Dataset:
    """Turns images into features, which `LowShotClassifier` and `evaluate` take in place of the images.

    Features are cached by each image's content, so a second call costs little more than reading the files.

    Args:
        images: a folder, a file that lists images, or one image; a list of paths, bytes, PIL images or arrays; or an
            array [n, height, width] or [n, height, width, channels].
        backbone: "default", "fast", a timm name, `hf-hub:owner/name` or a folder that timm saved, each with `@size`
            if wished; or a backbone, or its file. The default is DINOv2-S, which is downloaded once.
        device: "auto", "cpu", "cuda" or "cuda:N".
        verbose: whether to show progress on standard error.
        white_level: for images of more than 8 bits, the value that stands for white, such as 4095. By default it is
            taken from these images. "per-image" scales each image by its own values.

    Returns:
        A `Dataset`, with float32 `features` [n, D], `labels` [n] or None, each row's name in `items`, and the
        backbone, preprocessing and white level in `origin`. An unreadable image has no row, and is named in
        `problems`. `save(path)` writes it to an .npz file.

    Raises:
        InputError: if the backbone cannot be loaded, or no image can be read.

    Example:
        An untrained network stands in here for a pretrained one, as in `embed("photos/", "fast")`.

        >>> import numpy as np
        >>> from lowshot.images.networks import conv4
        >>> from lowshot.images.preprocessing import Preprocessing
        >>> backbone = Backbone.of("conv4", Preprocessing(size=16), conv4().state_dict())
        >>> photo = np.zeros((30, 40, 3), np.uint8)
        >>> data = embed([photo, b"not an image", photo + 200], backbone)
        >>> data.features.shape, list(data.unreadable)
        ((2, 64), [1])
    """
    return Encoder(backbone, white_level).encode(open_images(images), device, verbose)
