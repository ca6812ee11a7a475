"""Takes a warpgroup's sums from its registers to global memory, through four boxes of shared memory."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, cute, range_constexpr

from ..product import DITHER_STEPS, TILE
from .boxes import BOX, GROUP, copy_box, copy_fragment, view
from .form import OUT, OUT_LOW, Options

SUMS = 128  # in each thread
_STAGING = 3  # a named barrier for each warpgroup, from here on


def _packed(total: Any) -> tuple[Any, Any]:
    """Registers for fp16 sums, two in each: as words, and as values."""
    words = cute.make_rmem_tensor(SUMS // 2, Int32)
    return words, cute.make_tensor(cute.recast_ptr(words.iterator, dtype=Float16), total.layout)


@dataclass(frozen=True)
class Epilogue:
    rows: int
    cols: int

    def offsets(self, n: int) -> tuple[int, int]:
        """How far down and right a thread's `n`th sum lies from its first."""
        strip, n = divmod(n, self.cols // 2)
        return strip * 64 + n // 2 % 2 * 8, n // 4 * 8 + n % 2

    def add_on_diagonal(self, total: Any, i: Any, j: Any, shift: Any) -> None:
        for n in range(SUMS):
            down, right = self.offsets(n)
            total[n] += Float32(cutlass.select_(i - j == right - down, shift, Float32(0)))

    def dither(self, total: Any, i: Any, j: Any) -> None:
        first = i * DITHER_STEPS[0] + j * DITHER_STEPS[1]
        for n in range(SUMS):
            down, right = self.offsets(n)
            phase = (down * DITHER_STEPS[0] + right * DITHER_STEPS[1] + (1 << 31)) % (1 << 32) - (1 << 31)
            noise = Int32(cutlass.Uint32(first + phase) >> 19)  # as wide as the bits that fp16 drops
            total[n] = (total[n].bitcast(Int32) + noise & -0x2000).bitcast(Float32)

    def take_upper_half(self, words: Any, source: Any, i: Any, j: Any) -> None:
        for n in range(SUMS // 2):
            down, right = self.offsets(2 * n)
            below = i - j - (right - down)
            kept = Int32(cutlass.select_(below > 0, Int32(-1), Int32(0xFFFF) * Int32(below == 0)))
            words[n] = words[n] & kept | source[n] & ~kept

    def load(self, mma: Any, memory: Any, box: Any, fragment: Any) -> None:
        copy_fragment(mma, view(memory, self.rows, self.cols)[None, None, box], fragment, store=False)

    @cute.jit
    def stage(self, mma: Any, memory: Any, box: Any, fragment: Any, warp: Any, transposed: cutlass.Constexpr) -> None:
        """Writes the boxes, once their last store has left."""
        if warp % 4 == 0:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.barrier(barrier_id=_STAGING + warp // 4, number_of_threads=GROUP)
        matrix = view(memory, self.rows, self.cols, transposed)[None, None, box]
        copy_fragment(mma, matrix, fragment, store=True, transposed=transposed)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=_STAGING + warp // 4, number_of_threads=GROUP)

    @cute.jit
    def send(
        self, tma: Any, memory: Any, box: Any, place: Any, triangle: Any, warp: Any, transposed: cutlass.Constexpr
    ) -> None:
        """Of a `triangle`, only the boxes on or below the diagonal go, and only those below it go transposed."""
        if warp % 4 == 0:
            for n in range_constexpr(4):
                down, right = divmod(n, self.cols // BOX) if transposed else divmod(n, self.rows // BOX)[::-1]
                row, col = place[1] // BOX + down, place[2] // BOX + right
                if not triangle or row - col >= int(transposed):
                    at = (col, row) if transposed else (row, col)
                    copy_box(tma, memory, box + n, *at, place[0], store=True)
            cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def store(
        self, tmas: Any, mma: Any, memory: Any, box: Any, total: Any, place: Any, options: Options, warp: Any
    ) -> None:
        lane = cute.arch.lane_idx()
        i, j = place[1] + warp % 4 * 16 + lane // 4, place[2] + lane % 4 * 2
        near_diagonal = (place[2] + self.cols > place[1] // TILE * TILE) & (place[2] <= place[1])
        if near_diagonal:
            self.add_on_diagonal(total, i, j, options.shift)
        elif options.dither != 0:
            self.dither(total, i, j)

        triangle = near_diagonal & (options.mirror != 0)
        words, high = _packed(total)
        high.store(total.load().to(Float16))
        if options.keeps_low != 0 and (options.mirror == 0 or near_diagonal):
            low = _packed(total)[1]
            low.store((total.load() - high.load().to(Float32)).to(Float16))
            self.stage(mma, memory, box, low, warp, False)
            self.send(tmas[OUT_LOW], memory, box, place, cutlass.Boolean(False), warp, False)
        if options.transposed != 0 or options.mirror != 0:
            self.stage(mma, memory, box, high, warp, True)
            self.send(tmas[OUT], memory, box, place, triangle, warp, True)
            if triangle:  # a box on the diagonal takes its upper half from its transpose
                opposite_words, opposite = _packed(total)
                self.load(mma, memory, box, opposite)
                self.take_upper_half(words, opposite_words, i, j)
        if options.transposed == 0:
            self.stage(mma, memory, box, high, warp, False)
            self.send(tmas[OUT], memory, box, place, triangle, warp, False)
