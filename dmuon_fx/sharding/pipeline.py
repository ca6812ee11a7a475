"""Sums over leaves, votes to skip and pattern checks that span a pipeline's stages.

Each stage plans alone, so `init` and `explain` never communicate. At the first step, and whenever a stage's plan
changes, the stages tell each other what they hold. From that each works out the same list of all-reduces.
"""

from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..plan.layout import RankGroup
from ..plan.plan import Plan, Reduce
from ..plan.stages import SKIP, Marker
from .agreement import Peers, digest
from .group import all_reduce_

_VOTES = "the votes to skip"

_last_steps: WeakKeyDictionary[Any, list[tuple[object, frozenset[str]]]] = WeakKeyDictionary()
"""By process group, the sums over leaves and the paths of the last two steps."""


@dataclass(frozen=True, kw_only=True)
class Pipelined(Marker):
    """Anywhere in a chain, says that each rank of a group holds other stages of the model."""

    partial_tree: ClassVar[bool] = True
    group: RankGroup


@dataclass(frozen=True, kw_only=True)
class Independent(Marker):
    """Anywhere in a chain, says that ranks outside the tree's meshes have no part in its norms and skips."""


class Joined(NamedTuple):
    """A reduction's entries over all stages."""

    names: tuple[str, ...]
    own: Tensor
    """The places of this stage's entries."""
    leads: Tensor
    """For each of this stage's entries, whether no earlier stage has it."""


class _AllReduce(NamedTuple):
    key: str
    shape: tuple[int, int]


