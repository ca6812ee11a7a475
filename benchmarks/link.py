"""A simulated link: rank 0 runs alone on one GPU, and each collective becomes a kernel that behaves as NCCL's does.

The kernel holds some multiprocessors, writes what the collective would receive, and lasts a latency plus this rank's
bytes over the link's rate. No rank waits for another and nothing is congested, so its times are a floor.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

_WORDS = 8192  # of 8 bytes, which a block has in flight


@triton.jit(do_not_specialize=["count", "nanoseconds"])
def _transfer(copies, count, nanoseconds, WORDS: tl.constexpr):  # noqa: ANN001, ANN202
    end = globaltimer() + nanoseconds
    for i in range(count):
        target = tl.multiple_of(tl.load(copies + 3 * i).to(tl.pointer_type(tl.int64)), 16)
        source = tl.multiple_of(tl.load(copies + 3 * i + 1).to(tl.pointer_type(tl.int64)), 16)
        words = tl.multiple_of(tl.load(copies + 3 * i + 2), 2)
        for start in range(tl.program_id(0) * WORDS, words, tl.num_programs(0) * WORDS):
            offsets = tl.multiple_of(start, WORDS) + tl.arange(0, WORDS)
            tl.store(target + offsets, tl.load(source + offsets, offsets < words), offsets < words)
    while globaltimer() < end:
        pass


@dataclass
class SimulatedLink:
    within_node: float
    between_nodes: float
    node_size: int
    latency: float
    multiprocessors: int
    free: bool = False
    """Collectives take no time, and do nothing."""
    seconds: float = 0.0
    """Of all collectives so far, end to end."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._prepared: dict[object, tuple[Tensor, int, float]] = {}
        self._noise = torch.randn(1 << 24, device="cuda").mul(0.01).half()
        gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
        calls = {"all_to_all_single": self._all_to_all, "all_reduce": self._all_reduce, "broadcast": self._broadcast}
        with mock.patch.multiple(dist, **calls, **{gather: self._all_gather}):
            yield

    def _all_to_all(self, target: Tensor, source: Tensor, gets: list[int], gives: list[int], group: Any) -> None:
        def prepare() -> tuple[list[tuple[int, int, int]], float]:
            # Every rank's part looks like the one that rank 0 keeps.
            like, size = source[: gives[0]] if gives[0] else self._noise, target.itemsize
            parts = zip(accumulate(gets, initial=0), gets, strict=False)
            copies = [copy for at, n in parts for copy in _copies(target.data_ptr() + at * size, n * size, like)]
            return copies, size * max(self._direct(group, gets), self._direct(group, gives))

        self._launch((target.data_ptr(), source.data_ptr(), tuple(gets), tuple(gives)), prepare)

    def _all_gather(self, target: Tensor, source: Tensor, group: Any) -> None:
        others = target.nbytes - source.nbytes
        copies = lambda: _copies(target.data_ptr() + source.nbytes, others, source)  # noqa: E731
        self._launch((target.data_ptr(), others, group), lambda: (copies(), others / self._ring_rate(group)))

    def _broadcast(self, values: Tensor, group: Any, group_src: int) -> None:
        copies = lambda: _copies(values.data_ptr(), values.nbytes * (group_src != 0), self._noise)  # noqa: E731
        key = values.data_ptr(), values.nbytes, group, group_src
        self._launch(key, lambda: (copies(), values.nbytes / self._ring_rate(group)))

    def _all_reduce(self, values: Tensor, op: Any = None, group: Any = None) -> None:
        moved = 2 * values.nbytes * (1 - 1 / len(_ranks(group)))
        self._launch((moved, group), lambda: ([], moved / self._ring_rate(group)))

    def _direct(self, group: Any, sizes: Sequence[int]) -> float:
        """Seconds for these bytes to or from each rank of the group. The two kinds of link work side by side."""
        near = sum(size for rank, size in zip(_ranks(group), sizes, strict=True) if 0 < rank < self.node_size)
        return max(near / self.within_node, (sum(sizes[1:]) - near) / self.between_nodes)

    def _ring_rate(self, group: Any) -> float:
        """Rings leave a node over the links of all their members there."""
        near = sum(rank < self.node_size for rank in _ranks(group))
        return self.within_node if near == len(_ranks(group)) else min(self.within_node, near * self.between_nodes)

    def _launch(self, key: object, prepare: Any) -> None:
        if key not in self._prepared:
            copies, seconds = prepare()
            self._prepared[key] = (
                torch.tensor(copies or [(0, 0, 0)], device="cuda"),
                len(copies),
                self.latency + seconds,
            )
        copies, count, seconds = self._prepared[key]
        self.seconds += seconds
        if not self.free:
            _transfer[(self.multiprocessors,)](copies, count, int(1e9 * seconds), _WORDS, num_warps=32)


def _copies(target: int, size: int, source: Tensor) -> list[tuple[int, int, int]]:
    """That fill `size` bytes at `target` with `source`, over and over."""
    starts = range(0, size, source.nbytes)
    return [(target + at, source.data_ptr(), min(source.nbytes, size - at) // 16 * 2) for at in starts]


@cache
def _ranks(group: Any) -> list[int]:
    return dist.get_process_group_ranks(group)
