"""What torch's profiler and allocator see of a call. The kernels' workspaces come from that allocator too."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def card_time(run: Callable[[], object], calls: int = 5) -> dict[str, float]:
    """How long a GPU works for one call, and in how many launches."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(calls):
            run()
    kernels = [event for event in recorded.key_averages() if event.device_time_total]
    milliseconds = sum(event.device_time_total for event in kernels) / calls / 1e3
    return {"card_ms": float(f"{milliseconds:.3g}"), "launches": round(sum(event.count for event in kernels) / calls)}


def peak_bytes(run: Callable[[], object], device: str = "cpu") -> int:
    """The most that `run` holds at once, beyond what was allocated before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        run()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0)
