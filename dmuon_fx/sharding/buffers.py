"""What lies where in a round's buffers, worked out from metadata alone, and only for this rank.

A round has two buffers. The shard buffer holds this rank's shards, in the order of their owners. An all-to-all takes
them to the owner buffer, where results overwrite them, and a second one brings those back to where the shards were.
If replicas share the round's work, each does this for its own window of the shard buffer, and they gather the rest.
Sizes and offsets count elements of the wire's dtype. An offset points at the values, past any header.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..plan.layout import Layout, RankGroup
from ..plan.matrices import Block
from .owners import Assignment, layout_of

ALIGNMENT = 8
HEADER = 8
"""The elements before a shard that is sent in 16 bits. They start with a float32: true value = fp16 × that scale."""

# Windows that would grow by less than this factor are padded to one size, so that one all-gather serves them all.
_MOST_PADDING = 1.125


class Shard(NamedTuple):
    """This rank's part of a block: `local.flatten()[start : start + numel]`, at `offset` in the shard buffer."""

    leaf: int
    start: int
    numel: int
    offset: int


class Box(NamedTuple):
    """One rank's part of `leaf[block.start : block.stop]`, at `offset` in the owner buffer."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    offset: int


class Owned(NamedTuple):
    leaf: int
    block: Block
    boxes: tuple[Box, ...]


class Hop(NamedTuple):
    """An all-to-all along one axis of the shard group, on the way to the owners."""

    handle: Any
    me: int
    gives: list[int]
    gets: list[int]
    segments: np.ndarray
    """The sizes in what it gets, by sender and then by the other axes. The next hop needs them transposed."""


@dataclass(frozen=True, eq=False)
class Round:
    dtype: torch.dtype
    device: torch.device
    sent: tuple[Shard, ...]
    """The shards that go to an owner in this rank's replica."""
    owned: tuple[Owned, ...]
    returned: tuple[Shard, ...]
    """The same, and those whose results come from other replicas."""
    completes: tuple[int, ...]
    """The leaves that have no block in a later round, whether or not this rank holds any of them."""
    hops: tuple[Hop, ...]
    """Empty if every block lies whole on its owner. The window is then the owner buffer too."""
    replica_group: RankGroup
    """The ranks that gather the round's results; only this one if each replica computes them."""
    windows: list[int]
    """The size of each of those ranks' part of the shard buffer."""
    window: slice
    """What this rank's all-to-alls use of its own part."""

    @property
    def scaled(self) -> bool:
        """Whether shards have headers. Results ignore them."""
        return self.dtype == torch.float16


