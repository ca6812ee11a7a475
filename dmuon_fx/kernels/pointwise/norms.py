"""The squared norms of many tensors in one read, summed in a fixed order."""

from collections.abc import Mapping
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import LAST, TritonCall
from ..program import Program
from .kernel import ARENA, Address, Pointwise

BLOCK = 8192


@triton.jit
def squared_norms(block_sums, starts, out):
    tensor = tl.program_id(0)
    end = tl.load(starts + tensor + 1)
    total = tl.zeros((2048,), tl.float64)
    for first in range(tl.load(starts + tensor), end, 2048):
        blocks = first + tl.arange(0, 2048)
        total += tl.load(block_sums + blocks, blocks < end, other=0)
    tl.store(out + tensor, tl.sum(total))


class SquaredNorms:
    """Adds to a program the launches for dense tensors, given as `{operand: (size, dtype)}`."""

    def __init__(self, program: Program, tensors: Mapping[int, tuple[int, torch.dtype]], length: int) -> None:
        self.program = program
        self._length = length
        blocks = (-(-tensors[place][0] // BLOCK) if place in tensors else 0 for place in range(length))
        starts = list(accumulate(blocks, initial=0))
        program.reserve(8 * length)
        sums = program.reserve(8 * starts[-1])
        rows: list[Pointwise] = []
        for place, (size, dtype) in tensors.items():
            row = Pointwise.flat(size, BLOCK)
            row.sum_squares(Address(ARENA, sums + 8 * starts[place]), row.load(program.operand(place), dtype))
            rows.append(row)
        program.add_pointwise(rows, LAST)
        on_device = torch.tensor(starts, dtype=torch.int32, device=program.kernels.device)

        def total(arena: Tensor) -> TritonCall:
            wide = arena.view(torch.float64)
            return TritonCall(squared_norms, (length,), wide[sums // 8 :], on_device, wide, num_warps=8)

        program.launches.append((LAST, total))

    def squares(self, arena: Tensor) -> Tensor:
        """The result of a run, by operand. It is zero for those that were not given."""
        return arena.view(torch.float64)[: self._length]
