"""The `lowshot` command. Commands import torch only when they run, so that help is instant."""

import io
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

import typer

from lowshot.cli import (
    backbones,
    demo,
    edit_commands,
    evaluate_command,
    fit_command,
    info,
    predict_commands,
    train_backbone_command,
)
from lowshot.errors import InputError

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Classify": [demo.demo, fit_command.fit, predict_commands.predict, predict_commands.score, info.info],
    "Change a model": [
        edit_commands.add,
        predict_commands.suggest,
        edit_commands.remove,
        edit_commands.rename,
        edit_commands.export,
    ],
    "Compare methods, and make features": [
        evaluate_command.evaluate,
        backbones.embed,
        train_backbone_command.train_backbone,
        backbones.save_backbone,
    ],
}

app = typer.Typer(help="Learn new classes from a few examples.", add_completion=False, pretty_exceptions_enable=False)
for title, commands in _COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=title)(command)


def _fail(message: str, status: int) -> int:
    print("lowshot: " + " ".join(message.splitlines()), file=sys.stderr)
    return status


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit status. A user's mistake is one line on standard error."""
    try:
        return app(list(arguments) or ["--help"], "lowshot", standalone_mode=False) or 0
    except InputError as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except MemoryError as error:
        return _fail(f"out of memory: {error}", 1)
    except typer.TyperException as error:
        return _fail(error.format_message(), 2)


def main() -> NoReturn:
    """Runs the command in `sys.argv`, and exits."""
    # A plain kill then unwinds like Ctrl-C, and removes any partial file.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A terminal that cannot show a class's name gets an escape for it, as standard error does already.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"lowshot: {message}\n"
    sys.exit(run(sys.argv[1:]))
