"""The compiled kernels. They trust their arguments: call them through lowshot_ext."""

from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

_Array: TypeAlias = Tensor | None
_Where: TypeAlias = int | tuple[int, int]  # CPU threads, or a CUDA device and stream
_Pair: TypeAlias = tuple[int, int, int, int, bool]
_Side: TypeAlias = tuple[Tensor, _Array, _Array, int]
_Sets: TypeAlias = tuple[int, ...]  # sets, rows, dimensions, threads
_Layers: TypeAlias = Sequence[tuple[int, int, int, Sequence[int], Sequence[int]]]
_Episodes: TypeAlias = tuple[int, int, int, int, int]

source_digest: str
compiler: str
openmp: bool
cuda: bool

def active_isa() -> str: ...
def supported_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def prefer_huge_pages(buffer: Tensor, size: int, /) -> None: ...
def cuda_obstacle(device: int, /) -> str: ...
def covariance_workspace(shape: _Pair, pairs: int, where: _Where, /) -> int: ...
def covariance_forward(
    is_double: bool,
    shape: _Pair,
    left: _Side,
    right: _Side,
    pairs: int,
    matrix_noise: float,
    values: Tensor,
    factors: Tensor,
    workspace: Tensor,
    where: _Where,
    /,
) -> None: ...
def covariance_backward(
    is_double: bool,
    shape: _Pair,
    for_left: bool,
    factors: Tensor,
    upstream: Tensor,
    sorted_index: _Array,
    order: _Array,
    pairs: int,
    sets: int,
    gradient: Tensor,
    where: _Where,
    /,
) -> None: ...
def matrix_workspace(is_double: bool, sets: _Sets, backward: bool, /) -> int: ...
def matrix_forward(
    is_double: bool, sets: _Sets, data: Tensor, mask: _Array, centred: Tensor, out: Tensor, workspace: Tensor, /
) -> None: ...
def matrix_backward(
    is_double: bool, sets: _Sets, centred: Tensor, mask: _Array, upstream: Tensor, out: Tensor, workspace: Tensor, /
) -> None: ...
def penalty_workspace(is_double: bool, layers: _Layers, threads: int, /) -> int: ...
def penalties(
    is_double: bool,
    layers: _Layers,
    weights: Sequence[Tensor],
    values: Tensor,
    gradients: Sequence[Tensor],
    workspace: Tensor,
    threads: int,
    /,
) -> None: ...
def prototypes_workspace(is_double: bool, shape: _Episodes, k: int, gradients: bool, /) -> int: ...
def prototypes_run(
    is_double: bool,
    shape: _Episodes,
    queries: Tensor,
    prototypes: Tensor,
    workspace: _Array,
    head: int,
    scale: float,
    labels: _Array,
    soft_targets: _Array,
    k: int,
    out: _Array,
    distances: _Array,
    nearest: _Array,
    total: _Array,
    upstream: _Array,
    weight: float,
    query_gradient: _Array,
    prototype_gradient: _Array,
    scale_gradient: _Array,
    /,
) -> bool: ...
def class_means(
    is_double: bool,
    source: Tensor,
    labels: Tensor,
    shared_labels: bool,
    episodes: int,
    rows: int,
    classes: int,
    dimensions: int,
    out: Tensor,
    backward: bool,
    threads: int,
    /,
) -> bool: ...
