"""The inverse Cholesky factor of a 128 × 128 block, in the registers of one thread block.

This is Gaussian elimination on `[A | I]` in one square: each eliminated column of A makes room for one of the inverse.
A is symmetric, so the pivot row also gives the multipliers, and a step takes one broadcast and one barrier.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float16, Float32, Int32, const_expr, cute, range_constexpr

from ..product import TILE

_GRID = 16  # thread (y, x) holds the rows y + 16a and the columns x + 16b
_HELD = TILE // _GRID


@dataclass(frozen=True)
class HopperBlockFactor:
    @cute.jit
    def __call__(self, high: Any, low: Any, out: Any, corner: Int32, gain: Float32, stream: Any) -> None:
        self.kernel(high, low, out, corner, gain).launch(
            grid=(out.shape[0], 1, 1), block=(_GRID * _GRID, 1, 1), stream=stream
        )

    @cute.kernel
    def kernel(self, high: Any, low: Any, out: Any, corner: Int32, gain: Float32) -> None:
        matrix, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        y, x = thread // _GRID, thread % _GRID
        # Two pivot rows, used in turn, each laid out so that a thread's entries are two 16-byte reads.
        layout = cute.make_layout(((4, 2), _GRID, 2), stride=((1, 4 * _GRID), 4, TILE))
        published = cute.make_tensor(cute.arch.alloc_smem(Float32, 2 * TILE, alignment=16), layout)
        block = cute.make_rmem_tensor(cute.make_layout(((4, 2), _HELD)), Float32)  # by (b, a)
        pivots = cute.make_rmem_tensor(_HELD, Float32)
        block.fill(0.0)
        pivots.fill(1.0)
        for a in range_constexpr(_HELD):
            for b in range_constexpr(a, _HELD):
                at = (matrix, corner + y + _GRID * a, corner + x + _GRID * b)
                block[b, a] = high[at].to(Float32) + low[at].to(Float32)

        for band in range_constexpr(_HELD):
            for step in range(_GRID):
                pivot_row = published[None, None, step % 2]
                if y == step:
                    cute.autovec_copy(block[None, band], pivot_row[None, x])
                cute.arch.sync_threads()
                across, down = (cute.make_rmem_tensor(((4, 2),), Float32), cute.make_rmem_tensor(((4, 2),), Float32))
                pivot = pivot_row[band, step]
                cute.autovec_copy(pivot_row[None, x], across)
                cute.autovec_copy(pivot_row[None, y], down)
                reciprocal = -cute.arch.rcp_approx(pivot)
                pivots[band] = pivot if y == step else pivots[band]
                for a in range_constexpr(band, _HELD):
                    multiplier = down[a] * reciprocal
                    if const_expr(a == band):
                        multiplier = multiplier if y > step else Float32(0)
                    for b in range_constexpr(_HELD):
                        if const_expr(b <= band or b >= a):  # between them lies A's lower triangle, which nothing reads
                            block[b, a] += multiplier * across[b]
                    block[band, a] = multiplier if x == step else block[band, a]

        for a in range_constexpr(_HELD):
            scale = gain * cute.math.rsqrt(pivots[a])
            for b in range_constexpr(_HELD):
                value = Float32(0)
                if const_expr(b < a):
                    value = block[b, a] * scale
                elif const_expr(b == a):
                    value = block[b, a] * scale if x < y else scale * Float32(x == y)
                at = (matrix, corner + y + _GRID * a, corner + x + _GRID * b)
                out[at] = value.to(Float16)
                low[at] = (value - value.to(Float16).to(Float32)).to(Float16)
