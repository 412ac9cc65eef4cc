"""Every use of a private torch name, in either package. Each has no public counterpart, or only a slow one.

tests/ops/test_torch_compat.py has a test for each name, which fails under that name if torch changes it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

# Whether the caller is inside one of torch.func's transforms.
in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
# How many dispatch modes, such as a fake-tensor mode or a FLOP counter, are watching.
dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
# During backward, whether `retain_graph` is on.
graph_is_kept: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# Whether torch.jit.trace is recording.
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
# Whether a tensor is one of the batches that `jacobian(vectorize=True)` sends through backward.
is_legacy_batched: Callable[[Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves only torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def constant_when_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiling
def _is_exporting() -> bool:
    """Traced directly, torch 2.11's `is_exporting` is true under torch.compile as well."""
    return torch.compiler.is_exporting()


def is_recording_torch_ops() -> bool:
    """Whether torch.func, torch.export or torch.jit.trace is at work. None of them can follow a kernel."""
    return in_func_transform() or (_is_exporting() if is_compiling() else torch.jit.is_tracing())


def is_batched_gradient(gradient: Tensor) -> bool:
    """Whether backward is being run for many upstream gradients at once, as by `jacobian(vectorize=True)`."""
    return not is_compiling() and (is_legacy_batched(gradient) or in_func_transform())


@constant_when_compiling
def func_derivative_order() -> int:
    """How many of torch.func's differentiating transforms enclose the caller."""
    kinds = torch._C._functorch.TransformType
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return sum(level.key() in (kinds.Grad, kinds.Jvp) for level in levels)


def without_transforms(tensor: Tensor) -> Tensor:
    """The plain tensor inside torch.func's wrappers, with any vmapped axes."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def in_forward_mode() -> bool:
    """Whether the caller is inside `forward_ad.dual_level()`."""
    return torch.autograd.forward_ad._current_level >= 0


def stream_of(tensor: Tensor) -> tuple[int, int]:
    """A CUDA tensor's device number, and the handle of that device's current stream."""
    device = tensor.get_device()
    return device, torch._C._cuda_getCurrentRawStream(device)


def multiply_each(tensors: Sequence[Tensor], factors: Any) -> None:
    """In place, by one factor for all or by one for each."""
    torch._foreach_mul_(list(tensors), factors)


def join_flat(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors' values, end to end."""
    if is_compiling():
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
    return torch._utils._flatten_dense_tensors(tensors)


def split_flat(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """Undoes `join_flat` with views."""
    if is_compiling():
        parts = flat.split([tensor.numel() for tensor in like])
        return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
    return torch._utils._unflatten_dense_tensors(flat, like)


def children_of(modules: Sequence[torch.nn.Module]) -> list[dict[str, Any]]:
    """Each module's own, live table of children."""
    return [module._modules for module in modules]


def own_weight(module: torch.nn.Module) -> Tensor | None:
    """The parameter called "weight", unless the module computes its weight or has none."""
    return module._parameters.get("weight")


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that run before the module's forward pass, in order."""
    return list(module._forward_pre_hooks.values())


def pruned_name(hook: Any) -> str:
    """The name of the tensor that a pruning hook masks."""
    return hook._tensor_name
