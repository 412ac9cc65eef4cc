"""Writes files whole or not at all, and never over an input or an image."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from lowshot.errors import InputError
from lowshot.io.image_names import is_image_name

PathLike = str | os.PathLike[str]

# Matplotlib names itself within this many bytes of the start of a PNG.
_PNG_HEAD_BYTES = 128
# A helper file's name starts with this much of its target's, so that it stays within the system's limit.
_NAME_PREFIX_LENGTH = 50


class ReadFromFiles(Protocol):
    """A `Dataset` or an `ImageSet`."""

    def input_files(self) -> Iterable[Path]:
        """Every file that reading it used."""


def _is_same_file(first: PathLike, second: PathLike) -> bool:
    """Whether two names lead to one file, through hard or symbolic links. A missing file equals nothing."""
    try:
        return Path(first).samefile(second)
    except (OSError, ValueError):
        return False


def _is_chart(path: Path) -> bool:
    with path.open("rb") as stream:
        return b"Matplotlib" in stream.read(_PNG_HEAD_BYTES)


def _refuse_input(path: PathLike) -> InputError:
    return InputError(f"{path}: this command uses that file for something else; choose another name")


def check_writable(path: PathLike, *inputs: PathLike | None, picture: bool = False) -> None:
    """Refuse an output that would fail, or would replace an input or an image, before any work is done.

    Args:
        path: the file to be written.
        *inputs: other files that the command reads or writes. They need not exist, and None is passed over.
        picture: whether the output is a chart. It may then replace an earlier chart, but no other image.
    """
    target = Path(path)
    if target.is_dir():
        raise InputError(f"{path}: is a folder; give a file name")
    if not target.parent.is_dir():
        raise InputError(f"{path}: the folder {target.parent} does not exist")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise InputError(f"{path}: no permission to write there")
    for source in inputs:
        if source is not None and (target.resolve() == Path(source).resolve() or _is_same_file(target, source)):
            raise _refuse_input(path)
    is_image = target.is_file() and (is_image_name(target) or is_image_name(target.resolve()))
    if is_image and not (picture and _is_chart(target)):
        raise InputError(f"{path}: is an image, and images are never replaced; choose another name")


def check_keeps_inputs(path: PathLike | None, *data: ReadFromFiles | None) -> None:
    """Refuse an output that is one of the files that some data was read from.

    This finds what `check_writable` cannot know: the images and label lists that a folder or a list led to.

    Args:
        path: the file to be written, or None if there is none.
        *data: each a `Dataset` or an `ImageSet`. None is passed over.
    """
    if path is None or not Path(path).is_file():
        return
    for part in data:
        if part is not None and any(_is_same_file(path, file) for file in part.input_files()):
            raise _refuse_input(path)


def _is_stream(path: PathLike) -> bool:
    """Whether this is a pipe or a device, such as /dev/stdout, which must be written and not replaced."""
    return Path(path).exists() and not Path(path).is_file()


def _hidden_beside(target: Path, ending: str) -> Path:
    return target.with_name(f".{target.name[:_NAME_PREFIX_LENGTH]}.{ending}")


@contextmanager
def atomic_write(path: PathLike, picture: bool = False) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete and on disk.

    Args:
        path: the file to write. A symbolic link is followed, and an existing file's permissions are kept.
        picture: as for `check_writable`.

    Yields:
        A binary stream. If the block raises, `path` stays as it was.
    """
    check_writable(path, picture=picture)
    if _is_stream(path):
        with Path(path).open("wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    partial = _hidden_beside(target, f"{secrets.token_hex(4)}.partial")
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


@contextmanager
def locked(path: PathLike) -> Iterator[None]:
    """Wait until no other process or thread is changing a file, and keep them waiting until the block ends.

    Put the reading and the writing inside the one block. Plain readers need no lock, since files are replaced whole.
    The system frees the lock of a process that dies. Blocks for one file must not be nested.

    Args:
        path: the file to be changed. It need not exist yet.
    """
    from filelock import lock_descriptor

    if _is_stream(path):
        yield
        return
    lock_path = _hidden_beside(Path(path).resolve(), "lock")
    while True:
        with lock_path.open("ab") as lock_file:
            lock_descriptor(lock_file.fileno())
            # Each holder deletes the lock file. If it has gone while we waited, we hold a lock that nobody else sees.
            if not _is_still_at(lock_path, lock_file):
                continue
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot delete an open file, and it does no harm there.
                    lock_path.unlink()
            return


def _is_still_at(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False
