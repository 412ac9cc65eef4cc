"""Versioned safetensors files: tensors and a JSON description, with nothing that can execute."""

import json
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from lowshot.errors import InputError, about
from lowshot.io.atomic import PathLike, atomic_write

# The whole header goes under one key, because safetensors writes several in an order that changes from run to run.
_HEADER_KEY = "lowshot"


def checksum(description: str, tensors: dict[str, Tensor]) -> str:
    """The CRC-32 of some text and of the tensors' values, in the order of their names, as eight hexadecimal digits."""
    value = zlib.crc32(description.encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].detach().cpu().contiguous().numpy().data, value)
    return f"{value:08x}"


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns those of `tensors` whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


@contextmanager
def _refusing_with(message: str) -> Iterator[None]:
    """Turns the errors that a file's wrong content can cause into an InputError with this message."""
    try:
        yield
    except InputError:
        raise
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(message) from error


def assembling(path: PathLike) -> AbstractContextManager[None]:
    """Goes around building objects from the file at `path`, and reports a failure as damage to that file."""
    return _refusing_with(f"{path}: is damaged (its parts do not fit together)")


@dataclass(frozen=True)
class TensorFormat:
    """One kind of file.

    Args:
        kind: what the file holds, such as "model". A file of another kind is refused.
        version: the format that is written. It and all earlier ones are read.
    """

    kind: str
    version: int

    def write(self, path: PathLike, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Writes a file. An existing one is replaced only once the new one is complete.

        Args:
            path: the file.
            description: anything that JSON can hold.
            tensors: by name, on any device.
        """
        try:
            text = json.dumps(description)
        except TypeError as error:  # A user's own method can have any object as a setting.
            raise InputError(f"{path}: a {self.kind} file holds only numbers, text and lists ({error})") from error
        # safetensors refuses tensors that share memory.
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        header = {"kind": self.kind, "version": self.version, "crc32": checksum(text, tensors), "description": text}
        with atomic_write(path, ending=".safetensors") as stream:
            stream.write(safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header)}))

    def read(self, path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The description in the file at `path`, and its tensors on the CPU. Any fault in it is an InputError."""
        with about(path), _refusing_with(f"not a lowshot {self.kind} file, or cut short"):
            if not Path(path).is_file():
                raise InputError("is a folder" if Path(path).is_dir() else "no such file")
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[_HEADER_KEY])
                if header["kind"] != self.kind:
                    raise InputError(f"is a lowshot {header['kind']}, not a {self.kind}")
                if int(header["version"]) > self.version:
                    raise InputError(
                        f"has {self.kind} format {header['version']}, and this lowshot reads up to {self.version}; "
                        "upgrade lowshot"
                    )
                # Copies, so that the file can be changed or replaced while they are in use.
                tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            if checksum(header["description"], tensors) != header["crc32"]:
                raise InputError("is damaged (its checksum does not match)")
            return json.loads(header["description"]), tensors
