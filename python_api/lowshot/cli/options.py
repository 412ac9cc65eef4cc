"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from lowshot.errors import MAX_SEED

MODEL_ENDING = ".safetensors"


def _file_name(text: str) -> Path:
    """A Path drops a last slash, and with it the sign that a folder was meant."""
    if str(text).endswith("/"):
        raise BadParameter(f"{text}: is a folder; give a file name")
    return Path(text)


def _white_level(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:  # The encoder knows the words that it takes.
        return text


def output_option(description: str, *names: str, **settings: Any) -> Any:
    """An option that names a file to write."""
    return Option(*names, help=description, parser=_file_name, metavar="FILE", **settings)


Data = Annotated[Path, Argument(metavar="DATA", help="A folder or list of images, or a file of features.")]
Labels = Annotated[Path | None, Option(help="The labels, if DATA has none: .npy, .pt, or text with one to a line.")]
BackboneName = Annotated[str | None, Option("--backbone", help="For images: default, fast, a timm name or a file.")]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model from `lowshot fit`.")]
Output = Annotated[Path, output_option("The file to write.", "--output", "-o")]
Seed = Annotated[int, Option(min=0, max=MAX_SEED, help="The same seed gives the same result.")]
RecipeName = Annotated[str, Option("--recipe", help="CP-AAN's settings: default or paper.")]
Episodes = Annotated[int | None, Option(min=0, help="Training episodes, for methods that train.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
Images = Annotated[Path, Argument(metavar="IMAGES", help="Class folders, a CSV or JSON list, an .npz or a pickle.")]
LabelColumn = Annotated[str | None, Option(help="For a table: the column of labels, by name or by number from 0.")]
IgnoreColumns = Annotated[str | None, Option(help="For a table: columns to leave out, such as id,date.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="For a table: whether a row names the columns.")]
Encoding = Annotated[
    str | None, Option(help="For a text table: its encoding, such as cp1250.", show_default="detected")
]
Unlabelled = Annotated[Path | None, Option(help="Images or features of unknown classes, to learn from as well.")]
ModelOutput = Annotated[Path, output_option("The file to write, which may be MODEL.", "--output", "-o")]
Queries = Annotated[Path, Argument(metavar="DATA", help="An image, a folder or list of them, or a file of features.")]
WhiteLevel = Annotated[
    Any,
    Option(
        parser=_white_level,
        metavar="LEVEL",
        help="For images of more than 8 bits: the value of white, such as 4095, or per-image.",
        show_default="from the images",
    ),
]
