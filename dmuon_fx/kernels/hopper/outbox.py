"""A warpgroup's finished strip waits in spare registers, and leaves box by box under the next strip's wgmma."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float16, Int32, cute, range_constexpr

from ..patches import WIDEST
from .boxes import BOX, GROUP, SUMS, copy_box, copy_fragment, view
from .ring import RING_BOXES

_UNSENT, _MATRIX, _ROW, _COL, _SLOT, _SYMMETRIC = range(6)


@cute.jit
def _copy_lower_half_up(memory: Any, slot: Any) -> None:
    """Threads walk along wrapped diagonals, which spreads them over the banks."""
    box, thread = view(memory, BOX, BOX)[None, None, slot], cute.arch.thread_idx()[0]
    for n in cutlass.range(BOX // 4, unroll=4):
        i, j = thread % BOX, (thread + 1 + 2 * n + thread // BOX % 2) % BOX
        i, j = cutlass.min(i, j), cutlass.max(i, j)
        box[i, j] = box[j, i]


@dataclass(frozen=True)
class Outbox:
    """The warpgroup has two boxes of shared memory, and uses them in turn."""

    mma: Any
    memory: Any
    warp: Any
    words: Any
    """Two fp16 in each."""
    _state: Any

    @classmethod
    def empty(cls, mma: Any, memory: Any, warp: Any) -> "Outbox":
        state = cute.make_rmem_tensor(6, Int32)
        state.fill(0)
        return cls(mma, memory, warp, cute.make_rmem_tensor(WIDEST * SUMS // 2, Int32), state)

    def values(self, box: int) -> Any:
        start = cute.recast_ptr(self.words.iterator + box * SUMS // 2, dtype=Float16)
        return cute.make_tensor(start, self.mma.partition_shape_C((BOX, BOX)))

    def address(self, matrix: Any, row: Any, col: Any, plain: Any, transposed: Any, symmetric: Any = 0) -> None:
        """The last three have a bit for each box that is to be stored that way."""
        state = self._state
        state[_MATRIX], state[_ROW], state[_COL] = matrix, row, col
        state[_UNSENT], state[_SYMMETRIC] = plain | transposed << WIDEST, Int32(symmetric)

    @cute.jit
    def send_one(self, tma: Any) -> None:
        state, group = self._state, self.warp // 4
        if state[_UNSENT] != 0:
            bit = state[_UNSENT] & -state[_UNSENT]
            number, slot = Int32(cute.arch.popc(bit - 1)), RING_BOXES + 2 * group + state[_SLOT]
            state[_UNSENT] ^= bit
            state[_SLOT] ^= 1
            if self.warp % 4 == 0:
                cute.arch.cp_async_bulk_wait_group(1, read=True)
            cute.arch.barrier(barrier_id=1 + group, number_of_threads=GROUP)
            for n in range_constexpr(2 * WIDEST):
                if number == n:
                    box = view(self.memory, BOX, BOX, n >= WIDEST)[None, None, slot]
                    copy_fragment(self.mma, box, self.values(n % WIDEST), store=True, transposed=n >= WIDEST)
            if bit == state[_SYMMETRIC]:
                cute.arch.barrier(barrier_id=1 + group, number_of_threads=GROUP)
                _copy_lower_half_up(self.memory, slot)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.barrier(barrier_id=1 + group, number_of_threads=GROUP)
            if self.warp % 4 == 0:
                row, col = state[_ROW], state[_COL] + number % WIDEST
                if number >= WIDEST:
                    row, col = col, row
                copy_box(tma, self.memory, slot, row, col, state[_MATRIX], store=True)
                cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def send_all(self, tma: Any) -> None:
        for _ in cutlass.range(cute.arch.popc(self._state[_UNSENT]), unroll=1):
            self.send_one(tma)
