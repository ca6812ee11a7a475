"""A user's matrixwise function between two fused passes: one writes its batch, and one takes its result on."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from ...kernels.launch import LAST
from ...kernels.pointwise.kernel import Pointwise
from ...kernels.syrk.product import Kernels
from ...plan.matrices import Block
from ...plan.plan import Fusion
from ..eligibility import is_dense
from ..lowering import Lowering
from ..matrixwise import map_matrices, stackable
from ..operands import BUFFER, StepProgram
from ..outputs import Order
from ..step import Step


class _Piece(NamedTuple):
    """A block in the buffer, where it lies in its leaf's memory order."""

    fusion: Fusion
    block: Block
    order: Order
    shape: torch.Size
    strides: tuple[int, ...]


class FunctionPrograms:
    def __init__(self, kernels: Kernels, step: Step, fusions: Sequence[tuple[Fusion, Order]], limit: int) -> None:
        self._kernels, self._limit = kernels, limit
        orders = {fusion.leaf.index: order for fusion, order in fusions}
        self._batches = [self._prepare(step, x, orders) for x in stackable([fusion for fusion, _ in fusions], limit)]

    def _prepare(
        self, step: Step, fusions: Sequence[Fusion], orders: dict[int, Order]
    ) -> tuple[StepProgram, StepProgram, list[_Piece], list[int]]:
        pieces = []
        for fusion in fusions:
            for block in fusion.matrix.blocks if fusion.matrix else ():
                order, shape = orders[fusion.leaf.index], (block.stop - block.start, *fusion.leaf.local_shape[1:])
                form = torch.empty_permuted(shape, order, device="meta")
                pieces.append(_Piece(fusion, block, order, form.shape, form.stride()))
        pieces.sort(key=lambda piece: (piece.block.count, piece.block.rows))  # so that a batch is one stretch
        starts = list(accumulate((piece.shape.numel() for piece in pieces), initial=0))
        pack, unpack = (StepProgram(self._kernels, step, [use for x in fusions for use in x.uses]) for _ in range(2))
        before, after = ([Pointwise.flat(piece.shape.numel()) for piece in pieces] for _ in range(2))
        for i, (fusion, block, order, shape, _) in enumerate(pieces):
            offset = block.start * shape[1:].numel()
            value = Lowering(pack, step, fusion, order).start(before[i], offset)
            before[i].store(pack.address(BUFFER, 0, 4 * starts[i]), torch.float32, value)
            result = after[i].load(unpack.address(BUFFER, i), torch.float32)
            Lowering(unpack, step, fusion, order).finish(after[i], offset, result)
        pack.program.add_pointwise(before, LAST)
        counts = [k for x in fusions for k in Lowering(unpack, step, x, orders[x.leaf.index]).count_kernels()]
        for kernels in (after, counts):
            unpack.program.add_pointwise(kernels, LAST)
        return pack, unpack, pieces, starts

    def run(self, step: Step) -> None:
        for pack, unpack, pieces, starts in self._batches:
            buffer = torch.empty(starts[-1], dtype=torch.float32, device=self._kernels.device)
            pack.run(step, buffer)
            values = [buffer.as_strided(x.shape, x.strides, start) for x, start in zip(pieces, starts, strict=False)]
            for i, result in map_matrices(step, [x[:2] for x in pieces], values.__getitem__, self._limit, scratch=True):
                ordinary = result.device == buffer.device and is_dense(result, pieces[i].order) and not result.is_neg()
                values[i] = result if ordinary else values[i].copy_(result.clone())
            unpack.run(step, *values)
