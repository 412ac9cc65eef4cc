"""The penalty and its gradient in Triton, for all of a network's layers at once.

task_plan  the tables of layers and tasks, which are made once for each list of layers
layout     how the kernels read those tables, and how they store float32 as two halves
scales     the kernels that measure each layer first, and add up its value last
basis      the kernels that take weights to planes of Fourier coefficients, and gradients back
products   the kernels that multiply the planes
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowshot_ext import _sizing
from lowshot_ext._kernel import kernel
from lowshot_ext._native import dense
from lowshot_ext._threads import in_clean_thread
from lowshot_ext._torch_compat import join_flat, split_flat
from lowshot_ext._triton import RepeatedLaunch, aligned
from lowshot_ext._validation import as_dtype, ceil_div, round_up, working_dtype
from lowshot_ext.ops.orthogonality.arguments import layer_shapes
from lowshot_ext.ops.orthogonality.triton_backend import basis, products
from lowshot_ext.ops.orthogonality.triton_backend.layout import SCALE_FIELDS
from lowshot_ext.ops.orthogonality.triton_backend.scales import PART_FIELDS, add_up, choose_scales, measure
from lowshot_ext.ops.orthogonality.triton_backend.task_plan import ALIGNMENT, make_plan, padded_work

_MAX_PARTS = 256  # programs that measure one layer
_MAX_PARTS_IN_ALL = 1024
_PART_RUN = 2048  # the weights that such a program reads at a time
_MIN_RUNS_PER_PART = 4
_SUM_RUN = 512  # the tiles' sums that are added at a time
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Tiling(NamedTuple):
    """How the products are cut up and launched."""

    side: int
    step: int  # how many terms of a tile's sums are added at a time
    warps: int
    stages: int


_SMALL_TILES = Tiling(side=64, step=32, warps=4, stages=4)
_FLOAT64_TILES = Tiling(side=32, step=16, warps=4, stages=2)
_LARGE_TILES = Tiling(side=128, step=32, warps=8, stages=3)
_HOPPER_LARGE_TILES = Tiling(side=128, step=64, warps=8, stages=3)  # Other GPUs have too little shared memory.
_HOPPER = (9, 0)
_MIN_WORK_FOR_LARGE_TILES = 2e9
_MAX_WASTE_OF_LARGE_TILES = 1.3  # their work, as a multiple of the small tiles' work


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _tiling(numbers: Sequence[int], dtype: torch.dtype, device: torch.device, as_if_large: bool) -> Tiling:
    """Chooses the tiles. Large ones multiply faster, but waste more at a layer's edges and can leave the GPU idle."""
    if dtype == torch.float64:
        return _FLOAT64_TILES
    shapes = layer_shapes(numbers)
    small_work = padded_work(shapes, _SMALL_TILES.side)
    large_work = padded_work(shapes, _LARGE_TILES.side)
    if not (as_if_large or _MIN_WORK_FOR_LARGE_TILES < large_work < _MAX_WASTE_OF_LARGE_TILES * small_work):
        return _SMALL_TILES
    return _HOPPER_LARGE_TILES if _capability(device) == _HOPPER else _LARGE_TILES


class _Network:
    """The tables and launches for one list of layers."""

    def __init__(self, numbers: Sequence[int], channels_last: Sequence[bool], tiling: Tiling, like: Tensor) -> None:
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the penalty sends tables to the GPU on its first call; call it once before a capture")
        shapes = layer_shapes(numbers)
        # The tables outlive this call, so they must stay out of any CUDA graph's memory pool.
        plan = in_clean_thread(lambda: make_plan(shapes, channels_last, tiling.side, like.dtype, like.device))
        self.plan = plan
        self.tiling = tiling
        self.layer_count = len(shapes)
        self.sum_count = len(plan.residual_tasks)
        self.parts = min(
            ceil_div(plan.largest_weight, _MIN_RUNS_PER_PART * _PART_RUN),
            ceil_div(_MAX_PARTS_IN_ALL, self.layer_count),
            _MAX_PARTS,
        )
        self.basis_tables = (plan.layers, plan.transforms, plan.offsets, plan.patches)

        self.measure = RepeatedLaunch(measure, self.layer_count * self.parts, warps=8)
        self.choose_scales = RepeatedLaunch(choose_scales, self.layer_count, warps=1)
        self.to_planes = RepeatedLaunch(basis.to_planes, len(plan.patches), warps=4)
        self.residuals = RepeatedLaunch(products.residuals, self.sum_count, tiling.warps, tiling.stages)
        self.gradients = RepeatedLaunch(products.gradients, len(plan.gradient_tasks), tiling.warps, tiling.stages)
        self.add_up = RepeatedLaunch(add_up, self.layer_count, warps=4)
        # Given no limit, the assembler aims for fewer registers of its own accord, and spills to get there.
        self.from_planes = RepeatedLaunch(basis.from_planes, len(plan.patches), warps=4, registers=128)

    def forward(self, flat: Tensor, scale_free: bool, with_gradient: bool) -> list[Tensor]:
        """The layers' values; then, on request, the planes' gradient and the layers' scales."""
        plan = self.plan
        layers = plan.layers
        side, step = self.tiling.side, self.tiling.step
        is_double = flat.dtype is torch.float64
        halves = 1 if is_double else 2
        stored_dtype = torch.float64 if is_double else torch.float16

        # This holds each layer's measured parts, and later each tile's sum of squares.
        part_values = PART_FIELDS.value * self.layer_count * self.parts
        sums = flat.new_empty(max(part_values, self.sum_count), dtype=torch.float64)
        self.measure(flat, sums, layers, self.parts, _PART_RUN)
        scales = flat.new_empty(self.layer_count, SCALE_FIELDS.value)
        self.choose_scales(sums, scales, layers, self.parts, int(scale_free), _MAX_PARTS)
        planes = flat.new_empty(halves * plan.plane_values, dtype=stored_dtype)
        self.to_planes(flat, planes, scales, *self.basis_tables)

        tile_count = plan.tile_count if with_gradient else 1
        tiles = flat.new_empty(halves * tile_count * side**2, dtype=stored_dtype)
        tile_units = flat.new_empty(tile_count)
        keep_tiles = int(with_gradient)
        self.residuals(planes, tiles, tile_units, sums, scales, layers, plan.residual_tasks, keep_tiles, side, step)
        for_backward = []
        if with_gradient:
            plane_gradient = flat.new_empty(plan.plane_values)
            self.gradients(planes, tiles, tile_units, plane_gradient, scales, layers, plan.gradient_tasks, side, step)
            for_backward = [plane_gradient, scales]
        values = flat.new_empty(self.layer_count)
        self.add_up(sums, values, scales, layers, int(scale_free), _SUM_RUN)
        return [values, *for_backward]


