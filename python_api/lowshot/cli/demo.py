"""`demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lowshot.cli.options import Device, Quiet, Seed
from lowshot.io.atomic import check_writable


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The picture to write.")] = Path("lowshot-demo.png"),
    episodes: Annotated[int, Option(min=0, help="CP-AAN's training episodes.")] = 600,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Learn the digits 6 to 9 from a few examples and from unlabelled ones, given many of 0 to 5."""
    check_writable(output, picture=True)

    from lowshot.jobs import digits_demo

    print("Handwritten digits (UCI, by Alpaydin and Kaynak): 0 to 5 are base classes, and 6 to 9 are novel.")
    print(*digits_demo.grow(seed, device), "", sep="\n", flush=True)
    print(digits_demo.compare_methods(output, episodes, seed, device, verbose=not quiet))
    print(f"Wrote {output}")
