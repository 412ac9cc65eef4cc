"""One-off work that must neither see nor disturb what the caller is in the middle of."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def in_clean_thread(work: Callable[[], Result]) -> Result:
    """Waits for `work()`, which runs with torch's per-thread state at its defaults.

    That state includes grad and inference mode, autocast, the current stream, saved-tensor hooks,
    tracing modes, and the memory pool of a CUDA graph.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()
