"""Sets of ranks, and the collectives that a step needs.

No process group is ever made here: every rank of the job would have to take part, and other pipeline stages never get
here. A collective over several dimensions of a mesh runs over each dimension's own group in turn. All collectives are
synchronous, so they are ordered on the current stream, and two communicators are never in flight together.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..plan.layout import RankGroup


def world() -> Any:
    return dist.group.WORLD


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def group_of(group: Any = None) -> RankGroup:
    """None is the default group."""
    if not dist.is_initialized():
        raise RuntimeError("there is no process group yet. Call torch.distributed.init_process_group() first.")
    group = world() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{group!r} is not a process group that holds this rank. Pass one, such as mesh.get_group().")
    ranks = tuple(dist.get_process_group_ranks(group))
    return RankGroup(ranks, dist.get_rank(group), (len(ranks),), (group,)) if len(ranks) > 1 else RankGroup(ranks, 0)


def group_of_mesh(mesh: Any, axes: Iterable[int] | None = None) -> RankGroup:
    """The ranks that differ from this one only along these dimensions of the mesh, by default all."""
    if axes is None and max(mesh.shape) < mesh.size() == dist.get_world_size():
        return group_of()
    axes = [axis for axis in (range(mesh.ndim) if axes is None else axes) if mesh.size(axis) > 1]
    ranks, here, me = np.array(mesh.mesh.tolist()), mesh.get_coordinate(), dist.get_rank()
    for axis in axes:
        if len(np.unique(np.moveaxis(ranks.argsort(axis), axis, -1).reshape(-1, mesh.size(axis)), axis=0)) > 1:
            raise ValueError(f"the ranks of {mesh} are in a different order in each row. Use init_device_mesh().")
    grid = ranks[tuple(slice(None) if axis in axes else here[axis] for axis in range(mesh.ndim))]
    handles = tuple(map(mesh.get_group, axes))
    for i, (axis, handle) in enumerate(zip(axes, handles, strict=True)):  # a process group has its own order of ranks
        line = ranks[(*here[:axis], slice(None), *here[axis + 1 :])].tolist()
        grid = grid.take([line.index(rank) for rank in dist.get_process_group_ranks(handle)], i)
    members = tuple(grid.flatten().tolist())
    return RankGroup(members, members.index(me), grid.shape, handles)


def covering(groups: Iterable[RankGroup]) -> tuple[RankGroup, ...]:
    """The groups that lie in no other. A sum over each in turn reaches every rank that they connect.

    Their order, and the choice between two with the same ranks, do not depend on the order in which they are given.
    """

    def order(group: RankGroup) -> tuple[object, ...]:
        return max(group.ranks) - min(group.ranks), group.sizes, [rank - min(group.ranks) for rank in group.ranks]

    members: dict[frozenset[int], RankGroup] = {}
    for group in sorted((group for group in set(groups) if len(group) > 1), key=order):
        first = members.setdefault(ranks := frozenset(group.ranks), group)
        if order(first) == order(group):
            # Only the ranks along one axis know the same names, so each axis is decided by itself.
            pairs = zip(first.handles, group.handles, strict=True)
            members[ranks] = replace(first, handles=tuple(min(pair, key=lambda x: x.group_name) for pair in pairs))
    return tuple(group for ranks, group in members.items() if not any(ranks < other for other in members))


def all_reduce_(group: RankGroup, values: Tensor) -> None:
    for handle in reversed(group.handles):  # replicas are outermost, and ending with them gives them the same bits
        dist.all_reduce(values, group=handle)


def all_reduce_max_(group: RankGroup, values: Tensor) -> None:
    for handle in reversed(group.handles):
        dist.all_reduce(values, dist.ReduceOp.MAX, group=handle)


def all_to_all(handle: Any, target: Tensor, source: Tensor, gets: list[int], gives: list[int]) -> None:
    dist.all_to_all_single(target, source, gets, gives, group=handle)


def all_gather_(group: RankGroup, buffer: Tensor, sizes: Sequence[int]) -> None:
    """Fills a buffer that has a part of this size for each rank, and in which each rank has written its own."""
    for handle, start, parts, mine in gather_steps(group, sizes):
        whole = buffer[start : start + sum(parts)]
        if len(set(parts)) == 1:
            _all_gather(whole, whole[mine * parts[0] : (mine + 1) * parts[0]], handle)
            continue
        for source, part in enumerate(whole.split_with_sizes(parts)):  # an all-gather takes only equal parts
            if len(part):
                dist.broadcast(part, group=handle, group_src=source)


def gather_steps(group: RankGroup, sizes: Sequence[int]) -> list[tuple[Any, int, list[int], int]]:
    """Along each axis with anything to gather: its process group, where its parts start, their sizes, and our own."""
    steps, starts, span = [], list(accumulate(sizes, initial=0)), 1
    for handle, length, mine in reversed(list(zip(group.handles, group.sizes, group.coordinates, strict=True))):
        first = group.me - group.me % (span * length)
        parts = [starts[first + (i + 1) * span] - starts[first + i * span] for i in range(length)]
        if any(parts):
            steps.append((handle, starts[first], parts, mine))
        span *= length
    return steps


def _all_gather(target: Tensor, source: Tensor, handle: Any) -> None:
    # torch 2.13 renamed it, and warns about the old name.
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(target, source, group=handle)


def gather_json(groups: Sequence[RankGroup], value: Any, device: torch.device) -> dict[int, Any]:
    """Every rank's value, by global rank, over all that these groups connect. It waits for the device."""
    found = {dist.get_rank(): value}
    for group in groups:
        text = json.dumps(list(found.items())).encode()
        all_reduce_max_(group, longest := torch.tensor(len(text), device=device))
        size = int(longest)
        buffer = torch.frombuffer(bytearray(text.ljust(size)), dtype=torch.uint8).to(device).repeat(len(group))
        all_gather_(group, buffer, [size] * len(group))
        found = dict(pair for row in buffer.view(-1, size).cpu().numpy() for pair in json.loads(row.tobytes()))
    return dict(sorted(found.items()))