def extents(held: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """The room that shards of these sizes take in a buffer."""
    return np.where(held, _header(dtype) + held + -held % ALIGNMENT, 0)


def _header(dtype: torch.dtype) -> int:
    return HEADER if dtype == torch.float16 else 0


def make_round(assignments: Sequence[Assignment], dtype: torch.dtype, completes: tuple[int, ...]) -> Round:
    """The assignments must all be shared among replicas, or none."""
    first = assignments[0]
    layout = layout_of(first.fusion)
    group = layout.shard_group
    replicas = layout.replica_group.along(()) if first.replica is None else layout.replica_group
    by_replica: list[list[Assignment]] = [[] for _ in replicas.ranks]
    for assignment in sorted(assignments, key=lambda x: x.owner):
        by_replica[assignment.replica or 0].append(assignment)

    used = [sum(int(extents(x.held[group.me], dtype)) for x in own) for own in by_replica]
    windows = [max(used)] * len(used) if max(used) * len(used) <= _MOST_PADDING * sum(used) else used
    starts = np.cumsum([0, *windows]).tolist()
    shards = [_shards(own, start, dtype) for own, start in zip(by_replica, starts, strict=False)]
    ours = by_replica[replicas.me]
    route, places = _narrowest(ours, layout)
    return Round(
        dtype=dtype,
        device=first.fusion.leaf.device,
        sent=shards[replicas.me],
        owned=_owned([x for x in ours if x.owner == group.me], route, places, dtype),
        returned=tuple(shard for own in shards for shard in own),
        completes=completes,
        hops=_hops(ours, route, places, dtype),
        replica_group=replicas,
        windows=windows,
        window=slice(starts[replicas.me], starts[replicas.me] + used[replicas.me]),
    )


def _shards(assignments: Sequence[Assignment], offset: int, dtype: torch.dtype) -> tuple[Shard, ...]:
    shards = []
    for fusion, block, held, *_ in assignments:
        layout = layout_of(fusion)
        if numel := int(held[layout.shard_group.me]):
            start, stop = layout.local_rows(block.start, block.stop)
            shards.append(Shard(fusion.leaf.index, start * (numel // (stop - start)), numel, offset + _header(dtype)))
            offset += int(extents(held[layout.shard_group.me], dtype))
    return tuple(shards)


def _narrowest(assignments: Sequence[Assignment], layout: Layout) -> tuple[RankGroup, np.ndarray]:
    """The part of the shard group in which this rank's shards move, and its ranks' places in the whole."""
    group, moves = layout.shard_group, set[int]()
    for assignment in assignments if len(group) > 1 else ():
        ends = np.unravel_index([assignment.owner, *assignment.held.nonzero()[0]], group.sizes)
        moves.update(axis for axis, at in enumerate(ends) if at.min() < at.max())
    if len(moves) > 1 and layout.shards_meet_directly:
        return layout.group, np.arange(len(group))
    return group.along(sorted(moves)), group.places_along(sorted(moves))


def _owned(mine: Sequence[Assignment], group: RankGroup, places: np.ndarray, dtype: torch.dtype) -> tuple[Owned, ...]:
    """The owner buffer is ordered by sender, with the last hop's axis outermost, and then as the assignments are."""
    if not mine:
        return ()
    senders = places.reshape(group.sizes).transpose(_order(group, len(group.sizes) - 1)).ravel()
    sizes = np.array([extents(x.held, dtype) for x in mine]).T
    offsets = np.zeros_like(sizes)
    offsets[senders] = sizes[senders].cumsum().reshape(len(senders), -1) - sizes[senders] + _header(dtype)
    owned = []
    for (fusion, block, held, *_), starts in zip(mine, offsets.T, strict=True):
        corners, shapes = (array[held > 0].tolist() for array in layout_of(fusion).boxes_in(block.start, block.stop))
        boxes = tuple(map(Box, map(tuple, corners), map(tuple, shapes), starts[held > 0].tolist()))
        owned.append(Owned(fusion.leaf.index, block, boxes))
    return tuple(owned)


def _hops(
    assignments: Sequence[Assignment], group: RankGroup, places: np.ndarray, dtype: torch.dtype
) -> tuple[Hop, ...]:
    """Hop `k` takes each shard to the rank that has its owner's coordinate on axis `k`."""
    here: Any = group.coordinates
    axes = len(here)
    if not axes:
        return ()
    # What this rank has after `k` hops: by the sender's coordinates on axes before `k`, and the owner's on the rest.
    has = np.zeros((axes + 1, *group.sizes), dtype=np.int64)
    members = {place: i for i, place in enumerate(places.tolist())}
    for assignment in (x for x in assignments if x.owner in members):
        owner = np.unravel_index(members[assignment.owner], group.sizes)
        sizes = extents(assignment.held[places], dtype).reshape(group.sizes)
        for k in range(axes + 1):
            if owner[:k] == here[:k]:
                has[k][(..., *owner[k:])] += sizes[(..., *here[k:])]
    hops = []
    for k, handle in enumerate(group.handles):
        shape = (group.sizes[k], len(group) // group.sizes[k])
        before, after = (has[i].transpose(_order(group, k)).reshape(shape) for i in (k, k + 1))
        hops.append(Hop(handle, here[k], before.sum(1).tolist(), after.sum(1).tolist(), after))
    return tuple(hops)


def _order(group: RankGroup, hop: int) -> list[int]:
    """The order of the group's axes in the buffers of this hop, outermost first."""
    return np.roll(np.arange(len(group.sizes)), -hop).tolist()
