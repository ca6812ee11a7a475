"""A user's matrixwise function between two fused passes: one writes each batch, and one takes its result on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.launch import LAST
from ...kernels.pointwise.kernel import Pointwise
from ...kernels.syrk.product import Kernels
from ...plan.matrices import Block
from ...plan.plan import Fusion
from ..lowering import Lowering
from ..matrixwise import batches_of, call_function, map_matrices, use_of
from ..operands import BUFFER, StepProgram, deliver
from ..outputs import Order, Outputs
from ..step import Step


class _Batch(NamedTuple):
    """Like blocks, which lie one after another in a buffer, each in its leaf's memory order."""

    blocks: list[tuple[Fusion, Block]]
    forms: list[Tensor] | None
    """Each one's shape and strides, or None if the buffer is the batch as it lies."""
    pack: StepProgram
    unpack: StepProgram


class FunctionPrograms:
    def __init__(self, kernels: Kernels, step: Step, fusions: Sequence[tuple[Fusion, Order]], limit: int) -> None:
        self._kernels, self._limit, self._outputs = kernels, limit, Outputs(kernels.device)
        self._orders = {fusion.leaf.index: order for fusion, order in fusions}
        blocks = [(fusion, block) for fusion, _ in fusions for block in use_of(fusion).blocks]
        self._batches = [self._prepare(step, [blocks[i] for i in places]) for places in batches_of(blocks, limit)]
        for last in (batch.unpack for batch in self._batches[-1:]):
            last.program.add_pointwise(
                (x for pair in fusions for x in Lowering(last, step, *pair).count_kernels()), LAST
            )

    def _prepare(self, step: Step, blocks: list[tuple[Fusion, Block]]) -> _Batch:
        uses, size = [use for fusion, _ in blocks for use in fusion.uses], _size(blocks[0][1])
        pack, unpack = (StepProgram(self._kernels, step, uses, self._outputs) for _ in range(2))
        before, after = ([Pointwise.flat(size) for _ in blocks] for _ in range(2))
        forms = []
        for i, (fusion, block) in enumerate(blocks):
            order, rest = self._orders[fusion.leaf.index], fusion.leaf.local_shape[1:]
            forms.append(torch.empty_permuted((block.stop - block.start, *rest), order, device="meta"))
            value = Lowering(pack, step, fusion, order).start(before[i], block.start * rest.numel())
            before[i].store(pack.address(BUFFER, 0, 4 * size * i), torch.float32, value)
            result = after[i].load(unpack.address(BUFFER, 0, 4 * size * i), torch.float32)
            Lowering(unpack, step, fusion, order).finish(after[i], block.start * rest.numel(), result)
        pack.program.add_pointwise(before, LAST)
        unpack.program.add_pointwise(after, LAST)
        in_order = all(use_of(fusion).view.keeps_order(fusion.leaf.shape) for fusion, _ in blocks)
        return _Batch(blocks, None if in_order and all(x.is_contiguous() for x in forms) else forms, pack, unpack)

    def run(self, step: Step) -> None:
        allocations = self._outputs.allocate()
        for blocks, forms, pack, unpack in self._batches:
            block, size = blocks[0][1], _size(blocks[0][1])
            shape = (len(blocks) * block.count, block.rows, block.cols)
            buffer = torch.empty(shape, dtype=torch.float32, device=self._kernels.device)
            pack.launch(step, allocations, buffer)
            if forms is None:
                result = call_function(step, blocks, buffer)
                is_memory = type(result) is Tensor and result.device == buffer.device and not result.is_neg()
                buffer = result.contiguous() if is_memory else torch.empty_like(buffer).copy_(result)
            else:
                parts = [buffer.as_strided(x.shape, x.stride(), i * size) for i, x in enumerate(forms)]
                for i, result in map_matrices(step, blocks, parts.__getitem__, self._limit):
                    parts[i].copy_(result)
            unpack.launch(step, allocations, buffer)
        deliver(self._outputs, allocations, step)


def _size(block: Block) -> int:
    return block.count * block.rows * block.cols
