"""The warp that fills the ring.

A patch takes a stage for each step, then two for A's low diagonal, then one for every two columns of each addend.
A step's stage holds a box of A for each warpgroup and then B's boxes; if split, its second half holds their low planes.
"""

from typing import Any

import cutlass
from cutlass import Int16, Int32, cute, range_constexpr

from ..product import MOST_ADDENDS
from .boxes import copy_box
from .options import A_LOW, FIRST_ADDEND, A, B, Options
from .patches import CLUSTER, WIDEST, Patch
from .ring import HALF_STAGE, Ring
from .work import Work, rank


def _load(tma: Any, ring: Ring, box: Any, line: Any, k: Any, matrix: Any, transposed: Any, **how: Any) -> None:
    row, col = Int32(cutlass.select_(transposed, k, line)), Int32(cutlass.select_(transposed, line, k))
    copy_box(tma, ring.memory, ring.first_box + box, row, col, matrix, **how)


@cute.jit
def _load_steps(tmas: Any, ring: Ring, patch: Patch, strips: Any, options: Options, planes: cutlass.Constexpr) -> None:
    """Each block loads half of B for both."""
    a_transposed, b_transposed = options.transposed_operands > 1, options.transposed_operands > 0
    loads_a = [(strip.width > 0) & (patch.b_holds_a == 0) for strip in strips]
    boxes, own = (Int32(loads_a[0]) + Int32(loads_a[1]) + patch.width) * planes, rank()
    for step in cutlass.range(patch.first + patch.skip, patch.end + patch.skip, unroll=1):
        k = step if step < patch.end else step - patch.end + patch.first
        filled = ring.claim(boxes)
        for low in range_constexpr(planes):
            for n in range_constexpr(0, WIDEST // planes, CLUSTER):
                if own + n < patch.width:
                    at = (low * HALF_STAGE + 2 + own + n, patch.col + own + n, k, patch.matrix, b_transposed)
                    _load(tmas[B + low], ring, *at, tma_bar_ptr=filled, mcast_mask=Int16(2**CLUSTER - 1))
            for group in range_constexpr(2):
                if loads_a[group]:
                    at = (low * HALF_STAGE + group, strips[group].row, k, patch.matrix, a_transposed)
                    _load(tmas[A + low], ring, *at, tma_bar_ptr=filled)
        ring.advance()


@cute.jit
def _load_low_diagonal(tmas: Any, ring: Ring, patch: Patch, strips: Any, options: Options) -> None:
    for group in range_constexpr(2):
        row, width = strips[group]
        filled = ring.claim(width + Int32(width > 0))
        if width > 0:
            copy_box(tmas[A_LOW], ring.memory, ring.first_box + group, row, row, patch.matrix, tma_bar_ptr=filled)
        for n in cutlass.range(width, unroll=1):
            at = (patch.col + n, row, patch.matrix, options.transposed_operands > 0)
            _load(tmas[B], ring, 2 + n, *at, tma_bar_ptr=filled, mcast_mask=Int16(1 << rank()))
        ring.advance()


@cute.jit
def _load_addend(tma: Any, ring: Ring, patch: Patch, strips: Any) -> None:
    for first in cutlass.range(0, patch.width, 2, unroll=1):
        counts = [cutlass.max(cutlass.min(strip.width - first, 2), 0) for strip in strips]
        filled = ring.claim(counts[0] + counts[1])
        for group in range_constexpr(2):
            for n in cutlass.range(counts[group], unroll=1):
                at = (strips[group].row, patch.col + first + n, patch.matrix)
                copy_box(tma, ring.memory, ring.first_box + 2 * group + n, *at, tma_bar_ptr=filled)
        ring.advance()


@cute.jit
def fill(tmas: Any, ring: Ring, work: Work, factors: Any, options: Options) -> None:
    for turn in cutlass.range(work.turns, unroll=1):
        taken = work.take(turn, 0, 1)
        patch, strips = taken[0], taken[1:]
        cute.arch.prefetch((factors.iterator + patch.matrix).llvm_ptr, cache_level="L1")  # for the other warps
        if patch.width > 0:
            for split in range_constexpr(2):
                if options.split == split:
                    _load_steps(tmas, ring, patch, strips, options, 1 + split)
            if options.low_diagonal != 0:
                _load_low_diagonal(tmas, ring, patch, strips, options)
            for n in range_constexpr(MOST_ADDENDS):
                if n < options.addends:
                    _load_addend(tmas[FIRST_ADDEND + n], ring, patch, strips)
    ring.outlive_readers()
