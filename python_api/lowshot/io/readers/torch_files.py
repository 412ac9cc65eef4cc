"""The readers of files from `torch.save`, which `pickles` holds."""

from lowshot.io.readers.pickles import load_torch, read_torch

__all__ = ["load_torch", "read_torch"]
