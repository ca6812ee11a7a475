"""Serves an exchange's rounds on the kernels, with a program for each part of each round."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.launch import LAST
from ...kernels.pointwise.kernel import BLOCK, Pointwise
from ...kernels.syrk.product import Kernels
from ...kernels.wire import Outgoing, add_shards
from ...sharding.buffers import HEADER, Owned, Round
from ...sharding.exchange import ExchangeWorker
from ...sharding.owners import Exchange
from ...sharding.rounds import PRODUCT_STREAMS, Rounds
from ..eligibility import kernel_order
from ..lowering import Lowering
from ..operands import BUFFER, StepProgram, deliver
from ..outputs import Outputs
from ..step import Step
from ..torch.backend import TorchBackend
from .owner import OwnerProgram, stored_shape


class _Programs(NamedTuple):
    pack: StepProgram
    advance: StepProgram
    compute: OwnerProgram | None
    unpack: StepProgram
    rest: Round
    """The parts of the round that are left to torch operations."""


class GpuWorker:
    def __init__(self, step: Step, exchange: Exchange, prepared: "ExchangePrograms") -> None:
        self._step, self._exchange, self._prepared = step, exchange, prepared
        self._allocations = prepared.outputs.allocate()
        # On the caller's stream: memory that is allocated on another stays in that stream's pool.
        self._arenas = [torch.empty(size, dtype=torch.uint8, device=prepared.device) for size in prepared.arenas]

    @cached_property
    def _torch(self) -> ExchangeWorker:
        return TorchBackend(self._step).worker(self._exchange, self._prepared.rounds)

    def pack(self, round: Round, shards: Tensor) -> None:
        programs = self._prepared.programs[round]
        programs.pack.launch(self._step, self._allocations, shards)
        if programs.rest.sent:
            self._torch.pack(programs.rest, shards)

    def advance(self, round: Round) -> None:
        self._prepared.programs[round].advance.launch(self._step, self._allocations)

    def can_overlap(self, round: Round) -> bool:
        return self._prepared.overlaps[round]

    def compute(self, round: Round, owned: Tensor, stream: int) -> None:
        programs = self._prepared.programs[round]
        if programs.compute:
            programs.compute.run(owned, self._arenas[stream])
        if programs.rest.owned:
            self._torch.compute(programs.rest, owned, stream)

    def unpack(self, round: Round, shards: Tensor) -> None:
        programs = self._prepared.programs[round]
        programs.unpack.launch(self._step, self._allocations, shards)
        if programs.rest.returned or programs.rest.completes:
            self._torch.unpack(programs.rest, shards)
        if round is self._prepared.rounds.all[-1]:
            deliver(self._prepared.outputs, self._allocations, self._step)


class ExchangePrograms:
    def __init__(self, step: Step, kernels: Kernels, exchange: Exchange, rounds: Rounds) -> None:
        self._kernels, self.device, self.rounds = kernels, kernels.device, rounds
        self._all = {x.leaf.index: x for x in exchange.fusions}
        self._fusions = {i: x for i, x in self._all.items() if not isinstance(kernel_order(step, x), str)}
        self.outputs = Outputs(kernels.device)
        """A leaf may span rounds, so outputs belong to the exchange and not to a program."""
        self.programs = {round: self._programs(step, round) for round in rounds.all}
        self.arenas = [0] * PRODUCT_STREAMS
        for programs, stream in zip(self.programs.values(), rounds.streams, strict=True):
            self.arenas[stream] = max(self.arenas[stream], programs.compute.scratch if programs.compute else 0)
        # Rounds that share an arena must share a stream too.
        mixed = any(x.compute and x.rest.owned for x in self.programs.values())
        self.overlaps = {round: bool(x.compute) and not mixed for round, x in self.programs.items()}

    def _programs(self, step: Step, round: Round) -> _Programs:
        owned = [x for x in round.owned if round.scaled and stored_shape(self._all[x.leaf], x)]
        compute = self._compute(round, owned) if owned else None
        rest = replace(self._only(round, False), owned=tuple(x for x in round.owned if x not in owned))
        own = self._only(round, True)
        return _Programs(self._pack(step, own), self._advance(step, own), compute, self._unpack(step, own), rest)

    def _compute(self, round: Round, owned: Sequence[Owned]) -> OwnerProgram:
        """Rounds fill each other's gaps. No round follows the last, so its buckets must fill their own."""
        crowded, sides = len(self.rounds.all) > 1, {min(x.block.rows, x.block.cols) for x in owned}
        streams = PRODUCT_STREAMS if not crowded or (round is self.rounds.all[-1] and len(sides) > 1) else 1
        limit = self.rounds.scratch // (PRODUCT_STREAMS if crowded else 1)
        return OwnerProgram(self._kernels, [(self._all[x.leaf], x) for x in owned], limit, streams, crowded)

    def _only(self, round: Round, on_kernels: bool) -> Round:
        """The same buffers, with only the leaves whose elementwise stages are on the kernels, or only the others."""
        return replace(
            round,
            sent=tuple(shard for shard in round.sent if (shard.leaf in self._fusions) == on_kernels),
            returned=tuple(shard for shard in round.returned if (shard.leaf in self._fusions) == on_kernels),
            completes=tuple(leaf for leaf in round.completes if (leaf in self._fusions) == on_kernels),
        )

    def _pack(self, step: Step, round: Round) -> StepProgram:
        target, lowerings = self._lower(step, [shard.leaf for shard in round.sent], whole=False)
        outgoing = []
        for leaf, start, numel, offset in round.sent:
            kernel = Pointwise.flat(numel, BLOCK)
            address = target.address(BUFFER, 0, round.dtype.itemsize * offset)
            header = address._replace(offset=address.offset - 2 * HEADER)
            outgoing.append(Outgoing(kernel, lowerings[leaf].start(kernel, start), numel, address, header))
        if round.scaled:
            add_shards(target.program, outgoing)
            return target
        for kernel, value, _, address, _ in outgoing:
            kernel.store(address, round.dtype, value)
        target.program.add_pointwise((x.kernel for x in outgoing), LAST)
        return target

    def _advance(self, step: Step, round: Round) -> StepProgram:
        others = sorted(set(round.returned) - set(round.sent))
        others = [x for x in others if any(use.slots or use.terms for use in self._fusions[x.leaf].before)]
        target, lowerings = self._lower(step, [shard.leaf for shard in others], whole=False)
        kernels = [Pointwise.flat(shard.numel) for shard in others]
        for kernel, shard in zip(kernels, others, strict=True):
            lowerings[shard.leaf].start(kernel, shard.start)
        target.program.add_pointwise(kernels, LAST)
        return target

    def _unpack(self, step: Step, round: Round) -> StepProgram:
        target, lowerings = self._lower(step, [*(shard.leaf for shard in round.returned), *round.completes], whole=True)
        kernels = [Pointwise.flat(shard.numel) for shard in round.returned]
        for kernel, (leaf, start, _, offset) in zip(kernels, round.returned, strict=True):
            address = target.address(BUFFER, 0, round.dtype.itemsize * offset)
            value = kernel.receive(address) if round.scaled else kernel.load(address, round.dtype)
            lowerings[leaf].finish(kernel, start, value)
        completed = [lowerings[leaf] for leaf in round.completes]
        for lowering in completed:
            if lowering.allocates:  # an empty shard has no kernel, but has an update
                lowering.new_update(0)
        target.program.add_pointwise(kernels, LAST)
        target.program.add_pointwise((kernel for x in completed for kernel in x.count_kernels()), LAST)
        return target

    def _lower(self, step: Step, leaves: Sequence[int], whole: bool) -> tuple[StepProgram, dict[int, Lowering]]:
        fusions = {leaf: self._fusions[leaf] for leaf in leaves}
        uses = [use for fusion in fusions.values() for use in (fusion.uses if whole else fusion.before)]
        target = StepProgram(self._kernels, step, uses, self.outputs)
        return target, {leaf: Lowering(target, step, x, tuple(range(len(x.leaf.shape)))) for leaf, x in fusions.items()}
