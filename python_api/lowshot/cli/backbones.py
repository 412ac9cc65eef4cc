"""`embed` and `save-backbone`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import lowshot
from lowshot.cli.options import MODEL_ENDING, BackboneName, Device, Images, Output, Quiet, WhiteLevel
from lowshot.errors import InputError


def embed(
    images: Images,
    output: Output,
    backbone: BackboneName = None,
    white_level: WhiteLevel = None,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Write the images' features to an .npz file, with their labels, file names and backbone."""
    lowshot.check_writable(output, images, backbone)
    if output.suffix.lower() != ".npz":
        raise InputError(f"{output}: the name must end in .npz")
    found = lowshot.open_images(images)
    lowshot.check_writable(output, found)
    if found.labels is not None and "" in (labels := found.labels.tolist()):
        raise InputError(f"{images}: {found.items[labels.index('')]} has no class, and other images do")
    data = lowshot.embed(found, backbone, white_level=white_level, device=device, verbose=not quiet).reported()
    data.save(output)
    print(f"Wrote {output}: {len(data.features)} images, {data.features.shape[1]} dimensions.")


def save_backbone(
    backbone: Annotated[str, Argument(help="default, fast, a timm name, hf-hub:OWNER/NAME or a folder.")],
    output: Output,
) -> None:
    """Write a pretrained backbone to a file, for use without a network."""
    inputs = (backbone, Path(backbone, "config.json"), Path(backbone, "model.safetensors"))
    lowshot.check_writable(output, *inputs, ending=MODEL_ENDING)
    lowshot.load_backbone(backbone).save(output)
    print(f"Wrote {output}")
