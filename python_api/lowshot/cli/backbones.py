"""`embed`, `train-backbone` and `save-backbone`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowshot.cli.options import BackboneName, Device, Output, Quiet, Seed
from lowshot.data.atomic import check_writable
from lowshot.errors import InputError

Images = Annotated[Path, Argument(metavar="IMAGES", help="Class folders, a CSV or JSON list, an .npz or a pickle.")]
_RECIPE = "Changes to the recipe"


def _text(description: str) -> object:
    return Option(help=description, rich_help_panel=_RECIPE)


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


def train_backbone(
    images: Images,
    train_classes: Annotated[Path, Option(help="A text file of the classes to train on, one to a line.")],
    val_classes: Annotated[Path, Option(help="Other classes, on which the best weights are chosen.")],
    output: Output,
    backbone: Annotated[
        str | None, Option(help="conv4, conv4-wide, resnet10, resnet12, a timm name or a file.")
    ] = None,
    recipe: Annotated[str, Option(help="auto, photos, characters, paper or plain.")] = "auto",
    max_minutes: Annotated[float | None, Option(help="Time for everything.", show_default="10, or 30 on a GPU")] = None,
    steps: Annotated[int | None, Option(help="Train for so many steps, which is repeatable.")] = None,
    size: Annotated[int | None, Option(help="The side of the images, in pixels.")] = None,
    head: Annotated[str | None, _text("prototypes, r2d2, or linear for plain classification.")] = None,
    support: Annotated[str | None, _text("none, or any of crop,flip,selfmix,cutmix,mixup.")] = None,
    query: Annotated[str | None, _text("The same, for the queries.")] = None,
    task: Annotated[str | None, _text("none, or any of rotate,blend,union.")] = None,
    maxup: Annotated[int | None, _text("Learn from the worst of so many augmentations.")] = None,
    penalty: Annotated[float | None, _text("The orthogonality penalty's weight.")] = None,
    learning_rate: Annotated[float | None, _text("At its highest.")] = None,
    ways: Annotated[int | None, _text("Classes in an episode.")] = None,
    shots: Annotated[int | None, _text("Support images of each.")] = None,
    queries: Annotated[int | None, _text("Query images of each.")] = None,
    support_images: Annotated[int | None, _text("Cap the distinct support images of each class.")] = None,
    query_images: Annotated[int | None, _text("Cap the distinct query images of each class.")] = None,
    classes: Annotated[int | None, _text("Cap the training classes.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Train a backbone for few-shot use. The same command resumes a run that was stopped."""
    given = dict(locals())
    last, picture, checkpoint = (output.parent / f"{output.name}.{end}" for end in ("last", "png", "checkpoint"))
    for path in (output, last, picture, checkpoint):
        check_writable(path, images, train_classes, val_classes, backbone)

    from lowshot.orthoshot import training
    from lowshot.orthoshot.plots import plot_training

    del given["output"], given["quiet"]
    trained = training.train_backbone(**given, checkpoint=checkpoint, verbose=not quiet)
    if trained.is_first_process:
        trained.best.save(output)
        trained.last.save(last)
        plot_training(picture, trained.history, trained.best.network)
        checkpoint.unlink(missing_ok=True)
        step, one, five = trained.history.best
        print(f"Wrote {output}, from step {step} of {len(trained.history.losses)}; also {last} and {picture}.")
        print(f"Validation accuracy: {one:.1f}% at one shot, and {five:.1f}% at five.")
