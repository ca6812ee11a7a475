"""Timing, profiling and tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]

BUDGET = 0.1  # seconds of timed calls
MOST_CALLS = 48


def seconds(work: Work) -> float:
    """Wall time from an idle device to an idle device, so host time counts in full."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def median_milliseconds(work: Work, least: int, most: int, clock: Callable[[Work], float] = seconds) -> float:
    """Short work is repeated more often, as the host's noise counts for more in it."""
    times = [clock(work) for _ in range(least)]
    while len(times) < most and sum(times) < BUDGET:
        times.append(clock(work))
    return 1e3 * statistics.median(times)


def milliseconds(work: Work, repeats: int = 15, warm_up: int = 4) -> float:
    for _ in range(warm_up):
        seconds(work)
    return median_milliseconds(work, repeats, MOST_CALLS - warm_up)


def device_events(work: Work) -> list[tuple[str, float, float]]:
    """The name, start and duration of each kernel and copy, in microseconds, in order."""
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        seconds(work)
    events = [event for event in recording.events() if event.device_type == DeviceType.CUDA]
    return sorted(((e.name, e.time_range.start, e.time_range.elapsed_us()) for e in events), key=lambda e: e[1])


def peak_bytes(work: Work) -> int:
    """Beyond what was allocated before."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    seconds(work)
    return torch.cuda.max_memory_allocated() - before


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True)
