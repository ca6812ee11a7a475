"""Sets of ranks, and the collectives that a step needs."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..plan.layout import RankGroup


def world() -> Any:
    return dist.group.WORLD


def group_of(group: Any = None) -> RankGroup:
    """None is the default group."""
    if not dist.is_initialized():
        raise RuntimeError("there is no process group yet. Call torch.distributed.init_process_group() first.")
    group = world() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{group!r} is not a process group that holds this rank. Pass one, such as mesh.get_group().")
    return RankGroup(tuple(dist.get_process_group_ranks(group)), dist.get_rank(group), group)


def group_of_mesh(mesh: Any) -> RankGroup:
    if max(mesh.shape) == mesh.size():
        return group_of(mesh.get_group(mesh.shape.index(mesh.size())))
    if mesh.size() == dist.get_world_size():
        return group_of()
    ranks = sorted(mesh.mesh.flatten().tolist())
    return RankGroup(tuple(ranks), ranks.index(dist.get_rank()), None)


def covering(groups: Iterable[RankGroup]) -> tuple[RankGroup, ...]:
    """The groups that lie in no other. A sum over each in turn reaches every rank that they connect."""
    members: dict[frozenset[int], RankGroup] = {}
    for group in dict.fromkeys(groups):
        members.setdefault(frozenset(group.ranks), group)
    return tuple(group for ranks, group in members.items() if not any(ranks < other for other in members))


@cache
def _new_group(ranks: tuple[int, ...], parent: Any) -> Any:
    # Only these ranks take part: other pipeline stages hold other parameters, and may never get here.
    return dist.new_group(list(ranks), use_local_synchronization=True)


def all_reduce_(group: RankGroup, values: Tensor) -> None:
    dist.all_reduce(values, group=_handle(group))


def all_reduce_max_(group: RankGroup, values: Tensor) -> None:
    dist.all_reduce(values, dist.ReduceOp.MAX, group=_handle(group))


def start_all_reduce_(group: RankGroup, values: Tensor) -> Any:
    return dist.all_reduce(values, group=_handle(group), async_op=True)


def all_to_all(group: RankGroup, target: Tensor, source: Tensor, gets: Sequence[int], gives: Sequence[int]) -> Any:
    """Starts the collective. Both tensors must outlive the result's `wait()`."""
    return dist.all_to_all_single(target, source, gets, gives, group=_handle(group), async_op=True)


def _handle(group: RankGroup) -> Any:
    return group.handle or _new_group(group.ranks, world())
