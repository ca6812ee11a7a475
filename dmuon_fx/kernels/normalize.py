"""Brings the blocks of each packed matrix to one scale, and finds the factor that gives it unit norm."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, TritonCall
from .pointwise.kernel import BLOCK
from .pointwise.library import EXPONENT_STEP, scale_of
from .syrk.product import Region
from .syrk.tiled_polar import Stacks

_CHECKED_TOGETHER = 8


@triton.jit
def agree_on_scale(records, starts, factors, UNIT_NORM: tl.constexpr):
    """Replaces each block's exponent step with what the block must be multiplied by.

    The matrix's factor then takes it to unit norm, or else back to its true values.
    """
    matrix = tl.program_id(0)
    start, end = tl.load(starts + matrix), tl.load(starts + matrix + 1)
    steps = tl.zeros((4096,), tl.float32)
    for first in range(start, end, 4096):
        blocks = first + tl.arange(0, 4096)
        steps = tl.maximum(steps, tl.load(records + 2 * blocks, blocks < end, other=0))
    top = tl.max(steps)
    totals = tl.zeros((4096,), tl.float32)
    for first in range(start, end, 4096):
        blocks = first + tl.arange(0, 4096)
        below = (top - tl.load(records + 2 * blocks, blocks < end, other=0)).to(tl.int32)
        squares = tl.load(records + 2 * blocks + 1, blocks < end, other=0)
        shrink = (tl.maximum(127 - EXPONENT_STEP * below, 0) << 23).to(tl.float32, bitcast=True)
        tl.store(records + 2 * blocks, tl.where(squares > 0, shrink, 1.0), blocks < end)
        totals += squares * shrink * shrink
    if UNIT_NORM:
        total = tl.sum(totals)
        # The last term turns an infinite matrix into NaN, not zero.
        tl.store(factors + matrix, tl.where(total == 0, 0.0, tl.div_rn(1.0, tl.sqrt_rn(total))) + 0 * total)
    else:
        tl.store(factors + matrix, scale_of(top.to(tl.int32)))


@triton.jit(do_not_specialize=["count"])
def rescale_blocks(packed, records, count, BLOCK: tl.constexpr, TOGETHER: tl.constexpr):
    first = tl.program_id(0) * TOGETHER
    blocks = first + tl.arange(0, TOGETHER)
    if tl.min(tl.load(records + 2 * blocks, blocks < count, other=1)) < 1:
        for block in range(first, tl.minimum(first + TOGETHER, count)):
            shrink = tl.load(records + 2 * block)
            if shrink < 1:
                values = packed + tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
                tl.store(values, (tl.load(values).to(tl.float32) * shrink).to(tl.float16))


def records_for(stacks: Stacks) -> Region:
    """Two float32 for each block."""
    return Region(8 * stacks.matrices[0].region.size // (2 * BLOCK))


def find_scales(blocks: Sequence[int], records: int, scales: int, device: torch.device) -> Launch:
    """For tensors of this many blocks each, with records and scales at these offsets in the arena."""
    starts = torch.tensor([*accumulate(blocks, initial=0)], dtype=torch.int32, device=device)

    def launch(arena: Tensor) -> TritonCall:
        floats = arena.view(torch.float32)
        return TritonCall(
            agree_on_scale, (len(blocks),), floats[records // 4 :], starts, floats[scales // 4 :], False, num_warps=16
        )

    return launch


def normalize(stacks: Stacks, records: Region, device: torch.device) -> list[Launch]:
    sizes = [stack.rows * stack.cols // BLOCK for stack in stacks.matrices for _ in range(stack.batch)]
    starts, blocks = torch.tensor([*accumulate(sizes, initial=0)], dtype=torch.int32, device=device), sum(sizes)
    factors = stacks.factors
    assert factors

    def agree(arena: Tensor) -> TritonCall:
        recorded, out = (arena.view(torch.float32)[region.offset // 4 :] for region in (records, factors))
        return TritonCall(agree_on_scale, (len(sizes),), recorded, starts, out, True, num_warps=16)

    def rescale(arena: Tensor) -> TritonCall:
        recorded, packed = arena.view(torch.float32)[records.offset // 4 :], stacks.matrices[0].tensor(arena)
        return TritonCall(
            rescale_blocks, (-(-blocks // _CHECKED_TOGETHER),), packed, recorded, blocks, BLOCK, _CHECKED_TOGETHER
        )

    return [agree, rescale]
