"""The torch backend's part in an exchange."""

import math
from typing import Protocol

import torch
from torch import Tensor

from ...plan.plan import Fusion
from ...settings import current_workspace_limit
from ...sharding.owners import Exchange
from ...sharding.rounds import HEADER, Box, Owned, Round
from ..matrixwise import map_matrices
from ..step import Step

# A piece's largest value lands in [2¹⁴, 2¹⁵). The floor keeps its scale a normal float32.
_TOP_EXPONENT = 15
_LEAST_PEAK = 2.0**-111


class _Rules(Protocol):
    """What the worker needs of the torch backend."""

    step: Step

    def start(self, fusion: Fusion) -> Tensor: ...

    def finish(self, fusion: Fusion, update: Tensor) -> None: ...

    def hand_over_sums(self) -> None: ...


class TorchWorker:
    def __init__(self, backend: _Rules, exchange: Exchange) -> None:
        self.backend = backend
        self.fusions = {fusion.leaf.index: fusion for fusion in exchange.fusions}
        self.open: dict[int, Tensor] = {}

    def pack(self, round: Round, sent: Tensor) -> None:
        for piece in round.sent:
            values = self._update(piece.leaf).view(-1)[piece.start : piece.start + piece.numel]
            if round.scaled:
                peak = values.abs().amax().clamp_min(_LEAST_PEAK)
                scale = peak / torch.frexp(peak).mantissa.mul(2**_TOP_EXPONENT)
                _scale_at(sent, piece.offset).copy_(scale)
                values = values / scale
            sent[piece.offset : piece.offset + piece.numel] = values

    def compute(self, round: Round, received: Tensor, replied: Tensor) -> None:
        # The other half of the limit holds the buffers.
        blocks = [(self.fusions[owned.leaf], owned.block) for owned in round.owned]
        results = map_matrices(
            self.backend.step,
            blocks,
            lambda i: self._assemble(round, round.owned[i], received),
            current_workspace_limit() // 2,
        )
        for i, result in results:
            for box in round.owned[i].replied:
                _in_buffer(replied, box).copy_(_in_slab(result, box))

    def unpack(self, round: Round, returned: Tensor) -> None:
        for leaf, start, numel, offset in round.returned:
            self._update(leaf).view(-1)[start : start + numel] = returned[offset : offset + numel]
        for leaf in round.completes:
            fusion, update = self.fusions[leaf], self._update(leaf)
            assert fusion.matrix
            rows = [update[block.start : block.stop] for block in fusion.matrix.blocks]
            blocks = [(fusion, block) for block in fusion.matrix.blocks]
            for i, result in map_matrices(self.backend.step, blocks, rows.__getitem__, current_workspace_limit() // 2):
                rows[i].copy_(result)
            self.backend.finish(fusion, self.open.pop(leaf))
        self.backend.hand_over_sums()

    def _update(self, leaf: int) -> Tensor:
        """The leaf's input to the matrixwise stage, which the results then overwrite piece by piece."""
        if leaf not in self.open:
            self.open[leaf] = self.backend.start(self.fusions[leaf]).clone(memory_format=torch.contiguous_format)
        return self.open[leaf]

    def _assemble(self, round: Round, owned: Owned, received: Tensor) -> Tensor:
        leaf = self.fusions[owned.leaf].leaf
        block = received.new_empty(owned.block.stop - owned.block.start, *leaf.shape[1:], dtype=leaf.work_dtype)
        for box in owned.received:
            _in_slab(block, box).copy_(_in_buffer(received, box))
        if round.scaled:
            # A schedule ignores its input's scale, and relative scales cannot overflow.
            scales = torch.cat([_scale_at(received, box.offset) for box in owned.received])
            for box, scale in zip(owned.received, scales / scales.max(), strict=True):
                _in_slab(block, box).mul_(scale)
        return block


def _scale_at(buffer: Tensor, offset: int) -> Tensor:
    return buffer[offset - HEADER : offset].view(torch.float32)[:1]


def _in_buffer(buffer: Tensor, box: Box) -> Tensor:
    return buffer[box.offset : box.offset + math.prod(box.shape)].view(box.shape)


def _in_slab(block: Tensor, box: Box) -> Tensor:
    return block[tuple(slice(start, start + size) for start, size in zip(box.corner, box.shape, strict=True))]
