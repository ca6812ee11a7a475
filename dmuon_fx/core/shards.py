"""A sharded call's edges: from DTensors to local tensors and back, and the sum that all ranks share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..sharding.dtensor import pending_sum, place_like, placed_alike, spec_of, sum_partials_, unwrap, with_dtype
from .plan import Plan


class Shards:
    """Made once for each kind of call, from tensors in the order of the plan's leaves and slots."""

    def __init__(self, plan: Plan, grads: Sequence[Any], params: Sequence[Any], state: Sequence[Any]) -> None:
        self.plan = plan
        self.params = [spec_of(param) for param in params]
        self.updates = [with_dtype(self.params[leaf.index], leaf.work_dtype) for leaf in plan.leaves]
        self.state = [spec_of(value) for value in state]
        self.missing = [leaf for leaf in plan.active if grads[leaf.index] is None]
        """The leaves that have no gradient here but may have one on another rank."""

        self._misplaced: list[int] = []
        self._divisors: dict[int, int] = {}
        self._partial_axes = [0] * len(grads)
        for i, (grad, spec) in enumerate(zip(grads, self.params, strict=True)):
            if grad is not None and not placed_alike(spec_of(grad), spec):
                pending = pending_sum(spec_of(grad), spec)
                if pending is None:
                    self._misplaced.append(i)
                elif pending[0]:
                    self._partial_axes[i], self._divisors[i] = pending
        self._may_miss_partials = any(x.layout and x.layout.replicas > 1 and self.params[x.index] for x in self.missing)

        if plan.teams:
            ranks = math.prod(map(len, plan.teams))
            weights = [(leaf.layout.shards if leaf.layout else 1) / ranks for leaf in plan.leaves]
            rows = [weights, [grad is not None for grad in grads], self._partial_axes]
            table = torch.tensor(rows, dtype=torch.float64, device=plan.device)
            self._weights, self._flags = table[0], table[1:]

    def local_grads(self, grads: list[Any]) -> list[Any]:
        """A missing gradient becomes zeros, and a partial one a copy, which `agree` sums in place."""
        for i in self._misplaced:
            grads[i] = place_like(grads[i], self.params[i])
        grads = unwrap(grads)
        for i, divisor in self._divisors.items():
            grads[i] = grads[i].to(self.plan.leaves[i].work_dtype).contiguous() / divisor
        for leaf in self.missing:
            grads[leaf.index] = torch.zeros(leaf.local_shape, dtype=leaf.work_dtype, device=leaf.device)
        return grads

    def agree(self, grads: list[Any], measure: Callable[[], Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
        """The step's one small all-reduce: global squared norms and, if any is missing here, who has a gradient.

        It also tells a rank without a gradient whether the others hold a `Partial` one, whose sum it must join.
        """
        local = measure() * self._weights if measure and not self._divisors else torch.zeros_like(self._weights)
        squares, holders, axes = self._sum(torch.cat([local[None], self._flags]))
        partial_axes = self._partial_axes
        if self._may_miss_partials:
            partial_axes = (axes / holders.clamp_min(1)).long().tolist()
        if any(partial_axes):
            sum_partials_(grads, self.params, partial_axes)
            squares = self.total(measure()) if measure else squares
        return squares if measure else None, holders > 0 if self.missing else None

    def total(self, squares: Tensor) -> Tensor:
        """Each leaf's sum over its shards, with replicas counted once."""
        return self._sum(squares * self._weights)

    def _sum(self, values: Tensor) -> Tensor:
        for team in self.plan.teams:
            team.sum_(values)
        return values
