"""Some GPU ops have one set of kernels for small inputs and another for large ones."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Override(threading.local):
    as_if_large = False


override = _Override()


@contextmanager
def as_if_large(enabled: bool = True) -> Iterator[None]:
    """On this thread, sends inputs of any size to the kernels for large ones, so that a tiny input can check them."""
    before = override.as_if_large
    override.as_if_large = enabled
    try:
        yield
    finally:
        override.as_if_large = before
