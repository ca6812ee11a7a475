"""Runs a list of launches on several streams, with each run of kernels between two host calls as one CUDA graph.

Kernels are launched one by one in a caller's own capture, on AMD GPUs, in Triton's interpreter, and where a graph
cannot be built.
"""

import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile, zip_longest
from threading import RLock, get_ident
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..capture import is_capturing
from . import driver
from .calls import Call, HostCall, Launch, TritonCall, compile_side_by_side
from .driver import DriverError, Graph, Kernel

__all__ = ["LAST", "HostCall", "Launch", "Launcher", "Stream", "TritonCall", "queue_of"]


_MOST_ARENAS = 8

_interpreter = RLock()  # it patches Triton's modules while it runs

type _Step = Callable[[Tensor], object]
"""Takes the arena, and enqueues work on the current stream."""


class Stream(NamedTuple):
    """Launches with one number run in order, and beside those with another. `LAST` waits for all of them."""

    number: int
    urgent: bool = False
    """Its kernels go ahead of other streams' work, which then fills the gaps between them."""


LAST = Stream(-1)


def queue_of(device: torch.device) -> Hashable:
    """Equal for runs that are sure to follow each other. None in a caller's capture, which may replay at any time."""
    if device.type != "cuda":
        return get_ident()
    if is_capturing(device):
        return None
    return get_ident(), torch._C._cuda_getCurrentRawStream(device.index)


@dataclass(frozen=True)
class _Steps:
    """Each branch runs on a side stream, and `last` on the current one after them all."""

    branches: Sequence[Sequence[_Step]]
    last: Sequence[_Step]

    def __call__(self, arena: Tensor) -> None:
        if self.branches:
            self._fork_and_join(arena)
        for step in self.last:
            step(arena)

    def _fork_and_join(self, arena: Tensor) -> None:
        home = torch.cuda.current_stream(arena.device)
        streams = [_side_stream(home.device_index, home.cuda_stream, n) for n in range(len(self.branches))]
        fork = home.record_event()
        for stream in streams:
            stream.wait_event(fork)
        try:
            for steps in zip_longest(*self.branches):  # in turns, so that no stream waits long for the host
                for stream, step in zip(streams, steps, strict=True):
                    if step:
                        torch.cuda.set_stream(stream)
                        step(arena)
        finally:  # also after an error, since the arena is about to be freed
            torch.cuda.set_stream(home)
            for stream in streams:
                home.wait_stream(stream)


@cache
def _side_stream(device: int, home: int, number: int) -> torch.cuda.Stream:
    """Each stream has its own: one that a caller captures takes its side streams with it until the capture ends."""
    return driver.new_stream(device) if driver.is_available() else torch.cuda.Stream(device)


class Launcher:
    """Prepares one list of launches for each arena that it meets. It serves one queue, on the current device."""

    def __init__(self, launches: Sequence[tuple[Stream, Launch]], captured: bool = False) -> None:
        self._launches, self.captured = launches, captured
        self._prepared: dict[tuple[int, Hashable], _Step] = {}

    def prepare(self, arena: Tensor, variant: Hashable) -> _Step:
        """Compiles all kernels, and launches none. For one arena and `variant`, their calls must always be the same."""
        key = arena.data_ptr(), variant
        steps = self._prepared.pop(key) if key in self._prepared else self._build(arena, variant)
        self._prepared[key] = steps
        if len(self._prepared) > _MOST_ARENAS:
            del self._prepared[next(iter(self._prepared))]
        return steps

    def run_one_by_one(self, arena: Tensor) -> None:
        """On the current stream alone, as Triton's interpreter needs."""
        with _interpreter:
            for _, launch in sorted(self._launches, key=lambda entry: entry[0] == LAST):
                launch(arena).run()

    def _build(self, arena: Tensor, variant: Hashable) -> _Step:
        calls = [launch(arena) for _, launch in self._launches]
        if arena.is_cuda and not self.captured:
            _record_stream(calls, arena)
            if all(variant != known for _, known in self._prepared):
                compile_side_by_side(calls)
        if arena.is_cuda and not torch.version.hip:
            try:
                return self._through_driver(calls)
            except DriverError as error:
                warnings.warn(f"dmuon_fx uses no CUDA graph, which slows small steps: {error}.", stacklevel=1)
        for call in calls:
            if not isinstance(call, HostCall):
                call.compile()
        steps = ((stream, partial(_run, launch)) for stream, launch in self._launches)
        return _Steps(*_by_stream(steps)) if arena.is_cuda else self.run_one_by_one

    def _through_driver(self, calls: Sequence[Call]) -> _Steps:
        if not driver.is_available():
            raise DriverError("the package cuda-bindings is not installed")
        items: list[tuple[Stream, Kernel | _Step]] = []
        for (stream, launch), call in zip(self._launches, calls, strict=True):
            if isinstance(call, HostCall):
                items.append((stream, partial(_run, launch)))
            elif all(call.grid):
                kernel = call.bind()
                kernel.priority = -stream.urgent
                items.append((stream, _step_of(kernel) if self.captured else kernel))
        branches, last = _by_stream(items)
        kernels = [_leading_kernels(branch) for branch in branches]
        if branches and kernels == branches:  # then one graph can fork and join
            joined = _leading_kernels(last)
            return _Steps([], [_step_of(Graph(kernels, joined)), *_with_graphs(last[len(joined) :])])
        return _Steps([_with_graphs(branch) for branch in branches], _with_graphs(last))


def _by_stream[T](items: Iterable[tuple[Stream, T]]) -> tuple[list[list[T]], list[T]]:
    """The side streams' items, and the last ones. A lone side stream would run beside nothing, so it joins those."""
    branches: dict[int, list[T]] = {}
    for stream, item in items:
        branches.setdefault(stream.number, []).append(item)
    last = branches.pop(LAST.number, [])
    return ([], branches.popitem()[1] + last) if len(branches) == 1 else (list(branches.values()), last)


def _leading_kernels(items: Sequence[Kernel | _Step]) -> list[Kernel]:
    return cast(list[Kernel], list(takewhile(lambda item: isinstance(item, Kernel), items)))


def _with_graphs(items: Sequence[Kernel | _Step]) -> list[_Step]:
    """Each run of kernels becomes one graph."""
    steps: list[_Step] = []
    while items:
        kernels = _leading_kernels(items)
        steps.append(_step_of(Graph([], kernels)) if kernels else cast(_Step, items[0]))
        items = items[len(kernels) or 1 :]
    return steps


def _step_of(work: Kernel | Graph) -> _Step:
    return lambda arena: work.launch()


def _run(launch: Launch, arena: Tensor) -> None:
    launch(arena).run()


def _record_stream(calls: Iterable[Call], arena: Tensor) -> None:
    """A launch's own tables may come from another stream, which must not reuse them while this one reads them."""
    stream, scratch = torch.cuda.current_stream(arena.device), arena.untyped_storage().data_ptr()
    for call in calls:
        for x in () if isinstance(call, HostCall) else call.arguments:
            if isinstance(x, Tensor) and x.is_cuda and x.untyped_storage().data_ptr() != scratch:
                x.record_stream(stream)
