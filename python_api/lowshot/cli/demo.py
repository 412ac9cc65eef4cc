"""`demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lowshot.cli.evaluate_command import print_results
from lowshot.cli.options import Device, Quiet, Seed
from lowshot.io.atomic import check_writable


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The picture to write.")] = Path("lowshot-demo.png"),
    episodes: Annotated[int, Option(min=0, help="CP-AAN's training episodes.")] = 600,
    seed: Seed = 0,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Learn the digits 6 to 9 from one or five examples, given many of 0 to 5."""
    check_writable(output)

    import numpy as np
    from sklearn.datasets import load_digits

    from lowshot.data.split import make_split
    from lowshot.evaluation.all_classes import evaluate_lowshot
    from lowshot.evaluation.compare import choose_methods, fit_to_base
    from lowshot.methods.interface import Run
    from lowshot.reports.digits_picture import draw_digits
    from lowshot.runtime.devices import choose_device

    print("Handwritten digits (UCI, by Alpaydin and Kaynak): 0 to 5 are base classes, and 6 to 9 are novel.")
    split = make_split(load_digits(return_X_y=True), np.arange(6), 5, seed)
    methods = choose_methods(["prototypes", "covariance-prior", "cpaan"], episodes=episodes)
    models = fit_to_base(split, methods, Run(seed, not quiet), choose_device(device))
    print_results(evaluate_lowshot(models, split, [1, 5], 40, seed))
    draw_digits(output, models["cpaan"], split, seed)
    print(f"Wrote {output}")
