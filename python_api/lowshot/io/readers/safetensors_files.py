"""Reads .safetensors files."""

from pathlib import Path

import safetensors

from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.named_arrays import explaining_damage, loaded, read_named
from lowshot.io.readers.request import Request


def read_safetensors(path: Path, request: Request) -> ImageSet | Dataset:
    """Named tensors."""
    with explaining_damage(path), safetensors.safe_open(path, "pt") as file:
        return read_named(file.keys(), lambda name: loaded(file.get_tensor(name)), request)
