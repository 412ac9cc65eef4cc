"""The penalty and its gradient in Triton, for all of a network's layers at once."""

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
from lowshot_ext.ops.orthogonality import triton_basis, triton_products, triton_scales
from lowshot_ext.ops.orthogonality.geometry import layer_shapes
from lowshot_ext.ops.orthogonality.triton_plan import ALIGNMENT, make_plan, padded_work
from lowshot_ext.ops.orthogonality.triton_tables import SCALE_FIELDS

_MOST_PARTS, _PART_RUN = 256, 2048  # Programs that measure one layer, and the weights that each reads at a time.
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Tiling(NamedTuple):
    side: int
    step: int
    warps: int
    stages: int


_SMALL_TILES, _FLOAT64_TILES = Tiling(64, 32, 4, 4), Tiling(32, 16, 4, 2)
_LARGE_TILES = Tiling(128, 32, 8, 3)
_HOPPER_LARGE_TILES = Tiling(128, 64, 8, 3)  # These need more shared memory than other cards have.
_LEAST_WORK_FOR_LARGE_TILES = 2e9


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _tiling(numbers: Sequence[int], dtype: torch.dtype, device: torch.device, as_if_large: bool) -> Tiling:
    """Large tiles multiply faster, but waste more at a layer's edges and are too few to fill the card sooner."""
    if dtype == torch.float64:
        return _FLOAT64_TILES
    small, large = (padded_work(layer_shapes(numbers), tiles.side) for tiles in (_SMALL_TILES, _LARGE_TILES))
    if not (as_if_large or _LEAST_WORK_FOR_LARGE_TILES < large < 1.3 * small):
        return _SMALL_TILES
    return _HOPPER_LARGE_TILES if _capability(device) == (9, 0) else _LARGE_TILES


class _Network:
    """The tables and launches for one list of layers."""

    def __init__(self, numbers: Sequence[int], channels_last: Sequence[bool], tiling: Tiling, like: Tensor) -> None:
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the penalty sends tables to the GPU on its first call; call it once before a capture")
        # The tables outlive this call, so they must stay out of any CUDA graph's memory pool.
        shapes, self.tile = layer_shapes(numbers), tiling.side
        self.plan = plan = in_clean_thread(lambda: make_plan(shapes, channels_last, self.tile, like.dtype, like.device))
        self.count, self.sum_count = len(shapes), len(plan.residual_tasks)
        self.parts = min(
            ceil_div(plan.largest_weight, 4 * _PART_RUN), ceil_div(4 * _MOST_PARTS, self.count), _MOST_PARTS
        )
        self.measure = RepeatedLaunch(triton_scales.measure, self.count * self.parts, warps=8)
        self.choose_scales = RepeatedLaunch(triton_scales.choose_scales, self.count, warps=1)
        self.add_up = RepeatedLaunch(triton_scales.add_up, self.count, warps=4)
        self.to_planes = RepeatedLaunch(triton_basis.to_planes, len(plan.patches), warps=4)
        # Given no limit, the assembler aims for fewer registers of its own accord, and spills to get there.
        self.from_planes = RepeatedLaunch(triton_basis.from_planes, len(plan.patches), warps=4, registers=128)
        self.residuals = RepeatedLaunch(triton_products.residuals, self.sum_count, tiling.warps, tiling.stages)
        self.gradients = RepeatedLaunch(
            triton_products.gradients, len(plan.gradient_tasks), tiling.warps, tiling.stages
        )
        self.tile_sizes = (tiling.side, tiling.step)
        self.basis = (plan.layers, plan.transforms, plan.offsets, plan.patches)

    def forward(self, flat: Tensor, scale_free: bool, with_gradient: bool) -> list[Tensor]:
        plan, layers = self.plan, self.plan.layers
        halves, stored = (1, torch.float64) if flat.dtype == torch.float64 else (2, torch.float16)
        # This holds each layer's measured parts, and later each tile's sum of squares.
        sums = flat.new_empty(max(2 * self.count * self.parts, self.sum_count), dtype=torch.float64)
        self.measure(flat, sums, layers, self.parts, _PART_RUN)
        scales = flat.new_empty(self.count, SCALE_FIELDS.value)
        self.choose_scales(sums, scales, layers, self.parts, int(scale_free), _MOST_PARTS)
        planes = flat.new_empty(halves * plan.plane_values, dtype=stored)
        self.to_planes(flat, planes, scales, *self.basis)

        tile_count = plan.tile_count if with_gradient else 1
        tiles, units = flat.new_empty(halves * tile_count * self.tile**2, dtype=stored), flat.new_empty(tile_count)
        arrays = (planes, tiles, units)
        self.residuals(*arrays, sums, scales, layers, plan.residual_tasks, int(with_gradient), *self.tile_sizes)
        kept = []
        if with_gradient:
            kept = [flat.new_empty(plan.plane_values), scales]
            self.gradients(*arrays, *kept, layers, plan.gradient_tasks, *self.tile_sizes)
        values = flat.new_empty(self.count)
        self.add_up(sums, values, scales, layers, int(scale_free), 512)
        return [values, *kept]


