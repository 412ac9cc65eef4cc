"""`fit`, `add` and `predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowshot.cli.options import Data, Device, Episodes, Labels, ModelFile, Output, Quiet, RecipeName, Seed
from lowshot.data.atomic import check_writable
from lowshot.data.predictions import write_predictions
from lowshot.errors import about


def fit(
    data: Data,
    output: Output,
    method: Annotated[str, Option(help="auto, cpaan, covariance-prior, prototypes, logistic and more.")] = "auto",
    labels: Labels = None,
    recipe: RecipeName = "default",
    episodes: Episodes = None,
    checkpoint: Annotated[
        Path | None,
        Option(help="Where CP-AAN saves its training and resumes from.", show_default="OUTPUT.checkpoint, until done"),
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Fit a classifier. Classes with many rows teach it how classes vary."""
    temporary = output.parent / f"{output.name}.checkpoint"
    check_writable(output, data, labels, checkpoint)

    from lowshot import LowShotClassifier
    from lowshot.cpaan.recipe import VARIANTS
    from lowshot.data.feature_files import read_labelled

    model = LowShotClassifier(
        method,
        seed,
        recipe=recipe,
        episodes=episodes,
        checkpoint=checkpoint or temporary,
        device=device,
        verbose=not quiet,
    )
    model.fit(*read_labelled(data, labels)).save(output)
    if checkpoint is None and model.method_ in VARIANTS:
        temporary.unlink(missing_ok=True)
    base, classes = len(model.base_classes_), len(model.classes_)
    print(f"Wrote {output}: {classes} classes, {base} base and {classes - base} few-shot.")
    print(f"Method {model.specification_}" + (f": {model.reason_}." if method == "auto" else "."))


def add(model: ModelFile, data: Data, output: Output, labels: Labels = None, device: Device = "auto") -> None:
    """Add new classes, or more rows of known ones, to a model."""
    check_writable(output, data, labels)

    from lowshot import LowShotClassifier
    from lowshot.data.feature_files import read_labelled

    classifier, (features, given) = LowShotClassifier.load(model, device), read_labelled(data, labels)
    if classifier.classes_.dtype.kind == "U" and (labels or data).suffix.lower() in (".csv", ".tsv", ".txt"):
        given = given.astype(str)  # in text, a class called "7" cannot be told from the number
    before = len(classifier.classes_)
    with about(data):
        classifier.add_classes(features, given)
    classifier.save(output)
    print(f"Wrote {output}: {len(classifier.classes_)} classes, {len(classifier.classes_) - before} of them new.")


def predict(
    model: ModelFile,
    data: Annotated[Path, Argument(metavar="DATA", help="Features, in any format that `fit` reads.")],
    output: Output,
    device: Device = "auto",
) -> None:
    """Write a CSV of each row's number, label and probability."""
    check_writable(output, model, data)

    from lowshot import LowShotClassifier
    from lowshot.data.feature_files import read_features

    classifier, features = LowShotClassifier.load(model, device), read_features(data)
    with about(data):
        labels, probabilities = classifier.predict_with_probability(features)
    write_predictions(output, range(len(labels)), labels.tolist(), probabilities.tolist())
    if output.is_file():
        print(f"Wrote {output}: {len(labels)} predictions.")