class Pipeline:
    def __init__(self, peers: Peers, plan: Plan) -> None:
        (self._group,), self._peers, self._plan = peers.groups, peers, plan
        self._reductions = [x for read in plan.reads for x in read.reductions]
        # An Optimizer copies stages, so their positions differ between pipeline stages, and only names do not.
        seen: Counter[str] = Counter()
        self._keys: dict[int, str] = {}
        for position, stage in enumerate(plan.stages):
            seen[stage.name] += 1
            self._keys[position] = stage.name + f" ({seen[stage.name]})" * (seen[stage.name] > 1)
        voters = [x.position for x in self._reductions if SKIP in x.stage.coefficients]
        self.last_voter = voters[-1] if voters else None
        """The position of the reduction after which this stage calls `vote`."""
        self._by_leaf = any(x.stage.over == "leaf" and x.stage.segments is None for x in self._reductions)
        self._summed = {x.stage.name for x in self._reductions if x.stage.over == "leaf"}
        self._paths = frozenset(leaf.path for leaf in plan.leaves)
        self._absent: Collection[str] = ()
        self._meeting = -1
        self._sequence: list[_AllReduce] = []
        self._joined: dict[str, Joined] = {}
        self._left: deque[_AllReduce] = deque()

    def check_one_tree(self) -> None:
        """Raises if steps alternate between two trees with one chain, as with an optimizer for each stage of a rank."""
        steps = [*_last_steps.get(handle := self._group.handles[0], ()), (self._summed, self._paths)]
        _last_steps[handle] = steps[-2:]
        summed, paths = steps[0]
        alternates = len(steps) == 3 and steps[2] == steps[0] and paths.isdisjoint(steps[1][1])
        if alternates and summed and steps[1][0] == summed:
            raise ValueError(
                f"this rank steps leaves such as {min(paths)!r} and {min(steps[1][1])!r} in separate calls, so each "
                "call's norms and skips miss the other's. Put all of a rank's pipeline stages in one tree, or one "
                "Optimizer. If these are two models, give each its own process group."
            )

    def begin(self, absent: Collection[str], may_fail: bool, can_wait: bool) -> bool:
        """Opens a step in which these leaves have no gradient. Returns whether any stage `may_fail` in it."""
        if self._by_leaf and absent != self._absent:
            self._absent, self._meeting = absent, -1
        if can_wait:
            (least, greatest), (_, any_may_fail), _ = self._peers.poll([self._meeting, may_fail])
            may_fail = bool(any_may_fail)
            if least != greatest or least < 0:
                self._meet()
        self._left = deque(self._sequence)
        return may_fail

    def join(self, position: int, added: Sequence[Tensor], shared: Sequence[Tensor]) -> tuple[Joined, Sequence[Tensor]]:
        """From vectors over this stage's entries to vectors over all. `shared` ones are equal for one label."""
        joined = self._joined[key := self._keys[position]]
        rows = torch.stack([*(x.double() for x in added), *(x.double().where(joined.leads, 0.0) for x in shared)])
        return joined, self._all_reduce(key, rows, joined.own).unbind()

    def vote(self, skip: Tensor) -> Tensor:
        """Whether any stage votes to skip the step."""
        return self._all_reduce(_VOTES, skip.view(1, 1)).view(()) > 0

    def finish(self) -> None:
        while self._left:
            self._all_reduce(self._left[0].key, None)

    def _all_reduce(self, key: str, values: Tensor | None, places: Tensor | None = None) -> Tensor:
        """This stage adds zeros to any that come before it, for which it has no leaves."""
        while True:
            due, shape = self._left.popleft()
            rows = torch.zeros(shape, dtype=torch.float64, device=self._plan.device)
            if due == key and values is not None:
                rows[:, slice(None) if places is None else places] = values.to(rows.dtype)
            all_reduce_(self._group, rows)
            if due == key:
                return rows

    def _meet(self) -> None:
        self._meeting = -1
        own = {"sums": list(self._sums()), "patterns": [[x[1], error] for x, error in self._plan.patterns.items()]}
        by_rank = self._peers.gather(own)
        stages = [by_rank[rank] for rank in self._group.ranks]
        _check_patterns([pair for stage in stages for pair in stage["patterns"]])
        self._sequence, self._joined = [], {}
        for key in _common_order([[key for key, *_ in stage["sums"]] for stage in stages]):
            entries = {i: x[1:] for i, stage in enumerate(stages) for x in stage["sums"] if x[0] == key}
            if key != _VOTES:
                self._add(key, entries)
            elif len(entries) == len(stages):
                self._sequence.append(_AllReduce(key, (1, 1)))
            else:
                raise ValueError("only some pipeline stages can skip a step. Put fx.skip_nonfinite() in all chains.")
        self._meeting = digest(stages)

    def _sums(self) -> list[list[Any]]:
        """In this stage's order: each all-reduce's key, its rows, whether its entries are labels, and their names."""
        sums: list[list[Any]] = []
        for reduce in self._reductions:
            if reduce.stage.over == "leaf" and (names := self._names(reduce)):
                rows = len(reduce.rows) + 1 + len(reduce.stage.state)  # the terms, the sizes and the state
                sums.append([self._keys[reduce.position], rows, reduce.stage.segments is not None, names])
            sums += [[_VOTES]] * (reduce.position == self.last_voter)
        return sums

    def _names(self, reduce: Reduce) -> list[str]:
        (family,) = reduce.families
        return [name for name in family.names if reduce.stage.segments is not None or name not in self._absent]

    def _add(self, key: str, by_stage: dict[int, list[Any]]) -> None:
        if len({(rows, by_label) for rows, by_label, _ in by_stage.values()}) > 1:
            raise ValueError(f"{key} is a different transform on different pipeline stages. Give all the same chain.")
        # Stages share labels, but their leaves are distinct even if their paths are not.
        entries = {
            i: [(None if by_label else i, name) for name in names] for i, (_, by_label, names) in by_stage.items()
        }
        leader = {entry: i for i, own in reversed(entries.items()) for entry in own}
        places = {entry: place for place, entry in enumerate(dict.fromkeys(x for own in entries.values() for x in own))}
        self._sequence.append(_AllReduce(key, (next(iter(by_stage.values()))[0], len(places))))
        if own := entries.get(self._group.me):
            tables = [places[x] for x in own], [leader[x] == self._group.me for x in own]
            names = tuple(name for _, name in places)
            self._joined[key] = Joined(names, *(torch.tensor(x, device=self._plan.device) for x in tables))


def _check_patterns(errors: Sequence[Sequence[Any]]) -> None:
    matched = {pattern for pattern, error in errors if error is None}
    for error in (error for pattern, error in errors if pattern not in matched):
        raise ValueError(f"on no pipeline stage does this match: {error}")


def _common_order(orders: Sequence[Sequence[str]]) -> list[str]:
    """One that keeps each of these."""
    sorter: TopologicalSorter[str] = TopologicalSorter({key: () for order in orders for key in order})
    for first, second in (pair for order in orders for pair in pairwise(order)):
        sorter.add(second, first)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        raise ValueError(
            f"pipeline stages need the sums of {' and '.join(dict.fromkeys(error.args[1]))} in different orders. "
            "Give all the same chain, with whatever may skip a step at its start."
        ) from None
