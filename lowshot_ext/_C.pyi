"""The compiled kernels. They trust their arguments: call them through lowshot_ext."""

from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

from lowshot_ext.ops.prototypes.native_backend.cuda import Chunk
from lowshot_ext.ops.prototypes.native_backend.problem import Means, Problem, Shape

_Array: TypeAlias = Tensor | None
_Stream: TypeAlias = tuple[int, int]  # a CUDA device, and the handle of one of its streams
_Where: TypeAlias = int | _Stream  # a number of CPU threads, or a stream
_PairShape: TypeAlias = tuple[int, int, int, int, bool]  # left rows, right rows, D, m, whether the left is a matrix
_Side: TypeAlias = tuple[Tensor, _Array, _Array, int]  # data, mask, the set of each pair, the number of sets
_Sets: TypeAlias = tuple[int, ...]  # sets, rows, D, threads

source_digest: str
compiler: str
openmp: bool
cuda: str  # the architectures that were built, or empty
gpu_split_alignment: int

def active_isa() -> str: ...
def supported_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def prefer_huge_pages(buffer: Tensor, size: int, /) -> None: ...
def cuda_obstacle(device: int, /) -> str: ...
def covariance_workspace(*, shape: _PairShape, pairs: int, where: _Where) -> int: ...
def covariance_forward(
    *,
    is_double: bool,
    shape: _PairShape,
    left: _Side,
    right: _Side,
    pairs: int,
    matrix_noise: float,
    values: Tensor,
    factors: Tensor,
    workspace: Tensor,
    where: _Where,
) -> None: ...
def covariance_backward(
    *,
    is_double: bool,
    shape: _PairShape,
    for_left: bool,
    factors: Tensor,
    upstream: Tensor,
    sorted_index: _Array,
    order: _Array,
    pairs: int,
    sets: int,
    gradient: Tensor,
    where: _Where,
) -> None: ...
def matrix_workspace(*, is_double: bool, sets: _Sets, backward: bool) -> int: ...
def matrix_forward(
    *, is_double: bool, sets: _Sets, data: Tensor, mask: _Array, centred: Tensor, out: Tensor, workspace: Tensor
) -> int: ...
def matrix_backward(
    *, is_double: bool, sets: _Sets, centred: Tensor, mask: _Array, upstream: Tensor, out: Tensor, workspace: Tensor
) -> int: ...
def penalties(
    *,
    is_double: bool,
    shapes: Sequence[int],
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    values: Tensor,
    scale_free: bool,
    threads: int,
    workspace: _Array,
    workspace_bytes: int,
) -> int: ...
def prototypes_run(*, is_double: bool, problem: Problem, workspace: _Array, threads: int) -> int: ...
def class_means(*, is_double: bool, problem: Means, backward: bool, threads: int) -> int: ...
def gpu_direct_workspace(*, is_double: bool, shape: Shape, chunk: Chunk, with_gradients: bool) -> int: ...
def gpu_direct(*, is_double: bool, stream: _Stream, problem: Problem, chunk: Chunk, workspace: Tensor) -> int: ...
def gpu_split_workspace(*, is_double: bool, shape: Shape, chunk: Chunk, with_gradients: bool) -> int: ...
def gpu_split(
    *,
    is_double: bool,
    stream: _Stream,
    step: int,
    problem: Problem,
    chunk: Chunk,
    arrays: Sequence[_Array | int],
    workspace: Tensor,
) -> int: ...
def gpu_topk_gradients(*, is_double: bool, stream: _Stream, problem: Problem, class_sums: Tensor) -> int: ...
def gpu_scale_gradients(
    *,
    is_double: bool,
    stream: _Stream,
    factor: Tensor,
    gradients: Sequence[Tensor],
    query_values: int,
    prototype_values: int,
) -> int: ...
def gpu_means(
    *, is_double: bool, stream: _Stream, problem: Means, shares: Tensor, scratch: _Array, copies: int
) -> int: ...
def gpu_means_backward(*, is_double: bool, stream: _Stream, problem: Means, shares: Tensor) -> int: ...
