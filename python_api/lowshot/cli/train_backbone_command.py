"""`train-backbone`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lowshot.cli.options import Device, Images, Output, Quiet, Seed
from lowshot.io.atomic import check_writable

_RECIPE = "Changes to the recipe"


def _text(description: str) -> object:
    return Option(help=description, rich_help_panel=_RECIPE)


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
    from lowshot.reports.training_plots import plot_training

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
