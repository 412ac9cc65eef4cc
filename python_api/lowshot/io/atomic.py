"""Writes files whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lowshot.errors import InputError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, *inputs: PathLike | None) -> None:
    """Refuse an output that would fail or would destroy an input, before any work is done."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"{path}: is a folder; give a file name")
    if not target.parent.is_dir():
        raise InputError(f"{path}: the folder {target.parent} does not exist")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise InputError(f"{path}: no permission to write there")
    if any(source is not None and target.resolve() == Path(source).resolve() for source in inputs):
        raise InputError(f"{path}: this command uses that file for something else; choose another name")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is complete and on disk."""
    check_writable(path)
    # A pipe or a device, such as /dev/stdout, must be written and not replaced.
    if Path(path).exists() and not Path(path).is_file():
        with Path(path).open("wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