# Captured graphs point into these tables, so none is ever dropped.
_networks: dict[tuple[Any, ...], _Network] = {}


def _network(flat: Tensor, numbers: list[int], channels_last: list[bool]) -> _Network:
    as_if_large = _sizing.override.as_if_large
    key = (flat.dtype, flat.device, as_if_large, *numbers, *channels_last)
    network = _networks.get(key)
    if network is None:
        tiling = _tiling(numbers, flat.dtype, flat.device, as_if_large)
        network = _networks[key] = _Network(numbers, channels_last, tiling, flat)
    return network


def _forward_outputs(flat: Tensor, numbers: list[int], _last: Any, _free: Any, with_gradient: bool) -> list[Tensor]:
    shapes = layer_shapes(numbers)
    plane_values = 0
    for shape in shapes:
        side = min(shape.filters, shape.columns)
        length = max(shape.filters, shape.columns)
        plane_values += shape.lags * shape.groups * side * round_up(length, ALIGNMENT)
    kept = [flat.new_empty(plane_values), flat.new_empty(len(shapes), SCALE_FIELDS.value)] if with_gradient else []
    return [flat.new_empty(len(shapes)), *kept]


@kernel(_forward_outputs)
def flat_penalties(
    flat: Tensor, numbers: list[int], channels_last: list[bool], scale_free: bool, with_gradient: bool
) -> list[Tensor]:
    """For weights laid end to end: their penalties, and on request the planes' gradient and the layers' scales."""
    with torch.cuda.device_of(flat):
        return _network(flat, numbers, channels_last).forward(dense(flat), scale_free, with_gradient)


@kernel(lambda flat, *_: flat.new_empty(flat.shape))
def flat_gradient(
    flat: Tensor,
    numbers: list[int],
    channels_last: list[bool],
    plane_gradient: Tensor,
    scales: Tensor,
    upstream: Tensor,
) -> Tensor:
    """The gradient of weights laid end to end, from what `flat_penalties` returned."""
    network = _network(flat, numbers, channels_last)
    gradient = flat.new_empty(flat.shape)
    upstream = upstream.resolve_neg()
    stride = upstream.stride(0) if upstream.dim() else 0
    with torch.cuda.device_of(flat):
        network.from_planes(
            dense(flat), upstream, stride, aligned(plane_gradient), gradient, aligned(scales), *network.basis_tables
        )
    return gradient


def _in_memory_order(weights: Sequence[Tensor]) -> tuple[list[Tensor], list[bool]]:
    """Views of the weights as they lie in memory, and which are channels-last. Reordering would take a launch each."""
    channels_last = [
        not weight.is_contiguous()
        and weight.is_contiguous(memory_format=_CHANNELS_LAST.get(weight.dim(), torch.contiguous_format))
        for weight in weights
    ]
    views = [weight.movedim(1, -1) if last else weight for weight, last in zip(weights, channels_last, strict=True)]
    return views, channels_last


def forward(
    weights: Sequence[Tensor], shapes: list[int], scale_free: bool, with_gradients: bool, as_scalar: bool
) -> list[Tensor]:
    """The squared penalties [L], or one weight's `as_scalar`; then what `backward` needs."""
    views, channels_last = _in_memory_order(weights)
    flat = join_flat(views)
    flat = as_dtype(flat, working_dtype(flat))
    values, *kept = flat_penalties(flat, shapes, channels_last, scale_free, with_gradients)
    values = values.sum() if as_scalar else values
    return [values, flat, *kept] if with_gradients else [values]


def backward(weights: Sequence[Tensor], shapes: list[int], kept: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """Each weight's gradient. `upstream` is one number for all layers, or one for each."""
    views, channels_last = _in_memory_order(weights)
    flat, plane_gradient, scales = kept
    gradient = flat_gradient(flat, shapes, channels_last, plane_gradient, scales, upstream)
    if gradient.dtype != weights[0].dtype and len({weight.dtype for weight in weights}) == 1:
        gradient = as_dtype(gradient, weights[0].dtype)
    # Autograd converts each gradient that is not yet of its weight's type.
    parts = zip(split_flat(gradient, views), channels_last, strict=True)
    return [part.movedim(-1, 1) if last else part for part, last in parts]
