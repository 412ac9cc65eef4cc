"""The reader of .safetensors files, which `named_arrays` holds."""

from lowshot.io.readers.named_arrays import read_safetensors

__all__ = ["read_safetensors"]
