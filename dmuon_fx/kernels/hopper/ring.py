"""The ring of shared-memory stages, and the warp that fills it.

Stages are named by their position in the block's whole sequence. A tile's operands come first, then its addends.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute, range_constexpr

from .boxes import BOX, BOX_BYTES, copy_box
from .form import A_LOW, ADDEND_0, B_LOW, B_LOW_PAIR, B_PAIR, CLUSTER, A, B, Form, Options


def entry(work: Any, index: Any) -> tuple[Any, ...]:
    return tuple(work[index, field] for field in range(6))


def _oriented(line: Any, k: Any, transposed: Any) -> tuple[Any, Any]:
    return Int32(cutlass.select_(transposed, k, line)), Int32(cutlass.select_(transposed, line, k))


@dataclass(frozen=True)
class Ring(Form):
    """`barriers` holds one for each stage that tells it is filled, then one for each that tells it is emptied."""

    def turns(self, work: Any) -> Any:
        return cute.ceil_div(work.shape[0] - cute.arch.block_idx()[0], cute.arch.grid_dim()[0])

    @cute.jit
    def initialize(self, barriers: Any) -> None:
        thread = cute.arch.thread_idx()[0]
        if thread < self.stages:
            cute.arch.mbarrier_init(barriers + thread, 1)
            cute.arch.mbarrier_init(barriers + self.stages + thread, (8 if self.wide else 4) * CLUSTER)
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()

    def await_filled(self, barriers: Any, position: Any) -> None:
        cute.arch.mbarrier_wait(barriers + position % self.stages, position // self.stages & 1)

    def await_emptied(self, barriers: Any, position: Any) -> None:
        cute.arch.mbarrier_wait(barriers + self.stages + position % self.stages, position // self.stages & 1 ^ 1)

    @cute.jit
    def release(self, barriers: Any, position: Any) -> None:
        """Every reading warp tells every block of the cluster."""
        lane = cute.arch.lane_idx()
        if lane < CLUSTER:
            cute.arch.mbarrier_arrive(barriers + self.stages + position % self.stages, lane)

    @cute.jit
    def claim(self, barriers: Any, position: Any, boxes: Any) -> Any:
        self.await_emptied(barriers, position)
        filled = barriers + position % self.stages
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(filled, boxes * BOX_BYTES)
        return filled

    @cute.jit
    def load_step(
        self,
        a: Any,
        b: Any,
        b_pair: Any,
        shared: Any,
        memory: Any,
        barriers: Any,
        position: Any,
        tile: Any,
        k: Any,
        transposed: Any,
    ) -> None:
        """If the two blocks' tiles lie in one column, each loads half of B for both."""
        count, box = self.part[1] // BOX, self.first_box(position)
        matrix, row, col = tile[0], tile[1] // BOX, tile[2] // BOX
        filled = self.claim(barriers, position, 2 + count)
        for n in range_constexpr(2):
            copy_box(a, memory, box + n, *_oriented(row + n, k, transposed > 1), matrix, tma_bar_ptr=filled)
        if shared:
            for n in range_constexpr(count // 2):
                mine = cute.arch.block_idx()[0] % CLUSTER * (count // 2) + n
                at = (*_oriented(col + mine, k, transposed > 0), matrix)
                copy_box(b_pair, memory, box + 2 + mine, *at, tma_bar_ptr=filled, mcast_mask=cutlass.Int16(0b11))
        else:
            for n in range_constexpr(count):
                copy_box(b, memory, box + 2 + n, *_oriented(col + n, k, transposed > 0), matrix, tma_bar_ptr=filled)

    @cute.jit
    def fill(self, tmas: Any, memory: Any, barriers: Any, work: Any, options: Options) -> None:
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        position, transposed = cutlass.Uint32(0), options.transposed_operands
        coming, partner = entry(work, block), entry(work, block ^ 1)
        for turn in range(self.turns(work)):
            tile = coming
            shared = (tile[0] == partner[0]) & (tile[2] == partner[2]) & (tile[3] == partner[3])
            index = cutlass.min(block + (turn + 1) * blocks, work.shape[0] - 1)
            coming, partner = entry(work, index), entry(work, index ^ 1)
            b, b_low = (tmas[B], tmas[B_PAIR]), (tmas[B_LOW], tmas[B_LOW_PAIR])
            for step in cutlass.range(options.diagonal_steps, unroll=1):
                self.load_step(
                    tmas[A_LOW], *b, False, memory, barriers, position, tile, tile[1] // BOX + step, transposed
                )
                position += 1
            for k in cutlass.range(tile[3] // BOX, tile[4] // BOX, unroll=1):
                if const_expr(self.split):
                    self.load_step(tmas[A], *b_low, shared, memory, barriers, position, tile, k, transposed)
                    position += 1
                self.load_step(
                    tmas[A_LOW if self.split else A], *b, shared, memory, barriers, position, tile, k, transposed
                )
                position += 1
            for n in range_constexpr(2):
                for group in range_constexpr(2 if self.wide else 1):
                    if n < options.addends:
                        filled = self.claim(barriers, position, 4)
                        for box in range_constexpr(4):
                            right, down = divmod(box, self.part[0] // BOX)
                            at = (tile[1] // BOX + group + down, tile[2] // BOX + right, tile[0])
                            copy_box(
                                tmas[ADDEND_0 + n], memory, self.first_box(position) + box, *at, tma_bar_ptr=filled
                            )
                        position += 1
                    elif self.wide and n == 0:  # a wide tile's results leave through the ring
                        self.claim(barriers, position, 0)
                        position += 1
        # The cluster's other blocks signal these barriers, so they must outlive their last use.
        for last in range_constexpr(self.stages):
            self.await_emptied(barriers, position + last)
