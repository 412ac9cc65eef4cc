"""Progress and time left, on standard error."""

import sys
import time
from collections.abc import Iterator

_LINES_IN_A_LOG = 10


def note(message: str, verbose: bool = True) -> None:
    """Prints a line on standard error, if `verbose`."""
    if verbose:
        print(message, file=sys.stderr, flush=True)


def progress(steps: range, description: str, verbose: bool) -> Iterator[int]:
    """Yields the steps. If `verbose`, it shows a bar in a terminal, and ten plain lines in a log."""
    if verbose and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(steps, description, steps.stop, steps.start, console=Console(stderr=True))
        return
    start = time.monotonic()
    lines_shown = 0
    for done, step in enumerate(steps, 1):
        yield step
        lines_due = done * _LINES_IN_A_LOG // len(steps)
        if lines_due > lines_shown:
            lines_shown = lines_due
            seconds_left = (time.monotonic() - start) / done * (len(steps) - done)
            note(f"{description}: {step + 1}/{steps.stop}, {seconds_left:.0f} s left", verbose)
