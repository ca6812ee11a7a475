"""Serves an exchange's rounds on the kernels: a program each to pack, to compute and to unpack."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.buckets import add_jobs
from ...kernels.pieces import Outgoing, add_pieces
from ...kernels.product import Kernels
from ...kernels.replay import LAST, Lane
from ...kernels.rows import BLOCK, Address, Row
from ..eager.engine import EagerEngine
from ..plan import Exchange, Run
from ..settings import current_workspace_limit
from ..sharded.exchange import Courier
from ..sharded.rounds import HEADER, Round, rounds_of, wire_dtype
from ..step import Step
from .eligibility import obstacle, shared_order
from .lowering import Lowering
from .operands import EXTRA, NEW_UPDATE, Blank, Stack, StepProgram
from .owner import OwnerProgram


def courier_for(step: Step, kernels: Kernels, exchange: Exchange, once: Callable[..., Any]) -> Courier:
    updates = [step.update_of(run.leaf) for run in exchange.runs]
    prepared = once(exchange, [(x.dtype, x.stride()) for x in updates], lambda: _Prepared(step, kernels, exchange))
    return FusedCourier(step, exchange, prepared)


class _Programs(NamedTuple):
    pack: StepProgram
    compute: OwnerProgram
    unpack: StepProgram
    rest: Round | None
    """The part of the round that the kernels cannot take."""


class FusedCourier:
    def __init__(self, step: Step, exchange: Exchange, prepared: "_Prepared") -> None:
        self.step, self.prepared = step, prepared
        self.eager = EagerEngine(step).courier(exchange)
        self.outputs = [stack.allocate(step.plan.device) for stack in prepared.stacks.values()]

    def pack(self, round: Round, sent: Tensor) -> None:
        programs = self.prepared.rounds[round]
        programs.pack.run(self.step, [sent, *self.outputs])
        if programs.rest:
            self.eager.pack(programs.rest, sent)

    def compute(self, round: Round, received: Tensor, replied: Tensor) -> None:
        programs = self.prepared.rounds[round]
        programs.compute.run(received, replied)
        if programs.rest:
            self.eager.compute(programs.rest, received, replied)

    def unpack(self, round: Round, returned: Tensor) -> None:
        programs = self.prepared.rounds[round]
        programs.unpack.run(self.step, [returned, *self.outputs])
        if programs.rest:
            self.eager.unpack(programs.rest, returned)
        if round is next(reversed(self.prepared.rounds)):
            for ((role, _), stack), outputs in zip(self.prepared.stacks.items(), self.outputs, strict=True):
                results: list[Any] = self.step.updates if role == NEW_UPDATE else self.step.state
                for index, output in zip(stack.places, outputs.unbind(), strict=True):
                    results[index] = output


class _Prepared:
    """An exchange's programs. Their extra operands are a round's buffer, and then the stacks of outputs."""

    def __init__(self, step: Step, kernels: Kernels, exchange: Exchange) -> None:
        self._kernels = kernels
        self._runs = {run.leaf.index: run for run in exchange.runs if _takes(step, run)}
        self.stacks: dict[tuple[int, Blank], Stack] = {}
        """A leaf may span rounds, so outputs belong to the exchange and not to a program."""
        self.rounds = {round: self._programs(step, round) for round in rounds_of(exchange)}

    def _programs(self, step: Step, round: Round) -> _Programs:
        leaves = {*round.completes, *(piece.leaf for piece in round.returned), *(owned.leaf for owned in round.owned)}
        others = leaves - self._runs.keys()
        rest, round = _only(round, others) if others else None, _only(round, self._runs)
        limit = current_workspace_limit() // 2  # the other half holds the buffers
        compute = OwnerProgram(self._kernels, [(self._runs[owned.leaf], owned) for owned in round.owned], limit)
        return _Programs(self._pack(step, round), compute, self._unpack(step, round, limit), rest)

    def _pack(self, step: Step, round: Round) -> StepProgram:
        target, lowerings = self._lower(step, [piece.leaf for piece in round.returned], whole=False)
        offsets = {piece[:2]: piece.offset for piece in round.sent}
        outgoing, kept = [], []
        for leaf, start, numel, _ in round.returned:
            if (offset := offsets.get((leaf, start))) is not None:
                row = Row.flat(numel, BLOCK)
                address, header = (target.address(EXTRA, 0, 2 * at) for at in (offset, offset - HEADER))
                outgoing.append(Outgoing(row, lowerings[leaf].start(row, start), numel, address, header))
            elif any(use.slots for use in self._runs[leaf].before):  # another replica sends, but the state moves on
                kept.append(Row.flat(numel))
                lowerings[leaf].start(kept[-1], start)
        add_pieces(target.program, outgoing)
        target.program.add_rows(kept, LAST)
        return target

    def _unpack(self, step: Step, round: Round, limit: int) -> StepProgram:
        target, lowerings = self._lower(step, [*(piece.leaf for piece in round.returned), *round.completes], whole=True)
        completed, rows = [lowerings[leaf] for leaf in round.completes], []
        for leaf, start, numel, offset in round.returned:
            rows.append(row := Row.flat(numel))
            lowerings[leaf].finish(row, start, row.receive(target.address(EXTRA, 0, 2 * offset)))
        for lowering in completed:
            if not lowering.applies:  # an empty shard has no row, but has an update
                lowering.new_update(0)
        at_home = [x.job(slab) for x in completed if x.run.matrix for slab in x.run.matrix.slabs]
        target.program.add_rows(rows, Lane(add_jobs(target.program, at_home, limit)) if at_home else LAST)
        target.program.add_rows((row for x in completed for row in x.count_rows()), LAST)
        return target

    def _lower(self, step: Step, leaves: Sequence[int], whole: bool) -> tuple[StepProgram, dict[int, Lowering]]:
        runs = {leaf: self._runs[leaf] for leaf in leaves}
        uses = [use for run in runs.values() for use in (run.before + run.after if whole else run.before)]
        target = StepProgram(self._kernels, step, uses)

        def output(role: int, index: int, offset: int, blank: Blank) -> Address:
            if (role, blank) not in self.stacks:
                self.stacks[role, blank] = Stack(blank)
            number = list(self.stacks).index((role, blank))
            return target.address(EXTRA, 1 + number, offset + self.stacks[role, blank].offset(index))

        orders = {leaf: tuple(range(len(run.leaf.shape))) for leaf, run in runs.items()}
        return target, {leaf: Lowering(target, step, run, orders[leaf], output) for leaf, run in runs.items()}


def _takes(step: Step, run: Run) -> bool:
    return wire_dtype(run) == torch.float16 and not obstacle(run) and shared_order(step, run) is not None


def _only(round: Round, leaves: Collection[int]) -> Round:
    """The same buffers, with only these leaves' parts in them."""
    return replace(
        round,
        sent=tuple(piece for piece in round.sent if piece.leaf in leaves),
        owned=tuple(owned for owned in round.owned if owned.leaf in leaves),
        returned=tuple(piece for piece in round.returned if piece.leaf in leaves),
        completes=tuple(leaf for leaf in round.completes if leaf in leaves),
    )
