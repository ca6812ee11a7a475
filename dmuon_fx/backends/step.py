"""One call's tensors, flat and local to this rank, as the engines read and write them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..plan.hyper import Scalar
from ..plan.lines import Lines
from ..plan.plan import Pass, Plan
from ..plan.tree import Leaf
from ..sharding.exchange import ExchangeWorker
from ..sharding.owners import Exchange
from ..sharding.shards import Shards
from .measure import Verdict


def cast(x: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """Under torch.func, even a `to` that does nothing takes time."""
    return x if x.dtype == dtype and not copy else x.to(dtype, copy=copy)


@dataclass
class Step:
    plan: Plan
    in_place: bool
    plain: bool
    """Nothing differentiates, batches or traces this step, so its tensors are ordinary memory."""
    differentiated: bool
    """A derivative may flow through it. A step that is only batched is neither plain nor differentiated."""
    updates: list[Tensor | None]
    """By leaf: first the gradient, then each phase's result."""
    params: list[Tensor] | None
    state: list[Tensor]
    """By slot. A pure step replaces entries; a step in place writes into them."""
    hyper: Sequence[Mapping[str, Scalar]]
    """By stage position, with schedules evaluated."""
    finite: Tensor | None = None
    """0-d bool, in a guarded chain: whether the step counts."""
    known_finite: bool = False
    """`finite` has been read and is true, so torch operations need not gate on it."""
    scales: dict[int, Tensor] = field(default_factory=dict)
    """By stage position: a scale for each segment, or for each line."""
    wrote: bool = False
    """Set before the first write to the caller's tensors."""
    shards: Shards | None = None
    """Set if the call has DTensors, or other ranks take part."""
    live: Tensor | None = None
    """Bool by leaf, on a rank that lacks some gradient: whether any rank has one, and the step counts."""
    targets: Sequence[Tensor | None] | None = None
    """By leaf, the caller's gradients, if a step in place is to leave its updates there and the parameters alone."""
    zeros: dict[tuple[torch.dtype, torch.device], Tensor] = field(default_factory=dict)

    @property
    def applies(self) -> bool:
        """Whether it adds its updates to the parameters."""
        return self.in_place and self.targets is None

    def update_of(self, leaf: Leaf) -> Tensor:
        update = self.updates[leaf.index]
        assert update is not None
        return update

    def store(self, slot: int, value: Tensor, gated: bool = True, leaf: int | None = None) -> None:
        old = self.state[slot]
        value = cast(value, old.dtype)
        if gated:
            value = self.gate(value, old, leaf)
        if self.in_place:
            self.wrote = True
            old.copy_(value)
        else:
            self.state[slot] = value

    def store_all(self, slots: Sequence[int], vectors: Sequence[Tensor]) -> None:
        """An entry of `vectors`, end to end, for each 0-d slot, whether or not the step counts."""
        if not self.plain:
            return self.store_parts(slots, cast(torch.cat(list(vectors)), self.state[slots[0]].dtype).unbind())
        if not self.in_place:
            for slot in slots:
                self.state[slot] = torch.empty_like(self.state[slot])
        self._overwrite(slots, [entry for vector in vectors for entry in vector.unbind()])

    def store_parts(self, slots: Sequence[int], new: Sequence[Tensor]) -> None:
        """A tensor for each slot, whether or not the step counts."""
        if self.in_place and self.plain:
            self._overwrite(slots, new)
        else:
            for slot, value in zip(slots, new, strict=True):
                self.store(slot, value, gated=False)

    def _overwrite(self, slots: Sequence[int], new: Sequence[Tensor]) -> None:
        self.wrote |= self.in_place
        torch._foreach_copy_([self.state[slot] for slot in slots], list(new))

    def add_to(self, counter: int, amount: Tensor | int) -> None:
        if self.in_place:
            self.wrote = True
            self.state[counter].add_(amount)
        else:
            self.state[counter] = self.state[counter] + amount

    def gate(self, taken: Tensor, skipped: Tensor | None = None, leaf: int | None = None) -> Tensor:
        """`taken` if the step counts, or else `skipped`, which is zero by default."""
        counts = self.finite if self.live is None or leaf is None else self.live[leaf]
        if counts is None or (self.known_finite and counts is self.finite):
            return taken
        if skipped is None:  # `where` would make a tensor of a number each time
            if (key := (taken.dtype, taken.device)) not in self.zeros:
                self.zeros[key] = torch.zeros((), dtype=taken.dtype, device=taken.device)
            skipped = self.zeros[key]
        return torch.where(counts if counts.device == taken.device else counts.to(taken.device), taken, skipped)


class Backend(Protocol):
    """A way to do the things that touch every element. An engine serves one step."""

    def squared_norms(self, leaves: tuple[Leaf, ...]) -> Tensor:
        """A float64 vector over all the plan's leaves: these leaves' local squared norms, and zero elsewhere."""

    def line_squares(self, lines: tuple[Lines, ...]) -> Tensor:
        """A float64 vector: the sum of squares of each line of these leaves' updates."""

    def verdict(self, squares: Tensor | None = None) -> Verdict:
        """`judge` on the raw gradients' squared norms, which are given if other ranks have a share in them."""

    def sweep(self, sweep: Pass) -> None: ...

    def courier(self, exchange: Exchange) -> ExchangeWorker: ...
