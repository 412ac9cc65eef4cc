"""Matrix products that keep their operands' precision, whatever shortcuts the caller has switched on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowshot_ext._torch_compat import constant_when_compiling

# torch's switches belong to the whole process, so only one thread at a time may hold them changed.
_switches = threading.RLock()


@constant_when_compiling
def _rounds_float32(device: str) -> bool:
    """Whether float32 products on this type of device are allowed to use TF32 or bfloat16."""
    library: Any = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    with _switches:
        return library.matmul.fp32_precision not in ("none", "ieee")


@contextmanager
def _full_float32() -> Iterator[None]:
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    with _switches:
        by_library = [library.matmul.fp32_precision for library in libraries]
        try:
            overall = torch.get_float32_matmul_precision()
        except RuntimeError:  # torch refuses to say once the per-library switches have been used.
            overall = "highest"
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(overall)
            for library, precision in zip(libraries, by_library, strict=True):
                library.matmul.fp32_precision = precision


class _FullPrecisionProduct(torch.autograd.Function):
    """Its derivatives run later, when the switches are back on, so they too must go through `product`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        with _full_float32(), torch.autocast(a.device.type, enabled=False):
            return a @ b

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        a, b = ctx.saved_tensors
        a_gradient = product(upstream[0], b.mH).sum_to_size(a.shape) if ctx.needs_input_grad[0] else None
        b_gradient = product(a.mH, upstream[0]).sum_to_size(b.shape) if ctx.needs_input_grad[1] else None
        return a_gradient, b_gradient

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        a, b = ctx.saved_tensors
        return product(tangents[0], b) + product(a, tangents[1])


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices, unaffected by autocast and by `torch.set_float32_matmul_precision`."""
    device = a.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    if a.dtype not in (torch.float32, torch.complex64) or not (autocast or _rounds_float32(device)):
        return a @ b
    if torch.compiler.is_compiling():  # A compiled graph cannot change the switches as it runs.
        wide = torch.complex128 if a.is_complex() else torch.float64
        return (a.to(wide) @ b.to(wide)).to(a.dtype)
    return _FullPrecisionProduct.apply(a, b)


def product_of_halves(a: Tensor, b: Tensor) -> Tensor:
    """The float32 `torch.bmm` of float16 CUDA tensors, which sums in float32."""
    matmul = torch.backends.cuda.matmul
    with _switches:
        if not matmul.allow_fp16_accumulation:
            return torch.bmm(a, b, out_dtype=torch.float32)
        matmul.allow_fp16_accumulation = False
        try:
            return torch.bmm(a, b, out_dtype=torch.float32)
        finally:
            matmul.allow_fp16_accumulation = True
