"""How ranks find out that they disagree, or that one has failed, before any enters a collective that depends on it.

A step opens with a poll: an all-reduce whose size depends on nothing, and whose result the host reads. Ranks send
hashes in it, and gather what lies behind a hash only if theirs differ.
"""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..plan.hyper import Scalar
from ..plan.layout import RankGroup
from ..plan.matrices import MatrixView
from ..plan.plan import Plan
from ..polar import Schedule
from .group import all_reduce_max_, gather_json
from .owners import Exchange
from .state import Owners

_POLL_WORDS = 7  # beside the flag of failure; the last is the one on the device
_ERRORS = {kind.__name__: kind for kind in (ValueError, TypeError)}


@dataclass(frozen=True)
class Peers:
    """The ranks that these groups connect, and the device of the tensors that they send."""

    groups: tuple[RankGroup, ...]
    device: torch.device

    def poll(self, words: Sequence[int], on_device: Tensor | None = None) -> list[tuple[int, int]]:
        """The least and the greatest of each word, and of one more on the device. Raises if another rank has failed."""
        failed, *ranges = self._ranges([0, *words], on_device)
        if failed[1]:
            rank, (kind, message) = next(pair for pair in self.gather(None).items() if pair[1])
            raise _ERRORS.get(kind, RuntimeError)(
                message if message.startswith("on rank") else f"on rank {rank}: {message}"
            )
        return [*ranges[: len(words)], ranges[-1]]

    def fail(self, error: Exception) -> None:
        """Takes the place of a poll, and makes the other ranks raise from theirs."""
        if self.groups:
            self._ranges([1], None)
            self.gather([type(error).__name__, str(error)])

    def gather(self, value: Any) -> dict[int, Any]:
        return gather_json(self.groups, value, self.device)

    def _ranges(self, words: list[int], on_device: Tensor | None) -> list[tuple[int, int]]:
        words = words + [0] * (_POLL_WORDS + 1 - len(words))
        if not self.groups:
            return list(zip(words, words, strict=True))
        numbers, on_host, both = self._message
        numbers[:] = words, [~word for word in words]  # the greatest ~x gives the least x
        both.copy_(on_host, non_blocking=True)
        if on_device is not None:
            both[:, -1] ^= on_device
        for group in self.groups:
            all_reduce_max_(group, both)
        greatest, inverted = both.tolist()
        return [(~low, high) for low, high in zip(inverted, greatest, strict=True)]

    @cached_property
    def _message(self) -> tuple[np.ndarray, Tensor, Tensor]:
        """One memory on the host as an array and a tensor, and its place on the device."""
        numbers = np.zeros((2, _POLL_WORDS + 1), np.int64)
        with torch.inference_mode(False):
            return numbers, (on_host := torch.from_numpy(numbers)), torch.empty_like(on_host, device=self.device)


@contextmanager
def failing_together(peers: Peers) -> Iterator[None]:
    """If the block raises on any rank, it raises on all."""
    try:
        yield
    except Exception as error:
        peers.fail(error)
        raise
    peers.poll([])


def hash_numbers(values: Sequence[Scalar], device: torch.device) -> tuple[int, Tensor | None]:
    """A hash of the values that the host can read at once, and one of those on a device."""
    far = {id(x): x for x in values if isinstance(x, Tensor) and not x.is_cpu}
    on_host = zlib.crc32(array("d", [float(x) for x in values if id(x) not in far]))
    if not far:
        return on_host, None
    bits = torch.stack([x.to(device, torch.float64) for x in far.values()]).view(torch.int64)
    return on_host, bits.cumsum(0).sum()


def digest(value: Any) -> int:
    """The same in every process, unlike `hash`."""
    return zlib.crc32(repr(value).encode())


def check_same(by_rank: Mapping[int, Mapping[str, Any]], fix: str) -> None:
    """Raises for the first key whose value differs between ranks."""
    (first, expected), *others = by_rank.items()
    for rank, found in others:
        for key in [*sorted(expected.keys() ^ found.keys()), *expected]:
            if (here := expected.get(key, "missing")) != (there := found.get(key, "missing")):
                raise ValueError(
                    f"ranks disagree on {key}: it is {here} on rank {first}, but {there} on rank {rank}. {fix}"
                )


def describe_plan(plan: Plan, owners: Owners) -> dict[str, str]:
    """All that decides a step's collectives and their meaning, in words that do not depend on the rank."""
    facts, stages = defaultdict(list), plan.stages
    for phase in plan.phases:
        for fusion in phase.fusions if isinstance(phase, Exchange) else ():
            shapes = sorted({(x.rows, x.cols) for x in fusion.matrix.global_blocks} if fusion.matrix else ())
            facts[fusion.leaf.path].append(f"read as matrices of {shapes}")
    for i, slot in enumerate(plan.slots):
        layout = None if slot.leaf is None else plan.leaves[slot.leaf].layout
        held = f" at {list(map(layout.mesh_ranks.index, owners[i]))} of the mesh" if layout and i in owners else ""
        facts[slot.key[-1]].append(f"with state {'.'.join(slot.key[:-1])}{held}")
    described, active = {}, {leaf.index for leaf in plan.active}
    for leaf, route in zip(plan.leaves, plan.routes, strict=True):
        parts = [f"{tuple(leaf.shape)} {leaf.dtype} on {leaf.device.type}"]
        if leaf.on_host:
            parts.append("offloaded")
        if leaf.layout:
            parts.append(f"cut by the dimensions {leaf.layout.cuts} of a mesh of {leaf.layout.mesh_shape}")
        if leaf.index not in active:
            parts.append("frozen")
        parts.append(f"through {' > '.join(stages[position].name for position in route) or 'no stage'}")
        described[f"leaf {leaf.path!r}"] = ", ".join(parts + facts.pop(leaf.path, []))
    described["the order of the leaves"] = f"{digest([leaf.path for leaf in plan.leaves]):x} (hashed)"
    described |= {f"the state of {label!r}": ", ".join(own) for label, own in facts.items()}
    for position, stage in enumerate(stages):
        options = {x.name: _spelled(getattr(stage, x.name)) for x in fields(stage) if x.compare}
        described[f"stage {position} of the chain"] = str({name: x for name, x in options.items() if x})
    return described


def _spelled(value: Any) -> Any:
    """Without the addresses that a repr may hold."""
    if isinstance(value, Mapping):
        return {str(key): _spelled(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, tuple):
        return list(map(_spelled, value))
    if isinstance(value, int | float | str | torch.dtype | Schedule | MatrixView):
        return str(value)
    return getattr(value, "__qualname__", None)
