"""Threads for decoding images and for running a network."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from lowshot.errors import InputError

Source = TypeVar("Source")
Result = TypeVar("Result")

# With several chunks each, a thread with quick images finds more work while another is slow.
_CHUNKS_FOR_EACH_THREAD = 4
_thread_count_lock = threading.Lock()


def attempt_each(
    function: Callable[[Source], Result], sources: Iterable[Source], max_ahead: int | None = None
) -> Generator[Result | InputError, None, None]:
    """Calls a function for each source, on as many threads as torch uses.

    Args:
        function: it may raise InputError.
        sources: its arguments.
        max_ahead: about how many results may wait to be taken, which bounds memory. By default all may.

    Yields:
        The results in order. An InputError takes the place of its source's result.
    """

    def attempt(source: Source) -> Result | InputError:
        try:
            return function(source)
        except InputError as error:
            return InputError(str(error))  # A copy has no traceback, which would hold the image.

    def attempt_chunk(chunk: list[Source]) -> list[Result | InputError]:
        return [attempt(source) for source in chunk]

    sources = list(sources)
    threads = torch.get_num_threads()
    max_chunks = _CHUNKS_FOR_EACH_THREAD * threads
    # Sources go in chunks, since handing a small image to a thread costs as much as decoding it.
    chunk_size = 1 + min(len(sources), max_ahead or len(sources)) // max_chunks
    pending: deque[Future[list[Result | InputError]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for first in range(0, len(sources), chunk_size):
            pending.append(pool.submit(attempt_chunk, sources[first : first + chunk_size]))
            if len(pending) > max_chunks:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _limit_torch_in_this_thread(count: int) -> None:
    """Lets torch use `count` cores in the calling thread, and leaves other threads as they were."""
    # torch takes the last count that was set as the default for new threads, so another thread sets it back.
    with _thread_count_lock:
        default = torch.get_num_threads()
        torch.set_num_threads(count)
        restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
        restorer.start()
        restorer.join()


def torch_pool(workers: int) -> ThreadPoolExecutor:
    """Returns threads that divide torch's cores among them, for running a batch each.

    When cores share one batch, they all wait at every layer for any core that is busy decoding.

    Args:
        workers: how many threads, up to torch's number.
    """
    cores_each = torch.get_num_threads() // workers
    return ThreadPoolExecutor(workers, initializer=_limit_torch_in_this_thread, initargs=(cores_each,))
