"""One call's tensors, flat and local to this rank, and what a backend does with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..devices import has_float64
from ..plan.hyper import Scalar, as_tensor
from ..plan.plan import Fused, Pass, Phase, Plan, Read
from ..plan.tree import Leaf
from ..sharding.exchange import ExchangeWorker
from ..sharding.owners import Exchange
from ..sharding.rounds import Rounds
from ..sharding.shards import Shards


def cast(x: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """Under torch.func, even a `to` that does nothing takes time."""
    return x if x.dtype == dtype and not copy else x.to(dtype, copy=copy)


def moved(x: Tensor, device: torch.device) -> Tensor:
    return x if x.device == device else x.to(device)


def sums_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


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
    gradient_forms: Sequence[Tensor | None] = ()
    """By leaf, a meta tensor with the dtype and strides that its gradient has whenever it has one.

    Leaves that are alike in those and in device share the tensor.
    """
    shards: Shards | None = None
    """Set if the call has DTensors, or other ranks take part."""
    targets: Sequence[Tensor | None] | None = None
    """By leaf, the caller's gradients, if a step in place is to leave its updates there and the parameters alone."""
    absent: frozenset[int] = frozenset()
    """The active leaves without a gradient. Zeros stand in for those, and their results are dropped."""
    skip: Tensor | None = None
    """0-d bool: whether the step is skipped. None if nothing votes."""
    known_taken: bool = False
    """`skip` has been read and is false, so torch operations need not select by it."""
    coefficients: dict[int, Mapping[str, Tensor]] = field(default_factory=dict)
    """By a reduction's position: vectors with a value for each of its entries."""
    sums: dict[int, Tensor] = field(default_factory=dict)
    """By a reduction's position: the sums that passes have taken on their way."""
    logs: list[tuple[Read, Callable[[], Tensor]]] = field(default_factory=list)
    """Reductions without coefficients, and how to get their sums. They run once the passes have been launched."""
    wrote: bool = False
    """Set before the first write to the caller's tensors."""
    _made: dict[object, Tensor] = field(default_factory=dict)

    @property
    def applies(self) -> bool:
        """Whether it adds its updates to the parameters."""
        return self.in_place and self.targets is None

    @cached_property
    def missing(self) -> Tensor:
        """Bool by leaf: `absent`. It is joined on the device, since a caller's CUDA graph would repeat an upload."""
        no, yes = torch.arange(2, device=self.plan.device).bool().split(1)
        return torch.cat([yes if i in self.absent else no for i in range(len(self.plan.leaves))])

    def attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """For work without collectives. If it fails, a sharded step may raise only at its end, and this gives None."""
        return self.shards.attempt(work, *arguments) if self.shards else work(*arguments)

    def update_of(self, leaf: Leaf) -> Tensor:
        update = self.updates[leaf.index]
        assert update is not None
        return update

    def forms(self, phase: Fused) -> list[object]:
        """A binding fixes the dtypes and strides of the caller's tensors, but not of what an earlier phase stored."""
        return [(x.dtype, x.stride()) for x in map(self.update_of, phase.stored_inputs)]

    def keywords(
        self, position: int, values: Mapping[str, Scalar], dtype: torch.dtype, device: torch.device
    ) -> dict[str, Tensor]:
        """A stage's keywords as tensors, made once a step."""
        for name, value in values.items():
            if (key := (position, name, dtype, device)) not in self._made:
                self._made[key] = as_tensor(value, dtype, device)
        return {name: self._made[position, name, dtype, device] for name in values}

    def vote(self, votes: Tensor) -> None:
        """Skips the step if any of these is true."""
        vote = cast(votes, torch.bool).view(()) if votes.numel() == 1 else votes.any()
        self.skip = vote if self.skip is None else self.skip | vote

    def add_sums(self, position: int, sums: Tensor) -> None:
        sums = moved(sums, self.plan.device)
        self.sums[position] = self.sums[position] + sums if position in self.sums else sums.clone()

    def store(self, slot: int, value: Tensor, skippable: bool = True, rows: slice | None = None) -> None:
        """Writes a slot, or some rows of it. If `skippable`, a skipped step leaves it as it is."""
        if self.plan.slots[slot].leaf in self.absent:
            return
        whole = self.state[slot]
        old = whole if rows is None else whole[rows]
        value, skippable = cast(value, old.dtype), skippable and self._may_skip
        self.wrote |= self.in_place
        if self.in_place and self.plain and skippable:
            assert self.skip is not None
            torch.where(moved(self.skip, old.device), old, value, out=old)
            return
        value = self.unless_skipped(value, old) if skippable else value
        if self.in_place:
            old.copy_(value)
        else:
            self.state[slot] = value if rows is None else whole.slice_scatter(value, 0, rows.start, rows.stop)

    def store_all(self, slots: Sequence[int], values: Sequence[Tensor]) -> None:
        """Copies a value into each slot, whether or not the step is skipped."""
        if not self.plain:
            for slot, value in zip(slots, values, strict=True):
                self.store(slot, value, skippable=False)
            return
        for slot in () if self.in_place else slots:
            self.state[slot] = torch.empty_like(self.state[slot])
        self.wrote |= self.in_place
        torch._foreach_copy_([self.state[slot] for slot in slots], list(values))

    def count(self, slots: Sequence[int], skipped: bool = False) -> None:
        """Adds 1 to these counters if the step is taken or, for a count of `skipped` steps, if it is not."""
        if skipped and not self._may_skip:
            return
        amount = 1 if self.skip is None or self.known_taken else self.skip if skipped else ~self.skip
        self.wrote |= self.in_place
        if self.in_place and self.plain and len(slots) > 1:  # those of a flat bucket, which lie on one device
            counters = [self.state[slot] for slot in slots]
            each = amount if isinstance(amount, int) else [amount.to(counters[0])] * len(slots)
            torch._foreach_add_(counters, each)
            return
        for slot in slots:
            own = amount if isinstance(amount, int) else moved(amount, self.state[slot].device)
            self.state[slot] = self.state[slot].add_(own) if self.in_place else self.state[slot] + own

    def unless_skipped(self, taken: Tensor, skipped: Tensor | None = None) -> Tensor:
        """`taken` unless the step is skipped, and then `skipped`, which is zero by default."""
        if self.skip is None or self.known_taken:
            return taken
        if skipped is None:  # `where` would make a tensor of a number each time
            skipped = self.keywords(-1, {"zero": 0.0}, taken.dtype, taken.device)["zero"]
        return torch.where(moved(self.skip, taken.device), skipped, taken)

    @property
    def _may_skip(self) -> bool:
        return self.skip is not None and not self.known_taken


class NewState(NamedTuple):
    """A value `[slots, ...]`, which waits until it is known whether the step is skipped."""

    slots: Sequence[int]
    value: Tensor
    records: bool


class Backend(Protocol):
    """A way to do the things that touch every element. An instance serves one step."""

    def phases(self) -> Sequence[Phase]:
        """The plan's phases, some of which it may merge."""

    def sums(self, read: Read) -> Tensor:
        """This rank's share of the read's sums."""

    def run_read(self, read: Read) -> list[NewState]:
        """Takes the sums, and leaves its reductions' coefficients and votes in the step."""

    def run_pass(self, phase: Pass) -> None: ...

    def worker(self, exchange: Exchange, rounds: Rounds) -> ExchangeWorker: ...
