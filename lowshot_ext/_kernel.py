"""Makes a raw kernel call visible to torch.compile without slowing eager calls."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from lowshot_ext._torch_compat import dispatch_mode_count

Run = TypeVar("Run", bound=Callable[..., Any])


def kernel(outputs: Callable[..., Any]) -> Callable[[Run], Run]:
    """Register a function as `torch.ops.lowshot.<its name>`, which is used only while something traces.

    `outputs` takes the same arguments and allocates the results. The dispatcher costs more than a
    small kernel does, so eager calls go around it.
    """

    def register(run: Run) -> Run:
        prefix = "triton_" if run.__module__.endswith("triton_backend") else ""
        op = torch.library.custom_op(f"lowshot::{prefix}{run.__name__}", run, mutates_args=())
        op.register_fake(outputs)

        def call(*arguments: Any) -> Any:
            return op(*arguments) if is_compiling() or dispatch_mode_count() else run(*arguments)

        return cast(Run, call)

    return register


def distinct(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Returns `tensor`, or a view if it is `other`. torch.compile refuses a Function given one tensor twice."""
    return tensor.view_as(tensor) if tensor is other else tensor
