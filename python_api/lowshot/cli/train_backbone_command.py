"""`train-backbone`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lowshot
from lowshot.cli.options import MODEL_ENDING, Device, Images, Output, Quiet, Seed


def _setting(description: str, *names: str) -> Any:
    return Option(*names, help=description, rich_help_panel="Changes to the recipe")


def train_backbone(
    images: Images,
    train_classes: Annotated[Path, Option(help="A text file of the classes to train on, one to a line.")],
    val_classes: Annotated[Path, Option(help="Other classes, on which the best weights are chosen.")],
    output: Output,
    backbone: Annotated[
        str | None, Option(help="conv4, conv4-tapered, conv4-wide, resnet10, resnet12, a timm name or a file.")
    ] = None,
    recipe: Annotated[str, Option(help="auto, photos, photos-long, characters, paper or plain.")] = "auto",
    max_minutes: Annotated[float | None, Option(help="Time for everything.", show_default="10, or 5 on a GPU")] = None,
    steps: Annotated[int | None, Option(help="Train for so many steps, which is repeatable.")] = None,
    size: Annotated[int | None, Option(help="The side of the images, in pixels.")] = None,
    head: Annotated[str | None, _setting("prototypes or r2d2; or softmax or linear, to classify.")] = None,
    support: Annotated[str | None, _setting("none, or any of crop,flip,selfmix,cutmix,mixup.")] = None,
    query: Annotated[str | None, _setting("The same, for the queries.")] = None,
    task: Annotated[str | None, _setting("none, or any of rotate,blend,union.")] = None,
    maxup: Annotated[int | None, _setting("Learn from the worst of so many augmentations.")] = None,
    penalty: Annotated[float | None, _setting("The orthogonality penalty's weight.")] = None,
    learning_rate: Annotated[float | None, _setting("At its highest.")] = None,
    batch: Annotated[int | None, _setting("Images in a step, for a head that classifies.")] = None,
    ways: Annotated[int | None, _setting("Classes in an episode.")] = None,
    shots: Annotated[int | None, _setting("Support images of each.")] = None,
    queries: Annotated[int | None, _setting("Query images of each.")] = None,
    support_images: Annotated[int | None, _setting("Cap the distinct support images of each class.")] = None,
    query_images: Annotated[int | None, _setting("Cap the distinct query images of each class.")] = None,
    classes: Annotated[int | None, _setting("Cap the training classes.")] = None,
    centre: Annotated[bool | None, _setting("Subtract the mean feature.", "--centre/--no-centre")] = None,
    mirror: Annotated[bool | None, _setting("Average with the mirror image.", "--mirror/--no-mirror")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Train a backbone for few-shot use. The same command resumes a run that was stopped."""
    # All the other options are keywords of the function, under the same names.
    keywords = {name: value for name, value in locals().items() if name not in ("images", "output", "quiet")}
    last = output.parent / f"{output.name}.last"
    picture = output.parent / f"{output.name}.png"
    checkpoint = output.parent / f"{output.name}.checkpoint"
    image_set = lowshot.open_images(images, need_labels=True)
    for path in (output, last, picture, checkpoint):
        ending = ".png" if path == picture else MODEL_ENDING
        lowshot.check_writable(path, images, train_classes, val_classes, backbone, image_set, ending=ending)
    trained = lowshot.train_backbone(image_set, **keywords, checkpoint=checkpoint, verbose=not quiet)
    if not trained.is_first_process:
        return
    trained.best.save(output)
    trained.last.save(last)
    lowshot.plot_training(picture, trained.history, trained.best.network)
    checkpoint.unlink(missing_ok=True)
    step, one_shot, five_shots = trained.history.best
    print(f"Wrote {output}, from step {step} of {len(trained.history.losses)}; also {last} and {picture}.")
    print(f"Validation accuracy: {one_shot:.1f}% at one shot, and {five_shots:.1f}% at five.")
