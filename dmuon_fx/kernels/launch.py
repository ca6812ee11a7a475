"""Runs launches on several streams, and replays them as a CUDA graph when they come round again."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from operator import itemgetter
from threading import Lock, get_ident
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

_MOST_GRAPHS = 8

# The side streams are shared, and must not get one thread's launches while another captures them.
turn = Lock()

# A caller's own graph reads these uploads and tables whenever it is replayed, and may outlive any of our objects.
_captured: list[object] = []


class Call(Protocol):
    def run(self) -> None:
        """On the current stream."""


class TritonCall:
    def __init__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self.kernel, self.grid, self.arguments, self.options = kernel, grid, arguments, options

    def run(self, warmup: bool = False) -> None:
        self.kernel.run(*self.arguments, grid=self.grid, warmup=warmup, **self.options)


@dataclass(frozen=True)
class HostCall:
    """Torch operations, which may differ from step to step."""

    run: Callable[[], None]


Launch: TypeAlias = Callable[[Tensor], Any]
"""From the arena to one `Call`."""


class Stream(NamedTuple):
    """Launches with one number run in order, and beside those with another. `LAST` waits for all of them."""

    number: int
    urgent: bool = False
    """Goes ahead of other lanes' work, which then fills the gaps in it."""


LAST = Stream(-1)


@cache
def _stream(device: torch.device, lane: Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-lane.urgent)


def queue_of(device: torch.device) -> Hashable:
    """Equal for runs that are sure to follow each other. None in a caller's capture, which may replay at any time."""
    if device.type != "cuda":
        return get_ident()
    if torch.cuda.is_current_stream_capturing():
        return None
    return get_ident(), torch._C._cuda_getCurrentRawStream(device.index)


class Replayer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}

    def run(self, launches: Sequence[tuple[Stream, Launch]], arena: Tensor, variant: Hashable, upload: object) -> None:
        if self.device.type != "cuda":  # Triton's interpreter
            for _, launch in sorted(launches, key=lambda entry: entry[0] == LAST):
                launch(arena).run()
        elif torch.cuda.is_current_stream_capturing():
            _captured.append((upload, launches))
            self._launch(launches, arena)
        elif (key := (arena.data_ptr(), variant)) in self._graphs:
            graph = self._graphs[key] = self._graphs.pop(key) or self._capture(launches, arena)
            graph.replay()
        else:  # the first run compiles, and an arena that never comes back is not worth a capture
            self._launch(launches, arena)
            self._graphs = dict([*self._graphs.items(), (key, None)][-_MOST_GRAPHS:])

    def _capture(self, launches: Sequence[tuple[Stream, Launch]], arena: Tensor) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which synchronises and empties the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_stream(self.device, LAST)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(launches, arena)
            finally:
                graph.capture_end()
        return graph

    def _launch(self, launches: Sequence[tuple[Stream, Launch]], arena: Tensor) -> None:
        home = torch.cuda.current_stream()
        latest: dict[int, torch.cuda.Stream] = {}
        for lane, group in groupby((entry for entry in launches if entry[0] != LAST), key=itemgetter(0)):
            stream = _stream(self.device, lane)
            stream.wait_stream(latest.get(lane.number, home))
            latest[lane.number] = stream
            with torch.cuda.stream(stream):
                for _, launch in group:
                    launch(arena).run()
        for stream in latest.values():
            home.wait_stream(stream)
        for lane, launch in launches:
            if lane == LAST:
                launch(arena).run()
