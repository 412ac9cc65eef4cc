"""`demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lowshot
from lowshot.cli.options import Device, Quiet, Seed, output_option


def demo(
    output: Annotated[Path, output_option("The picture to write.", "--output", "-o")] = Path("lowshot-demo.png"),
    episodes: Annotated[int, Option(min=0, help="CP-AAN's training episodes.")] = 600,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Learn the digits 6 to 9 from a few examples and from unlabelled ones, given many of 0 to 5."""
    for text in lowshot.demo(output, episodes, seed, device, verbose=not quiet):
        print(text, flush=True)
    print(f"Wrote {output}")
