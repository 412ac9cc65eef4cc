"""What the Triton kernels share. Importing this loads Triton."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowshot_ext._validation import ceil_div

# Arguments of these names come from the caller, and may be views that start anywhere.
_UNALIGNED = ("weights", "upstream", "x", "mask")
_ALIGNMENT_BYTES = 16  # Triton compiles for pointers that are multiples of this.


def entry(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that is launched. Of its sizes only `dimensions` may cause a recompilation."""
    arguments = function.__annotations__
    sizes = [name for name, kind in arguments.items() if kind is tl.int32 and name != "dimensions"]
    unaligned = [name for name in arguments if name in _UNALIGNED]
    return triton.jit(function, do_not_specialize=sizes, do_not_specialize_on_alignment=unaligned)


class RepeatedLaunch:
    """A launch on the current device and stream, whose arguments always have the same types and constants.

    Triton spends longer finding the compiled kernel than launching it, so that is done only once.
    """

    def __init__(self, function: Any, programs: int, warps: int, stages: int = 1, registers: int | None = None) -> None:
        self.function = function
        self.grid = (programs, 1, 1)
        self.options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
        self.compiled: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self.compiled:
            self.compiled(*arguments)
        # Triton's interpreter compiles nothing, and returns None.
        elif (kernel := self.function[self.grid](*arguments, **self.options)) is not None:
            self.compiled = kernel[self.grid]


def aligned(tensor: Tensor) -> Tensor:
    """One of our own buffers, laid out as it was allocated. A saved-tensor hook may have changed that."""
    is_intact = tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT_BYTES == 0
    return tensor if is_intact else tensor.clone(memory_format=torch.contiguous_format)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on tensor cores. Three TF32 products of split operands keep float32's accuracy."""
    if a.dtype == tl.float64:
        return tl.dot(a, b, total, input_precision="ieee", out_dtype=tl.float64)
    else:
        return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def tile_of(rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """This program's matrix, rows and columns, when each [rows, columns] matrix of a batch is cut into tiles."""
    program = tl.program_id(0)
    across = tl.cdiv(columns, COLUMNS)
    down = tl.cdiv(rows, ROWS)
    i = program // across % down * ROWS + tl.arange(0, ROWS)
    j = program % across * COLUMNS + tl.arange(0, COLUMNS)
    return (program // across // down).to(tl.int64), i, j


def tile_count(batch: int, rows: int, columns: int, tile_rows: int, tile_columns: int) -> int:
    """How many programs `tile_of` needs."""
    return batch * ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)


@triton.jit
def load_tile(matrix: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """From a contiguous matrix, with zeros past its edges."""
    inside = (i[:, None] < rows) & (j[None, :] < columns)
    return tl.load(matrix + i[:, None].to(tl.int64) * columns + j[None, :], inside, 0)


@triton.jit
def store_tile(
    matrix: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor, values: tl.tensor
) -> None:
    inside = (i[:, None] < rows) & (j[None, :] < columns)
    tl.store(matrix + i[:, None].to(tl.int64) * columns + j[None, :], values, inside)
