"""Writes files whole or not at all, and never over an input or an image."""

import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from lowshot.errors import InputError
from lowshot.io.image_names import IMAGE_SUFFIXES, is_image_name

PathLike = str | os.PathLike[str]

# Matplotlib names itself within this many bytes of the start of a PNG.
_PNG_HEAD_BYTES = 128
# A helper file's name starts with this much of its target's, so that it stays within the system's limit.
_NAME_PREFIX_LENGTH = 50
# Names with these endings promise a format. Any other name may be given to a file of any kind.
_FORMAT_ENDINGS = (
    *(".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".json", ".jsonl", ".html", ".pdf", ".svg", ".zip", ".gz"),
    *(".safetensors", ".npy", ".npz", ".h5", ".hdf5", ".pt", ".pth", ".pkl", ".pickle", ".joblib"),
    *(".onnx", ".tflite", ".mlmodel", ".mlpackage", ".keras", ".gguf"),
    *IMAGE_SUFFIXES,
)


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


def _leads_to(source: PathLike | ReadFromFiles, target: Path) -> bool:
    """Whether an input is the target, or was read from it."""
    if isinstance(source, (str, os.PathLike)):
        return target.resolve() == Path(source).resolve() or _is_same_file(target, source)
    return target.is_file() and any(_is_same_file(target, file) for file in source.input_files())


def _is_chart(path: Path) -> bool:
    with path.open("rb") as stream:
        return b"Matplotlib" in stream.read(_PNG_HEAD_BYTES)


def check_writable(path: PathLike, *inputs: PathLike | ReadFromFiles | None, ending: str | None = None) -> None:
    """Refuses an output that would fail, would replace an input or an image, or would belie its name.

    Args:
        path: the file to be written.
        *inputs: other files that the job reads or writes, which need not exist; or data that has been read, for the
            images and lists that it led to. None is passed over.
        ending: the usual ending of its format, such as ".csv". A name that promises another format is refused.
            With ".png" the file is a chart, which may replace an earlier chart but no other image.
    """
    target = Path(path)
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise InputError(f"{path}: is a folder; give a file name")
    if not target.parent.is_dir():
        raise InputError(f"{path}: the folder {target.parent} does not exist")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise InputError(f"{path}: no permission to write there")
    if any(_leads_to(source, target) for source in inputs if source is not None):
        raise InputError(f"{path}: this command uses that file for something else; choose another name")
    is_image = target.is_file() and (is_image_name(target) or is_image_name(target.resolve()))
    if is_image and not (ending == ".png" and _is_chart(target)):
        raise InputError(f"{path}: is an image, and images are never replaced; choose another name")
    if ending and target.suffix.lower() != ending and target.suffix.lower() in _FORMAT_ENDINGS:
        raise InputError(f"{path}: would be a {ending} file, and not {target.suffix}; choose another name")


def _is_stream(path: PathLike) -> bool:
    """Whether this is a pipe or a device, such as /dev/stdout, which must be written and not replaced."""
    return Path(path).exists() and not Path(path).is_file()


def _hidden_beside(target: Path, ending: str) -> Path:
    return target.with_name(f".{target.name[:_NAME_PREFIX_LENGTH]}.{ending}")


def _lock(file: BinaryIO, blocking: bool = True) -> None:
    """Locks a file until it is closed, or its process dies. Without `blocking`, one that is locked raises OSError."""
    fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned_parts(target: Path) -> None:
    """Deletes what a killed process had written of the target. A living writer holds a lock on its part."""
    for part in target.parent.glob(glob.escape(_hidden_beside(target, "").name) + "[0-9a-f]" * 8 + ".partial"):
        with suppress(OSError), part.open("rb") as stream:
            _lock(stream, blocking=False)
            part.unlink()


@contextmanager
def atomic_write(path: PathLike, ending: str | None = None) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` only once it is complete and on disk.

    Args:
        path: the file to write. A symbolic link is followed, and an existing file's permissions are kept.
        ending: as for `check_writable`.

    Yields:
        A binary stream. If the block raises, `path` stays as it was.
    """
    check_writable(path, ending=ending)
    if _is_stream(path):
        with Path(path).open("wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    _remove_abandoned_parts(target)
    partial = _hidden_beside(target, f"{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as stream:
            with suppress(OSError):  # Some network file systems have no locks.
                _lock(stream)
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
    """Waits until no other process or thread is changing a file, and keeps them waiting until the block ends.

    Put the reading and the writing inside the one block. Plain readers need no lock, since files are replaced whole.
    The system frees the lock of a process that dies. Blocks for one file must not be nested.

    Args:
        path: the file to be changed. It need not exist yet.

    Yields:
        Nothing, once the file is ours to change.
    """
    if _is_stream(path):
        yield
        return
    lock_path = _hidden_beside(Path(path).resolve(), "lock")
    while True:
        with lock_path.open("ab") as lock_file:
            _lock(lock_file)
            # Each holder deletes the lock file. If it has gone while we waited, we hold a lock that nobody else sees.
            if not _is_still_at(lock_path, lock_file):
                continue
            try:
                yield
            finally:
                lock_path.unlink(missing_ok=True)
            return


def _is_still_at(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False