# Captured graphs point into these tables, so none is ever dropped.
_networks: dict[tuple[Any, ...], _Network] = {}


def _network(flat: Tensor, numbers: list[int], channels_last: list[bool]) -> _Network:
    as_if_large = _sizing.override.as_if_large
    key = (flat.dtype, flat.device, as_if_large, *numbers, *channels_last)
    if (found := _networks.get(key)) is None:
        tiling = _tiling(numbers, flat.dtype, flat.device, as_if_large)
        found = _networks[key] = _Network(numbers, channels_last, tiling, flat)
    return found


def _forward_outputs(flat: Tensor, numbers: list[int], _last: Any, _free: Any, with_gradient: bool) -> list[Tensor]:
    shapes, plane_values = layer_shapes(numbers), 0
    for shape in shapes:
        side, length = min(shape.filters, shape.columns), max(shape.filters, shape.columns)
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
    flat: Tensor, numbers: list[int], channels_last: list[bool], by_plane: Tensor, scales: Tensor, upstream: Tensor
) -> Tensor:
    network, gradient = _network(flat, numbers, channels_last), flat.new_empty(flat.shape)
    upstream = upstream.resolve_neg()
    stride = upstream.stride(0) if upstream.dim() else 0
    with torch.cuda.device_of(flat):
        network.from_planes(dense(flat), upstream, stride, aligned(by_plane), gradient, aligned(scales), *network.basis)
    return gradient


def _in_memory_order(weights: Sequence[Tensor]) -> tuple[list[Tensor], list[bool]]:
    """Channels-last weights are read as they lie, since reordering them would take a launch for each."""
    channels_last = [
        not weight.is_contiguous()
        and weight.is_contiguous(memory_format=_CHANNELS_LAST.get(weight.dim(), torch.contiguous_format))
        for weight in weights
    ]
    views = [weight.movedim(1, -1) if last else weight for weight, last in zip(weights, channels_last, strict=True)]
    return views, channels_last


def forward(
    weights: Sequence[Tensor], shapes: list[int], scale_free: bool, with_gradients: bool, alone: bool
) -> list[Tensor]:
    """The squared penalties [L], or a scalar for a weight that is `alone`; then what `backward` needs."""
    views, channels_last = _in_memory_order(weights)
    flat = join_flat(views)
    flat = as_dtype(flat, working_dtype(flat))
    values, *kept = flat_penalties(flat, shapes, channels_last, scale_free, with_gradients)
    values = values.sum() if alone else values
    return [values, flat, *kept] if with_gradients else [values]


def backward(weights: Sequence[Tensor], shapes: list[int], kept: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """`upstream` is one number for all layers, or one for each."""
    views, channels_last = _in_memory_order(weights)
    flat, by_plane, scales = kept
    gradient = flat_gradient(flat, shapes, channels_last, by_plane, scales, upstream)
    if gradient.dtype != weights[0].dtype and len({weight.dtype for weight in weights}) == 1:
        gradient = as_dtype(gradient, weights[0].dtype)
    # Autograd converts each gradient that is not yet of its weight's type.
    parts = zip(split_flat(gradient, views), channels_last, strict=True)
    return [part.movedim(-1, 1) if last else part for part, last in parts]
