"""`embed` and `save-backbone`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from lowshot.cli.options import BackboneName, Device, Images, Output, Quiet
from lowshot.errors import InputError
from lowshot.io.atomic import check_keeps_inputs, check_writable


def embed(
    images: Images, output: Output, backbone: BackboneName = None, device: Device = "auto", quiet: Quiet = False
) -> None:
    """Write the images' features to an .npz file, with their labels, file names and backbone."""
    check_writable(output, images, backbone)
    if output.suffix.lower() != ".npz":
        raise InputError(f"{output}: the name must end in .npz")

    import lowshot
    from lowshot.io.sources import open_images

    found = open_images(images)
    check_keeps_inputs(output, found)
    if found.labels is not None and "" in (labels := found.labels.tolist()):
        raise InputError(f"{images}: {found.items[labels.index('')]} has no class, and other images do")
    data = lowshot.embed(found, backbone, device=device, verbose=not quiet).reported()
    data.save(output)
    print(f"Wrote {output}: {len(data.features)} images, {data.features.shape[1]} dimensions.")


def save_backbone(
    backbone: Annotated[str, Argument(help="default, fast, a timm name, hf-hub:OWNER/NAME or a folder.")],
    output: Output,
) -> None:
    """Write a pretrained backbone to a file, for use without a network."""
    check_writable(output, backbone, Path(backbone, "config.json"), Path(backbone, "model.safetensors"))

    from lowshot.images.backbone import load_backbone

    load_backbone(backbone).save(output)
    print(f"Wrote {output}")
