"""`embed` and `save-backbone`."""

from typing import Annotated

from typer import Argument

from lowshot.cli.options import BackboneName, Device, Images, Output, Quiet
from lowshot.errors import InputError
from lowshot.io.atomic import check_writable


def embed(
    images: Images, output: Output, backbone: BackboneName = None, device: Device = "auto", quiet: Quiet = False
) -> None:
    """Write the images' features to an .npz file."""
    check_writable(output, images, backbone)
    if output.suffix.lower() != ".npz":
        raise InputError(f"{output}: the name must end in .npz")

    import lowshot

    data = lowshot.embed(images, backbone, device=device, verbose=not quiet).reported()
    if data.labels is not None and (data.labels.astype(str) == "").any():
        raise InputError(f"{images}: {data.items[data.labels.tolist().index('')]} has no class, and other images do")
    data.save(output)
    print(f"Wrote {output}: {len(data.features)} images, {data.features.shape[1]} dimensions.")


def save_backbone(backbone: Annotated[str, Argument(help="default, fast or a timm name.")], output: Output) -> None:
    """Write a pretrained backbone to a file, for use without a network."""
    check_writable(output)

    from lowshot.images.backbone import load_backbone

    load_backbone(backbone).save(output)
    print(f"Wrote {output}")
