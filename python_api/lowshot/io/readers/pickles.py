"""Reads pickles of arrays, tensors, lists and dictionaries, and runs nothing that they name."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.named_arrays import explaining_damage, read_object
from lowshot.io.readers.request import Request
from lowshot.io.readers.stand_ins import STAND_INS, refuse_name
from lowshot.io.readers.torch_files import load_torch


def _flat_tensor(saved_storage: bytes) -> torch.Tensor:
    """A pickled tensor holds its storage as a small file from `torch.save`."""
    storage = load_torch(io.BytesIO(saved_storage))
    return torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage)


def _tensor_view(flat: torch.Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> torch.Tensor:
    return torch.as_strided(flat, shape, strides, offset)


_ALLOWED: dict[str, Any] = {
    **STAND_INS,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "torch.storage._load_from_bytes": _flat_tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_view,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("__builtin__.", "builtins.")
        if full_name not in _ALLOWED:
            raise refuse_name(full_name)
        return _ALLOWED[full_name]


def read_pickle(path: Path, request: Request) -> ImageSet | Dataset:
    """Any of the forms that `read_object` takes."""
    with explaining_damage(path), path.open("rb") as stream:
        return read_object(_Unpickler(stream, encoding="latin-1").load(), request)
