"""Versioned safetensors files: tensors and a JSON description, with nothing that can execute."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from lowshot.errors import InputError
from lowshot.io.atomic import PathLike, atomic_write


def checksum(description: str, tensors: dict[str, Tensor]) -> str:
    value = zlib.crc32(description.encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].detach().cpu().contiguous().numpy().data, value)
    return f"{value:08x}"


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def check_same_run(path: PathLike, description: dict[str, Any], identity: str) -> None:
    if description["identity"] != identity:
        raise InputError(f"{path}: is a checkpoint for other data, settings or seed; delete it or name another")


@contextmanager
def assembling(path: PathLike) -> Iterator[None]:
    """Around building objects from what a file holds."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path}: is damaged (its parts do not fit together)") from error


@dataclass(frozen=True)
class TensorFormat:
    kind: str
    version: int

    def write(self, path: PathLike, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        text = json.dumps(description)
        header = {"kind": self.kind, "version": self.version, "crc32": checksum(text, tensors), "description": text}
        # One key, because safetensors writes several in an order that changes from run to run.
        with atomic_write(path) as stream:
            stream.write(safetensors.torch.save(tensors, {"lowshot": json.dumps(header)}))

    def read(self, path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if not Path(path).is_file():
            raise InputError(f"{path}: " + ("is a folder" if Path(path).is_dir() else "no such file"))
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["lowshot"])
                kind, version = header["kind"], int(header["version"])
                # Copies, so that the file can be changed or replaced while they are in use.
                tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            intact = version > self.version or checksum(header["description"], tensors) == header["crc32"]
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path}: not a lowshot {self.kind} file, or cut short") from error
        if kind != self.kind:
            raise InputError(f"{path}: is a lowshot {kind}, not a {self.kind}")
        if version > self.version:
            raise InputError(
                f"{path}: has {kind} format {version}, and this lowshot reads up to {self.version}; upgrade lowshot"
            )
        if not intact:
            raise InputError(f"{path}: is damaged (its checksum does not match)")
        return json.loads(header["description"]), tensors
