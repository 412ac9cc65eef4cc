"""Progress and time left, on standard error."""

import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import track


def note(message: str, verbose: bool = True) -> None:
    if verbose:
        print(message, file=sys.stderr, flush=True)


def progress(steps: range, description: str, verbose: bool) -> Iterator[int]:
    """A bar in a terminal, and ten plain lines in a log."""
    if verbose and sys.stderr.isatty():
        yield from track(steps, description, steps.stop, steps.start, console=Console(stderr=True))
        return
    start = time.monotonic()
    for done, step in enumerate(steps, 1):
        yield step
        if verbose and (done * 10) // len(steps) > (done - 1) * 10 // len(steps):
            left = (time.monotonic() - start) / done * (len(steps) - done)
            note(f"{description}: {step + 1}/{steps.stop}, {left:.0f} s left")
