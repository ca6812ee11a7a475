"""A sharded call's edges: from DTensors to local tensors and back, and the sum that all ranks share."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..cache import LruCache
from ..plan.plan import Plan
from .dtensor import pending_sum, place_like, placed_alike, spec_of, sum_partials_, unwrap, with_dtype
from .group import all_reduce_

# How a gradient arrives: the mesh dimensions that it must be summed over, as bits, or else this.
_MISPLACED = -1

_agreed: WeakKeyDictionary[Plan, list[int | None]] = WeakKeyDictionary()
"""How each leaf's gradient last arrived on any rank, or None if this rank does not know."""


class Shards:
    """Made once for each kind of call, from tensors in the order of the plan's leaves and slots."""

    def __init__(self, plan: Plan, grads: Sequence[Any], params: Sequence[Any], state: Sequence[Any]) -> None:
        self.plan = plan
        self.params = [spec_of(param) for param in params]
        self.updates = [with_dtype(self.params[leaf.index], leaf.work_dtype) for leaf in plan.leaves]
        self.state = [spec_of(value) for value in state]
        self.missing = [leaf for leaf in plan.active if grads[leaf.index] is None]
        """The leaves that have no gradient here but may have one on another rank."""

        self._arrivals: list[int | None] = [0] * len(grads)
        self._divisors: dict[int, int] = {}
        for i, (grad, spec) in enumerate(zip(grads, self.params, strict=True)):
            if grad is not None and not placed_alike(spec_of(grad), spec):
                self._arrivals[i], divisor = pending_sum(spec_of(grad), spec) or (_MISPLACED, None)
                if self._arrivals[i] and divisor:
                    self._divisors[i] = divisor
        for leaf in self.missing:
            self._arrivals[leaf.index] = None if self.params[leaf.index] else 0
        self._misplaced = [i for i, arrival in enumerate(self._arrivals) if arrival == _MISPLACED]

        if plan.groups:
            self._ranks = math.prod(map(len, plan.groups))
            weights = [(leaf.layout.shards if leaf.layout else 1) / self._ranks for leaf in plan.leaves]
            self._weights = self._table(weights)
            self._present = [grad is not None for grad in grads]
            self._known = _agreed.setdefault(plan, [None if spec else 0 for spec in self.params])
            self._ballots: LruCache[Tensor] = LruCache(2)

    def local_grads(self, grads: list[Any]) -> list[Any]:
        """A missing gradient becomes zeros, and a partial one a copy. `agree` sums those and places the misplaced."""
        local = unwrap(grads)
        for i in self._misplaced:
            local[i] = grads[i]
        for i, divisor in self._divisors.items():
            local[i] = local[i].to(self.plan.leaves[i].work_dtype).contiguous() / divisor
        for leaf in self.missing:
            local[leaf.index] = torch.zeros(leaf.local_shape, dtype=leaf.work_dtype, device=leaf.device)
        return local

    def agree(self, grads: list[Any], measure: Callable[[], Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
        """The step's one small all-reduce: global squared norms and, if any is missing here, who has a gradient.

        A rank without a gradient must join the others if they sum theirs. So each also votes on how the gradient
        arrives: as its own did, or else as it did before. Only a rank with news or doubts waits for the count.
        """
        votes = [old if new is None else new for new, old in zip(self._arrivals, self._known, strict=True)]
        local = measure() * self._weights if measure and not any(votes) else torch.zeros_like(self._weights)
        totals = self._sum(torch.cat([local[None], self._ballots.get(votes, lambda: self._ballot(votes))]))
        if votes != self._known or None in votes or _MISPLACED in votes:
            self._known[:] = self._count(totals[1:].tolist())
        squares = totals[0]
        if any(self._known):
            for i in self._misplaced:
                (grads[i],) = unwrap([place_like(grads[i], self.params[i])])
            sum_partials_(grads, self.params, [max(axes or 0, 0) for axes in self._known])
            squares = self.total(measure()) if measure else squares
        return squares if measure else None, totals[1] > 0 if self.missing else None

    def check_missing_everywhere(self, present: Tensor) -> None:
        """Where another rank has a gradient, this one has an update, and needs a tensor to write it over."""
        elsewhere = present.tolist()
        for leaf in (leaf for leaf in self.missing if elsewhere[leaf.index]):
            raise ValueError(
                f"grads leaf {leaf.path!r} is None on this rank but not on all, so update_ has nowhere to write its "
                "update. Pass zeros where there is no gradient, or call tx.update."
            )

    def _ballot(self, votes: list[int | None]) -> Tensor:
        powers = [[0 if vote is None else vote**power for vote in votes] for power in range(3)]
        return self._table([self._present, *powers])

    def _count(self, totals: list[list[float]]) -> list[int | None]:
        # Where nobody has seen a gradient yet, it is taken to need no sum, unless others in the tree do.
        unseen = None if any(totals[-1]) else 0
        known: list[int | None] = []
        for leaf, holders, voters, total, squares in zip(self.plan.leaves, *totals, strict=True):
            known.append(int(total / voters) if voters else unseen)
            if total**2 != voters * squares or (known[-1] == _MISPLACED and 0 < holders < self._ranks):
                raise ValueError(
                    f"grads leaf {leaf.path!r} is None on some ranks or has different placements among them, and they "
                    "are not its parameter's or have changed since the last step. Pass a gradient with the same "
                    "placements on every rank: zeros where there is none."
                )
        return known

    def _table(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self.plan.device)

    def total(self, squares: Tensor) -> Tensor:
        """Each leaf's sum over its shards, with replicas counted once."""
        return self._sum(squares * self._weights)

    def _sum(self, values: Tensor) -> Tensor:
        for group in self.plan.groups:
            all_reduce_(group, values)
        return values
