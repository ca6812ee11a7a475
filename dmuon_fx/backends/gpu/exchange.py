"""Serves an exchange's rounds on the kernels: a program each to pack, to compute and to unpack."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ...kernels.launch import LAST, Stream
from ...kernels.pointwise.kernel import BLOCK, Pointwise
from ...kernels.pointwise.wire import Outgoing, add_pieces
from ...kernels.syrk.buckets import add_jobs
from ...kernels.syrk.product import Kernels
from ...plan.plan import Fusion
from ...settings import current_workspace_limit
from ...sharding.exchange import ExchangeWorker
from ...sharding.owners import Exchange
from ...sharding.rounds import HEADER, Round, rounds_of
from ..eligibility import kernel_order
from ..lowering import Lowering
from ..operands import BUFFER, StepProgram, deliver
from ..outputs import Outputs
from ..step import Step
from ..torch.backend import TorchBackend
from .owner import OwnerProgram


class _Programs(NamedTuple):
    pack: StepProgram
    compute: OwnerProgram
    unpack: StepProgram
    rest: Round | None
    """The part of the round that the kernels cannot take."""


class GpuWorker:
    def __init__(self, step: Step, exchange: Exchange, prepared: "ExchangePrograms") -> None:
        self.step, self.exchange, self.prepared = step, exchange, prepared
        self.allocations = prepared.outputs.allocate()

    @cached_property
    def eager(self) -> ExchangeWorker:
        return TorchBackend(self.step).worker(self.exchange)

    def pack(self, round: Round, sent: Tensor) -> None:
        programs = self.prepared.rounds[round]
        programs.pack.launch(self.step, self.allocations, sent)
        if programs.rest:
            self.eager.pack(programs.rest, sent)

    def compute(self, round: Round, received: Tensor, replied: Tensor) -> None:
        programs = self.prepared.rounds[round]
        programs.compute.run(received, replied)
        if programs.rest:
            self.eager.compute(programs.rest, received, replied)

    def unpack(self, round: Round, returned: Tensor) -> None:
        programs = self.prepared.rounds[round]
        programs.unpack.launch(self.step, self.allocations, returned)
        if programs.rest:
            self.eager.unpack(programs.rest, returned)
        if round is next(reversed(self.prepared.rounds)):
            deliver(self.prepared.outputs, self.allocations, self.step)


class ExchangePrograms:
    def __init__(self, step: Step, kernels: Kernels, exchange: Exchange) -> None:
        self._kernels = kernels
        self._fusions = {fusion.leaf.index: fusion for fusion in exchange.fusions if _takes(step, fusion)}
        self.outputs = Outputs(kernels.device)
        """A leaf may span rounds, so outputs belong to the exchange and not to a program."""
        self.rounds = {round: self._programs(step, round) for round in rounds_of(exchange)}

    def _programs(self, step: Step, round: Round) -> _Programs:
        leaves = {*round.completes, *(piece.leaf for piece in round.returned), *(owned.leaf for owned in round.owned)}
        others = leaves - self._fusions.keys()
        rest, round = _only(round, others) if others else None, _only(round, self._fusions)
        limit = current_workspace_limit() // 2  # the other half holds the buffers
        compute = OwnerProgram(self._kernels, [(self._fusions[owned.leaf], owned) for owned in round.owned], limit)
        return _Programs(self._pack(step, round), compute, self._unpack(step, round, limit), rest)

    def _pack(self, step: Step, round: Round) -> StepProgram:
        target, lowerings = self._lower(step, [piece.leaf for piece in round.returned], whole=False)
        offsets = {piece[:2]: piece.offset for piece in round.sent}
        outgoing, kept = [], []
        for leaf, start, numel, _ in round.returned:
            if (offset := offsets.get((leaf, start))) is not None:
                row = Pointwise.flat(numel, BLOCK)
                address, header = (target.address(BUFFER, 0, 2 * at) for at in (offset, offset - HEADER))
                outgoing.append(Outgoing(row, lowerings[leaf].start(row, start), numel, address, header))
            elif any(
                use.slots or use.terms for use in self._fusions[leaf].before
            ):  # another replica sends, but the state moves on
                kept.append(Pointwise.flat(numel))
                lowerings[leaf].start(kept[-1], start)
        add_pieces(target.program, outgoing)
        target.program.add_pointwise(kept, LAST)
        return target

    def _unpack(self, step: Step, round: Round, limit: int) -> StepProgram:
        target, lowerings = self._lower(step, [*(piece.leaf for piece in round.returned), *round.completes], whole=True)
        completed, rows = [lowerings[leaf] for leaf in round.completes], []
        for leaf, start, numel, offset in round.returned:
            rows.append(row := Pointwise.flat(numel))
            lowerings[leaf].finish(row, start, row.receive(target.address(BUFFER, 0, 2 * offset)))
        for lowering in completed:
            if lowering.allocates:  # an empty shard has no row, but has an update
                lowering.new_update(0)
        at_home = [x.job(block) for x in completed if x.fusion.matrix for block in x.fusion.matrix.blocks]
        target.program.add_pointwise(rows, Stream(add_jobs(target.program, at_home, limit)) if at_home else LAST)
        target.program.add_pointwise((row for x in completed for row in x.count_kernels()), LAST)
        return target

    def _lower(self, step: Step, leaves: Sequence[int], whole: bool) -> tuple[StepProgram, dict[int, Lowering]]:
        fusions = {leaf: self._fusions[leaf] for leaf in leaves}
        uses = [
            use for fusion in fusions.values() for use in (fusion.before + fusion.after if whole else fusion.before)
        ]
        target = StepProgram(self._kernels, step, uses, self.outputs)
        orders = {leaf: tuple(range(len(fusion.leaf.shape))) for leaf, fusion in fusions.items()}
        return target, {leaf: Lowering(target, step, fusion, orders[leaf]) for leaf, fusion in fusions.items()}


def _takes(step: Step, fusion: Fusion) -> bool:
    return not isinstance(kernel_order(step, fusion), str)


def _only(round: Round, leaves: Collection[int]) -> Round:
    """The same buffers, with only these leaves' parts in them."""
    return replace(
        round,
        sent=tuple(piece for piece in round.sent if piece.leaf in leaves),
        owned=tuple(owned for owned in round.owned if owned.leaf in leaves),
        returned=tuple(piece for piece in round.returned if piece.leaf in leaves),
        completes=tuple(leaf for leaf in round.completes if leaf in leaves),
    )
