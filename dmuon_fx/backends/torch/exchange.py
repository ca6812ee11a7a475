"""The torch backend's part in an exchange."""

import math
from typing import Protocol

import torch
from torch import Tensor

from ...plan.plan import Fusion
from ...sharding.buffers import HEADER, Box, Owned, Round
from ...sharding.owners import Exchange
from ...sharding.rounds import Rounds
from ..matrixwise import map_matrices
from ..step import Step

# A shard's largest value lands in [2¹⁴, 2¹⁵). The floor keeps its scale a normal float32.
_TOP_EXPONENT = 15
_LEAST_PEAK = 2.0**-111


class _Rules(Protocol):
    """What the worker needs of the torch backend."""

    step: Step

    def start(self, fusion: Fusion) -> Tensor: ...

    def finish(self, fusion: Fusion, update: Tensor) -> None: ...

    def hand_over_sums(self) -> None: ...


class TorchWorker:
    def __init__(self, backend: _Rules, exchange: Exchange, rounds: Rounds) -> None:
        self.backend, self.scratch = backend, rounds.scratch
        self.fusions = {fusion.leaf.index: fusion for fusion in exchange.fusions}
        self.open: dict[int, Tensor] = {}

    def pack(self, round: Round, shards: Tensor) -> None:
        for leaf, start, numel, offset in round.sent:
            values = self._update(leaf).view(-1)[start : start + numel]
            if round.scaled:
                peak = values.abs().amax().clamp_min(_LEAST_PEAK)
                scale = peak / torch.frexp(peak).mantissa.mul(2**_TOP_EXPONENT)
                _scale_at(shards, offset).copy_(scale)
                values = values / scale
            shards[offset : offset + numel] = values

    def advance(self, round: Round) -> None:
        pass

    def can_overlap(self, round: Round) -> bool:
        return False

    def compute(self, round: Round, owned: Tensor, stream: int) -> None:
        blocks = [(self.fusions[x.leaf], x.block) for x in round.owned]
        assembled = lambda i: self._assemble(round, round.owned[i], owned)  # noqa: E731
        for i, result in map_matrices(self.backend.step, blocks, assembled, self.scratch):
            for box in round.owned[i].boxes:
                _in_buffer(owned, box).copy_(_in_block(result, box))

    def unpack(self, round: Round, shards: Tensor) -> None:
        for leaf, start, numel, offset in round.returned:
            self._update(leaf).view(-1)[start : start + numel] = shards[offset : offset + numel]
        for leaf in round.completes:
            self.backend.finish(self.fusions[leaf], self._update(leaf))
            del self.open[leaf]
        self.backend.hand_over_sums()

    def _update(self, leaf: int) -> Tensor:
        """The leaf's input to the matrixwise stage, which the results then overwrite shard by shard."""
        if leaf not in self.open:
            self.open[leaf] = self.backend.start(self.fusions[leaf]).clone(memory_format=torch.contiguous_format)
        return self.open[leaf]

    def _assemble(self, round: Round, owned: Owned, buffer: Tensor) -> Tensor:
        leaf = self.fusions[owned.leaf].leaf
        block = buffer.new_empty(owned.block.stop - owned.block.start, *leaf.shape[1:], dtype=leaf.work_dtype)
        for box in owned.boxes:
            _in_block(block, box).copy_(_in_buffer(buffer, box))
        if round.scaled:
            # A schedule ignores its input's scale, and relative scales cannot overflow.
            scales = torch.cat([_scale_at(buffer, box.offset) for box in owned.boxes])
            for box, scale in zip(owned.boxes, scales / scales.max(), strict=True):
                _in_block(block, box).mul_(scale)
        return block


def _scale_at(buffer: Tensor, offset: int) -> Tensor:
    return buffer[offset - HEADER : offset].view(torch.float32)[:1]


def _in_buffer(buffer: Tensor, box: Box) -> Tensor:
    return buffer[box.offset : box.offset + math.prod(box.shape)].view(box.shape)


def _in_block(block: Tensor, box: Box) -> Tensor:
    return block[tuple(slice(start, start + size) for start, size in zip(box.corner, box.shape, strict=True))]
