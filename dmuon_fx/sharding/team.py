"""Sets of ranks, and the collectives that a step needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Team:
    """Ranks that issue collectives together."""

    ranks: tuple[int, ...]
    """Global ranks. Arrays over a team are in this order."""
    me: int
    """This rank's place in `ranks`."""
    group: Any
    """Their process group, or None if the user's meshes have none for them."""

    def __len__(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: object) -> "Team":
        return self  # a process group cannot be copied

    def sum_(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self._group())

    def max_(self, values: Tensor) -> None:
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self._group())

    def start_sum_(self, values: Tensor) -> Any:
        return dist.all_reduce(values, group=self._group(), async_op=True)

    def all_to_all(self, target: Tensor, source: Tensor, gets: Sequence[int], gives: Sequence[int]) -> Any:
        """Starts the collective. Both tensors must outlive the result's `wait()`."""
        return dist.all_to_all_single(target, source, gets, gives, group=self._group(), async_op=True)

    def _group(self) -> Any:
        return self.group or _new_group(self.ranks, world())


def world() -> Any:
    return dist.group.WORLD


def team_of_group(group: Any = None) -> Team:
    """None is the default group."""
    if not dist.is_initialized():
        raise RuntimeError("there is no process group yet. Call torch.distributed.init_process_group() first.")
    group = world() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{group!r} is not a process group that holds this rank. Pass one, such as mesh.get_group().")
    return Team(tuple(dist.get_process_group_ranks(group)), dist.get_rank(group), group)


def team_of_mesh(mesh: Any) -> Team:
    if max(mesh.shape) == mesh.size():
        return team_of_group(mesh.get_group(mesh.shape.index(mesh.size())))
    if mesh.size() == dist.get_world_size():
        return team_of_group()
    ranks = sorted(mesh.mesh.flatten().tolist())
    return Team(tuple(ranks), ranks.index(dist.get_rank()), None)


def covering(teams: Iterable[Team]) -> tuple[Team, ...]:
    """The teams that lie in no other. A sum over each in turn reaches every rank that they connect."""
    members: dict[frozenset[int], Team] = {}
    for team in dict.fromkeys(teams):
        members.setdefault(frozenset(team.ranks), team)
    return tuple(team for ranks, team in members.items() if not any(ranks < other for other in members))


@cache
def _new_group(ranks: tuple[int, ...], parent: Any) -> Any:
    # Only these ranks take part: other pipeline stages hold other parameters, and may never get here.
    return dist.new_group(list(ranks), use_local_synchronization=True)
