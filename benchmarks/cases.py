"""A case is one piece of work and the ways to do it. Each way becomes one pytest-benchmark test."""

import importlib.util
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import Tensor

OURS = "lowshot"
FALLBACK = "lowshot torch"
SWEEP_SHAPES = 40
HAS_CUPY = importlib.util.find_spec("cupy") is not None


@dataclass(frozen=True)
class Setting:
    device: str
    features: str | None


@dataclass(frozen=True)
class Plain:
    """A way that is timed as it is, with no backward added. A floor does only part of the work."""

    run: Callable[..., Any]
    floor: bool = False


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    work: str
    inputs: Callable[[Setting], Sequence[Any]]
    ours: Callable[..., Any]  # takes the inputs and `backend`
    others: dict[str, Callable[..., Any] | Plain]
    compiled: Sequence[str] = ()  # the others that are also timed under torch.compile
    suite: str = "main"
    devices: Sequence[str] = field(default=("cpu", "cuda"))
    compiled_on: Sequence[str] = field(default=("cpu", "cuda"))

    def ways(self, device: str) -> list[str]:
        return [OURS, *self.others, *(f"compiled {name}" for name in self.compiled if device in self.compiled_on)]


def each_way(cases: Sequence[Case]) -> Any:
    """Marks a test, which conftest.py then runs for each chosen case and way."""
    return pytest.mark.cases.with_args(list(cases))


def leaf(*shape: int, device: str, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(device).requires_grad_()


def with_backward(function: Callable[..., Tensor], inputs: Sequence[Any]) -> Callable[[], Tensor]:
    """Forward plus backward, from a fixed upstream gradient."""
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    upstream: list[Tensor] = []

    def run() -> Tensor:
        value = function(*inputs)
        if leaves:
            if not upstream:
                upstream.append(torch.ones_like(value))
            torch.autograd.grad(value, leaves, upstream)
        return value

    return run


def random_sizes(seed: str, fits: Callable[..., bool], *ranges: tuple[int, int]) -> Iterator[tuple[int, ...]]:
    """SWEEP_SHAPES tuples of log-uniform sizes that are small enough to time."""
    generator = random.Random(seed)
    found = 0
    while found < SWEEP_SHAPES:
        sizes = tuple(round(low * (high / low) ** generator.random()) for low, high in ranges)
        if fits(*sizes):
            found += 1
            yield sizes
