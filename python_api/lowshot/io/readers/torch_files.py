"""Reads files from `torch.save`, and runs nothing that they name."""

import pickle
import re
import threading
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.named_arrays import explaining_damage, read_object
from lowshot.io.readers.request import Request
from lowshot.io.readers.stand_ins import STAND_INS, refuse_name

# torch fills in an object only if its type is allowed. No pickle can spell these names, so none can call the types.
_FILLED_TYPES: set[type] = {np.ndarray, *(type(np.dtype(code)) for code in "?bhilqBHILQefdSU")}
_ALLOWED: list[Any] = [
    *((stand_in, name) for name, stand_in in STAND_INS.items()),
    *((kind, f"\n{kind.__name__}") for kind in _FILLED_TYPES),
]
# torch has one list of allowed names for all threads.
_ALLOWED_LOCK = threading.Lock()


def load_torch(file: Path | BinaryIO) -> Any:
    """The tensors, numpy arrays, lists and dictionaries in a file, on the CPU."""
    try:
        with _ALLOWED_LOCK, torch.serialization.safe_globals(_ALLOWED):
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise refuse_name(named[1]) from error
        raise InputError(
            "is damaged, or was not written by torch.save with its default pickle protocol, and is not loaded"
        ) from error


def read_torch(path: Path, request: Request) -> ImageSet | Dataset:
    """Any of the forms that `read_object` takes."""
    with explaining_damage(path):
        return read_object(load_torch(path), request)
